"""Attention over whole sequences, as encoders do it. One head's keys and values stay in the processor's cache."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .language import Pointer, routine, spread
from .launch import Bound, bind
from .memory import load, stack, store, transpose
from .target import LANES
from .tile import PANEL, ROWS, multiply_tile
from .vectors import exp, lane_numbers, largest, maximum, total, where

_FLOOR = -3.4028234663852886e38
"""The lowest float32, which masks may hold. Only a row of minus infinity stays below it, and that row gives zeros."""


class Dense(NamedTuple):
    out: Pointer
    q: Pointer
    k: Pointer
    v: Pointer
    mask: Pointer
    strides: Pointer
    """Of a sequence, a head and a token, for each of the five above."""
    sequences: int
    heads: int
    queries: int
    keys: int
    width: int
    scale: float


@routine
def _at(job: Dense, tensor: int, sequence: int, head: int, token: int) -> int:
    strides = job.strides + 3 * tensor
    return sequence * strides[0] + head * strides[1] + token * strides[2]


@routine
def _gather(job: Dense, to: Pointer, source: Pointer, stride: int, slots: int, padded: int) -> None:
    """Rows of whole panels, with zeros past their end and past the last key."""
    for slot in range(slots):
        for i in range(0, padded, LANES):
            inside = slot < job.keys and i < job.width
            part = load(source + (slot * stride + i), job.width - i) if inside else spread(0.0)
            store(to + (slot * padded + i), part)


@routine
def _softmax(job: Dense, scores: Pointer, mask_at: int) -> float:
    """Turn one query's scores into weights, and give what their sum must be multiplied by."""
    highest, mass = spread(_FLOOR), spread(0.0)
    for i in range(0, job.keys, LANES):
        score = load(scores + i) * job.scale
        if job.mask:
            score += load(job.mask + (mask_at + i), job.keys - i)
        score = where(lane_numbers() + i < job.keys, score, -math.inf)
        store(scores + i, score)
        highest = maximum(score, highest)
    top = largest(highest)
    for i in range(0, job.keys, LANES):
        weight = exp(load(scores + i) - top)
        store(scores + i, weight)
        mass += weight
    whole = total(mass)
    return 1 / whole if whole else 0.0


@routine
def attend_densely(job: Dense, thread: int, threads: int) -> None:
    slots, padded = (job.keys + PANEL - 1) // PANEL * PANEL, (job.width + PANEL - 1) // PANEL * PANEL
    rows, columns = stack(slots * padded), stack(slots * padded)
    scores, shares, sums = stack(ROWS * slots), stack(ROWS), stack(ROWS * PANEL)
    jobs = job.sequences * job.heads
    for number in range(jobs * thread // threads, jobs * (thread + 1) // threads):
        sequence, head = divmod(number, job.heads)
        _gather(job, rows, job.k + _at(job, 2, sequence, head, 0), job.strides[8], slots, padded)
        for slot in range(0, slots, LANES):
            for i in range(0, job.width, LANES):
                panel = columns + (slot // PANEL * padded * PANEL + slot % PANEL)
                transpose(panel + i * PANEL, PANEL, rows + (slot * padded + i), padded)
        _gather(job, rows, job.v + _at(job, 3, sequence, head, 0), job.strides[11], job.keys, padded)
        for first in range(0, job.queries, ROWS):
            count, queries = min(ROWS, job.queries - first), job.q + _at(job, 1, sequence, head, first)
            for slot in range(0, slots, PANEL):
                keys = columns + slot * padded
                multiply_tile(scores + slot, slots, queries, job.strides[5], keys, PANEL, count, job.width)
            for row in range(count):
                shares[row] = _softmax(job, scores + row * slots, _at(job, 4, sequence, head, first + row))
            for panel_start in range(0, padded, PANEL):
                multiply_tile(sums, PANEL, scores, slots, rows + panel_start, padded, count, job.keys)
                for row in range(count):
                    out = job.out + _at(job, 0, sequence, head, first + row)
                    for i in range(panel_start, min(panel_start + PANEL, job.width), LANES):
                        store(out + i, load(sums + (row * PANEL + i - panel_start)) * shares[row], job.width - i)


def bind_dense_attention(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Bound:
    (sequences, heads, queries, width), keys = q.shape, k.shape[2]
    mask = None if mask is None else mask.expand(sequences, heads, queries, keys)
    tensors = (out, q, k, v, mask)
    strides = [stride for tensor in tensors for stride in ((0, 0, 0) if tensor is None else tensor.stride()[:3])]
    starts: list[Any] = [None if tensor is None else tensor[:1, :1, :1] for tensor in tensors]
    job = Dense._make([*starts, torch.tensor(strides), sequences, heads, queries, keys, width, float(scale)])
    return bind(attend_densely, job, q.numel() * keys)
