"""Attention over the paged cache, a page at a time with a running softmax. Decode and prefill share one kernel."""

import math
from typing import NamedTuple

from torch import Tensor

from ..reference import PAGE
from .language import Pointer, routine, spread
from .launch import Bound, bind, require_sizes
from .memory import copy, load, stack, stack_like, store, transpose
from .norm import normalise
from .target import LANES
from .tile import PANEL, ROWS, multiply_tile
from .vectors import exp, lane_numbers, largest, maximum, total, where

_QUERIES = 96
"""Most queries, of one KV head and one sequence, that share a pass over the pages."""

_FLOOR = -3e38
"""Where a running maximum starts. It is finite so that a page that a query cannot see gives zeros rather than NaN."""


class Attention(NamedTuple):
    out: Pointer
    q: Pointer
    k: Pointer
    v: Pointer
    keys: Pointer
    values: Pointer
    positions: Pointer
    sequences: Pointer
    page_table: Pointer
    tiles: Pointer
    cos: Pointer
    sin: Pointer
    q_norm: Pointer
    k_norm: Pointer
    q_token_stride: int
    q_head_stride: int
    k_token_stride: int
    k_head_stride: int
    v_token_stride: int
    v_head_stride: int
    table_stride: int
    tokens: int
    runs: int
    kv_heads: int
    group: int
    width: int
    padded_width: int
    window: int
    scale: float
    softcap: float
    eps: float


@routine
def _page_offset(job: Attention, token: int, head: int, page: int) -> int:
    """Where a page of the token's sequence starts in `keys` and `values`."""
    return (job.page_table[job.sequences[token] * job.table_stride + page] * job.kv_heads + head) * PAGE * job.width


@routine
def _prepare(job: Attention, to: Pointer, x: Pointer, norm: Pointer, token: int) -> None:
    """Normalise and rotate one query or key."""
    normalise(to, x, norm, job.width, job.eps)
    if job.cos:
        half, cos, sin = job.width // 2, job.cos + token * job.width, job.sin + token * job.width
        for i in range(0, half, LANES):
            j, count = half + i, half - i
            low, high = load(to + i, count), load(to + j, count)
            store(to + i, low * load(cos + i, count) - high * load(sin + i, count), count)
            store(to + j, high * load(cos + j, count) + low * load(sin + j, count), count)


