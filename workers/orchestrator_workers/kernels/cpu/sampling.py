"""Choosing the next token. Top-k and top-p search for a threshold, so nothing is sorted."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .language import Pointer, routine, spread
from .launch import Bound, bind
from .memory import load, store
from .target import LANES
from .vectors import UNDERFLOW, any_lane, exp, lane_numbers, largest, maximum, minimum, smallest, total, where

_LOWEST = float(np.finfo(np.float32).min)
_GOLDEN, _FIRST_MIXER, _SECOND_MIXER = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Sampling(NamedTuple):
    out: Pointer
    logits: Pointer
    temperature: Pointer
    top_k: Pointer
    top_p: Pointer
    seeds: Pointer
    positions: Pointer
    scratch: Pointer
    rows: int
    vocabulary: int
    padded: int
    scratch_rows: int


@routine
def _random(state: int, index: int) -> int:
    """Output number `index` of SplitMix64."""
    bits = np.uint64(state) + (np.uint64(index) + np.uint64(1)) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MIXER
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MIXER
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@routine
def _widen(scores: Pointer, logits: Pointer, count: int) -> float:
    """Copy a row, with minus infinity for NaN and for the padding, and give its maximum."""
    highest = spread(-math.inf)
    for i in range(0, count, LANES):
        score = where(lane_numbers() < count - i, maximum(load(logits + i, count - i), -math.inf), -math.inf)
        store(scores + i, score)
        highest = maximum(score, highest)
    return largest(highest)


@routine
def _find(scores: Pointer, peak: float) -> int:
    token = 0
    while not any_lane(load(scores + token) >= peak):
        token += LANES
    while scores[token] < peak:
        token += 1
    return token


@routine
def _threshold(scores: Pointer, weights: Pointer, count: int, low: float, high: float, wanted: float) -> float:
    """The highest score from `low` to `high` such that it and those above it weigh `wanted`, or else `low`.

    Each pass halves the range, then shrinks it to scores that occur, so about a dozen passes are enough.
    """
    while low < high:
        middle = np.float32(low / 2 + high / 2)
        cut = middle if middle > low else high
        mass, above, below = spread(0.0), spread(math.inf), spread(-math.inf)
        for i in range(0, count, LANES):
            score = load(scores + i)
            kept = score >= cut
            mass += where(kept, load(weights + i), 0.0)
            above = minimum(where(kept, score, math.inf), above)
            below = maximum(where(kept, -math.inf, score), below)
        if total(mass) >= wanted:
            low = smallest(above)
        else:
            high = largest(below)
    return low


@routine
def _race(scores: Pointer, weights: Pointer, count: int, least: float, stream: int) -> int:
    """Each candidate waits an exponential time divided by its weight, and the first to arrive wins.

    Unlike a walk along the cumulative distribution, a slight change in the logits rarely changes the winner.
    """
    winner, soonest = 0, math.inf
    for i in range(0, count, LANES):
        if any_lane(load(scores + i) >= least):
            for token in range(i, i + LANES):
                uniform = ((_random(stream, token) & (2**52 - 1)) + 0.5) * 2.0**-52
                # The wait is at least `uniform`, which rules out nearly every token without a logarithm.
                if uniform < soonest * weights[token] and scores[token] >= least:
                    time = -math.log1p(-uniform) / weights[token]
                    if time < soonest:
                        winner, soonest = token, time
    return winner


@routine
def _draw(job: Sampling, row: int, scores: Pointer, weights: Pointer) -> int:
    count, temperature = job.vocabulary, job.temperature[row]
    peak = _widen(scores, job.logits + row * count, count)
    if not (temperature > 0 and abs(peak) < math.inf):
        return _find(scores, peak)
    least = max(peak + UNDERFLOW * temperature, _LOWEST)
    if 0 < job.top_k[row] < count:
        for i in range(0, count, LANES):
            store(weights + i, spread(1.0))
        least = _threshold(scores, weights, count, least, peak, float(job.top_k[row]))
    mass = spread(0.0)
    for i in range(0, count, LANES):
        score = load(scores + i)
        weight = where(score >= least, exp((score - peak) / temperature), 0.0)
        store(weights + i, weight)
        mass += weight
    if job.top_p[row] < 1:
        least = _threshold(scores, weights, count, least, peak, np.float64(job.top_p[row]) * total(mass))
    return _race(scores, weights, count, least, _random(_random(job.seeds[row], 0), job.positions[row]))


@routine
def draw_rows(job: Sampling, thread: int, threads: int) -> None:
    threads = min(threads, job.scratch_rows)
    if thread < threads:
        scores = job.scratch + 2 * thread * job.padded
        for row in range(thread, job.rows, threads):
            job.out[row] = _draw(job, row, scores, scores + job.padded)


def bind_sample(
    out: Tensor, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seeds: Tensor, positions: Tensor
) -> Bound:
    rows, vocabulary = logits.shape
    settings = (temperature, top_k, top_p, seeds, positions)
    if not vocabulary or any(len(setting) < rows for setting in settings):
        raise ValueError(f"logits of shape {tuple(logits.shape)} need a vocabulary and one of each setting a row")
    padded = -(-vocabulary // LANES) * LANES
    scratch = torch.empty(min(rows, torch.get_num_threads()), 2, padded, dtype=torch.float32)
    job = Sampling(out, logits, *settings, scratch, rows, vocabulary, padded, len(scratch))
    return bind(draw_rows, job, (rows - 1) * vocabulary)
