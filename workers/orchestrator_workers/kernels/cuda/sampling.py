"""Choose each row's next token, without sorting.

One kernel finds the largest logit of every chunk, which is nearly all that a greedy row needs. In the second, a row
that samples makes a few passes over its logits. Token `i` belongs to lane `i % LANES`, so threads do not talk during a
pass, and likely tokens, which vocabularies tend to keep together, fall in different lanes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .device import chip_of, power_of_two, release, wait

NOTHING = tl.constexpr(-float("inf"))


@triton.jit
def _read(logits: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(logits + token, token < VOCABULARY, NOTHING).to(tl.float32)


@triton.jit
def _comparable(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, NOTHING)


@triton.jit
def _first_largest(x: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(x)
    return top, tl.min(tl.where(x == top, token, 0x7FFFFFFF))


@triton.jit
def _find_peaks(
    logits: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release(OVERLAP)
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * LANES + tl.arange(0, LANES)
    wait(OVERLAP)
    top, leader = _first_largest(_comparable(_read(logits + row * VOCABULARY, token, VOCABULARY)), token)
    tl.store(peaks + row * tl.num_programs(1) + chunk, top)
    tl.store(leaders + row * tl.num_programs(1) + chunk, leader)


@triton.jit
def _ranked(rank: tl.tensor, SPARE: tl.constexpr) -> tl.tensor:
    """Count through the floats whose last `SPARE` bits are zero, in order of value, with 0 at rank 0."""
    magnitude = (tl.abs(rank) << SPARE).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _below_top_k(logits: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Bisect for the largest value that `k` logits reach, and give the value just below it."""
    SPARE: tl.constexpr = 23 - logits.dtype.element_ty.fp_mantissa_width
    lane = tl.arange(0, LANES)
    best = tl.full([LANES], NOTHING, tl.float32)
    second, third = best, best
    for start in tl.range(0, VOCABULARY, LANES, num_stages=4):
        x = _comparable(_read(logits, start + lane, VOCABULARY))
        third = tl.maximum(third, tl.minimum(second, x))
        best, second = tl.maximum(best, x), tl.maximum(second, tl.minimum(best, x))

    # The lanes' two best give a lower bound without touching memory. It is exact unless a third passes it.
    infinity = tl.full([], 0x7F800000 >> SPARE, tl.int64)
    low, high = -infinity, infinity
    while low < high:
        middle = (low + high + 1) >> 1
        bar = _ranked(middle, SPARE)
        enough = tl.sum((best >= bar).to(tl.int32) + (second >= bar).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)

    high = tl.where(tl.max(third) > _ranked(low, SPARE), infinity, low)
    while low < high:
        middle = (low + high + 1) >> 1
        bar, counts = _ranked(middle, SPARE), tl.zeros([LANES], tl.int32)
        for start in tl.range(0, VOCABULARY, LANES, num_stages=4):
            counts += (_read(logits, start + lane, VOCABULARY) >= bar).to(tl.int32)
        enough = tl.sum(counts) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _ranked(tl.maximum(low - 1, -infinity), SPARE)


@triton.jit
def _mass(x: tl.tensor, above: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.where(x > above, tl.exp2((x - top) * sharpness), 0.0)


@triton.jit
def _pick(mass: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """An index drawn in proportion to `mass`. Rounding never picks one without mass, and -1 says that none has any."""
    target = (bits >> 8).to(tl.float32) * (1.0 / (1 << 24)) * tl.sum(mass)
    reached = (mass > 0) & (tl.cumsum(mass, 0) - mass <= target)
    return tl.max(tl.where(reached, tl.arange(0, mass.shape[0]), -1))


@triton.jit
def _choose(
    logits: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release(OVERLAP)
    FILLED: tl.constexpr = (VOCABULARY + LANES - 1) // LANES
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    logits += row * VOCABULARY
    wait(OVERLAP)
    temperature = tl.load(temperatures + row)
    entry = row * FILLED + tl.minimum(chunk, FILLED - 1)
    top, token = _first_largest(tl.load(peaks + entry), tl.load(leaders + entry))
    if (temperature > 0) & (tl.abs(top) < float("inf")):
        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        seed, position = tl.load(seeds + row), tl.load(positions + row).to(tl.uint32)
        sharpness = 1.4426950408889634 / tl.maximum(temperature, 1e-30)
        above = tl.full([], NOTHING, tl.float32)
        if (top_k > 0) & (top_k < VOCABULARY):
            above = _below_top_k(logits, top_k, VOCABULARY, LANES)

        # Top-p by rejection. A draw is kept if the tokens above it hold less than the budget. Otherwise all that may
        # be kept are among those, and the next draw is from them alone.
        budget = tl.zeros([], tl.float32)
        attempt, searching = tl.zeros([], tl.uint32), tl.full([], True, tl.int1)
        while searching:
            masses = tl.zeros([LANES], tl.float32)
            for start in tl.range(0, VOCABULARY, LANES, num_stages=4):
                masses += _mass(_read(logits, start + tl.arange(0, LANES), VOCABULARY), above, top, sharpness)
            total = tl.sum(masses)
            searching = (total > 0) & (total >= budget)
            if searching:
                budget = tl.where(attempt == 0, top_p * total, budget)
                for_lane, for_chunk, _, _ = tl.philox(seed, position, attempt, attempt * 0, attempt * 0)
                lane = _pick(masses, for_lane)
                x = _read(logits, chunk * LANES + lane, VOCABULARY)
                token = _pick(_mass(x, above, top, sharpness), for_chunk) * LANES + lane
                above = _read(logits, token, VOCABULARY)
                attempt += 1
                searching = (top_p < 1) & (above < top)
    tl.store(out + row, token)


def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """See `reference.candidates`."""
    chip, (rows, vocabulary) = chip_of(logits.device), logits.shape
    lanes = power_of_two(vocabulary // 2, 32, 4096)
    chunks = triton.cdiv(vocabulary, lanes)
    peaks, leaders = (logits.new_empty(rows, chunks, dtype=dtype) for dtype in (torch.float32, torch.int32))
    out = logits.new_empty(rows, dtype=torch.int64)
    settings = [setting.contiguous() for setting in (temperature, top_k, top_p, seeds, positions)]
    _find_peaks[rows, chunks](logits, peaks, leaders, vocabulary, lanes, **chip.launch)
    _choose[(rows,)](
        *(logits, peaks, leaders, *settings, out, vocabulary, lanes, power_of_two(chunks)),
        num_warps=power_of_two(lanes // 256),
        **chip.launch,
    )
    return out