@routine
def write_cache(job: Attention, thread: int, threads: int) -> None:
    """Also gives padding its zeros, since no run covers it."""
    key, size = stack(job.width), job.kv_heads * job.group * job.width
    for token in range(job.tokens * thread // threads, job.tokens * (thread + 1) // threads):
        if job.sequences[token] < 0:
            for i in range(0, size, LANES):
                store(job.out + (token * size + i), spread(0.0), size - i)
            continue
        position = job.positions[token]
        for head in range(job.kv_heads):
            slot = _page_offset(job, token, head, position // PAGE) + position % PAGE * job.width
            _prepare(job, key, job.k + (token * job.k_token_stride + head * job.k_head_stride), job.k_norm, token)
            copy(job.keys + slot, key, job.width)
            copy(job.values + slot, job.v + (token * job.v_token_stride + head * job.v_head_stride), job.width)


@routine
def _padded(job: Attention, page: Pointer, spare: Pointer) -> Pointer:
    """A page whose rows are whole panels: itself, or a copy in `spare`."""
    if job.width == job.padded_width:
        return page
    for slot in range(PAGE):
        for i in range(0, job.width, LANES):
            store(spare + (slot * job.padded_width + i), load(page + (slot * job.width + i), job.width - i))
    return spare


@routine
def _weigh(job: Attention, scores: Pointer, newest: int, peak: Pointer, mass: Pointer, sums: Pointer) -> None:
    """Turn one query's scores for a page into weights, and rescale what it has summed if its maximum rises.

    `newest` is the query's own position, counted from the start of the page.
    """
    highest = spread(_FLOOR)
    for i in range(0, PAGE, LANES):
        score = load(scores + i) * job.scale
        if job.softcap:
            score = job.softcap - 2 * job.softcap / (exp(score * (2 / job.softcap)) + 1)
        slots = lane_numbers() + i
        score = where((slots < newest + 1) & (slots >= newest + 1 - job.window), score, -math.inf)
        store(scores + i, score)
        highest = maximum(score, highest)
    top, weights = largest(highest), load(mass)
    if top > peak[0]:
        decay = exp(spread(peak[0] - top))
        peak[0] = top
        weights *= decay
        for i in range(0, job.width, LANES):
            store(sums + i, load(sums + i) * decay)
    for i in range(0, PAGE, LANES):
        weight = exp(load(scores + i) - peak[0])
        store(scores + i, weight)
        weights += weight
    store(mass, weights)


@routine
def _add_values(
    sums: Pointer,
    weights: Pointer,
    values: Pointer,
    padded: int,
    rows: int,
    slots: int,
    products: Pointer,
    ahead: Pointer,
) -> None:
    for i in range(0, padded, PANEL):
        multiply_tile(products, PANEL, weights, PAGE, values + i, padded, rows, slots, ahead + i * PAGE, PANEL)
        for row in range(rows):
            for lane in range(0, PANEL, LANES):
                at = sums + (row * padded + i + lane)
                store(at, load(at) + load(products + (row * PANEL + lane)))


@routine
def _attend(job: Attention, head: int, first: int, count: int) -> None:
    """Attend for `count` of a KV head's queries, which are numbered token * group + place in the group."""
    width, padded, group = job.width, job.padded_width, job.group
    queries, sums, masses, peaks = stack(count * padded), stack(count * padded), stack(count * LANES), stack(count)
    columns, spare = stack(padded * PAGE), stack_like(job.keys, PAGE * padded)
    scores, products = stack(ROWS * PAGE), stack(ROWS * PANEL)
    positions = stack_like(job.positions, count)

    for query in range(count):
        token, member = divmod(first + query, group)
        source = job.q + (token * job.q_token_stride + (head * group + member) * job.q_head_stride)
        _prepare(job, queries + query * padded, source, job.q_norm, token)
        for i in range(0, padded, LANES):
            store(sums + (query * padded + i), spread(0.0))
        store(masses + query * LANES, spread(0.0))
        peaks[query], positions[query] = _FLOOR, job.positions[token]

    begin, end = max(0, positions[0] + 1 - job.window), positions[count - 1] + 1
    last_page = (end - 1) // PAGE
    for page in range(begin // PAGE, last_page + 1):
        here = _page_offset(job, first // group, head, page)
        # The hardware cannot guess where the next page lies, so the products fetch it as they go.
        following = _page_offset(job, first // group, head, min(page + 1, last_page))
        keys = _padded(job, job.keys + here, spare)
        for slot in range(0, PAGE, LANES):
            for i in range(0, width, LANES):
                transpose(columns + (i * PAGE + slot), PAGE, keys + (slot * padded + i), padded)
        # Slots outside this range may hold NaN, which a weight of zero would not cancel.
        low, high = max(begin - page * PAGE, 0), min(end - page * PAGE, PAGE)
        values = _padded(job, job.values + here, spare) + low * padded
        for tile in range(0, count, ROWS):
            rows, own = min(ROWS, count - tile), queries + tile * padded
            for slot in range(0, PAGE, PANEL):
                ahead = job.keys + (following + slot)
                multiply_tile(scores + slot, PAGE, own, padded, columns + slot, PAGE, rows, width, ahead, PAGE)
            for row in range(rows):
                query = tile + row
                newest = positions[query] - page * PAGE
                _weigh(job, scores + row * PAGE, newest, peaks + query, masses + query * LANES, sums + query * padded)
            ahead = job.values + following
            _add_values(sums + tile * padded, scores + low, values, padded, rows, high - low, products, ahead)

    for query in range(count):
        token, member = divmod(first + query, group)
        out = job.out + ((token * job.kv_heads + head) * group + member) * width
        share = 1 / total(load(masses + query * LANES))
        for i in range(0, width, LANES):
            store(out + i, load(sums + (query * padded + i)) * share, width - i)


@routine
def attend(job: Attention, thread: int, threads: int) -> None:
    turn = 0
    for run in range(job.runs):
        token, tokens = (job.tiles[2 * run], job.tiles[2 * run + 1]) if job.tiles else (run, 1)
        if tokens == 0 or job.sequences[token] < 0:
            continue
        end = (token + tokens) * job.group
        for first in range(token * job.group, end, _QUERIES):
            for head in range(job.kv_heads):
                if turn % threads == thread:
                    _attend(job, head, first, min(_QUERIES, end - first))
                turn += 1


def bind_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    positions: Tensor,
    sequences: Tensor,
    page_table: Tensor,
    tiles: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    cos: Tensor | None,
    sin: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> Bound:
    (tokens, heads, width), kv_heads = q.shape, k.shape[1]
    if cache.shape[2:] != (kv_heads, PAGE, width) or heads % kv_heads:
        raise ValueError(f"a cache of shape {tuple(cache.shape)} does not fit {heads}/{kv_heads} heads of {width}")
    require_sizes(out=(out, q.numel()), positions=(positions, tokens), sequences=(sequences, tokens))
    require_sizes(cos=(cos, tokens * width), sin=(sin, tokens * width), q_norm=(q_norm, width), k_norm=(k_norm, width))
    job = Attention(
        *(out, q[:1, :1], k[:1, :1], v[:1, :1], cache[0], cache[1], positions, sequences, page_table[:1]),
        *(positions.new_empty(0) if tiles is None else tiles, cos, sin, q_norm, k_norm),
        *(q.stride(0), q.stride(1), k.stride(0), k.stride(1), v.stride(0), v.stride(1), page_table.stride(0)),
        *(tokens, tokens if tiles is None else len(tiles), kv_heads, heads // kv_heads),
        *(width, -(-width // PANEL) * PANEL, window or page_table.shape[1] * PAGE),
        *(float(scale), float(softcap), float(eps)),
    )
    # Two launches, because a token reads keys that another thread writes.
    write = bind(write_cache, job, 4 * k.numel())
    read = bind(attend, job, q.numel() * page_table.shape[1] * PAGE)
    return lambda: (write(), read())
