"""Attention over the paged cache, a page at a time with a running softmax. Decode and prefill share one kernel."""

import math
from typing import NamedTuple

from torch import Tensor

from ..reference import PAGE
from .language import Pointer, routine, spread
from .launch import Bound, bind
from .memory import copy, load, prefetch, stack, store, transpose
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
def _widen_page(job: Attention, to: Pointer, page: Pointer, following: Pointer) -> None:
    """Convert a page to padded float32 rows. The hardware cannot guess where the next one lies, so fetch it."""
    for slot in range(PAGE):
        for i in range(0, job.width, LANES):
            prefetch(following + (slot * job.width + i))
            store(to + (slot * job.padded_width + i), load(page + (slot * job.width + i), job.width - i))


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
def _attend(job: Attention, head: int, first: int, count: int, space: Pointer) -> None:
    """Attend for `count` of a KV head's queries, which are numbered token * group + place in the group."""
    width, padded, group = job.width, job.padded_width, job.group
    queries, sums = space, space + _QUERIES * padded
    page_rows = sums + _QUERIES * padded
    key_columns = page_rows + PAGE * padded
    masses, peaks, newest = stack(_QUERIES * LANES), stack(_QUERIES), stack(_QUERIES)
    scores, products = stack(ROWS * PAGE), stack(ROWS * PANEL)

    leader = first // group
    begin = max(0, job.positions[leader] + 1 - job.window)
    end = job.positions[(first + count - 1) // group] + 1
    for query in range(count):
        token, own_head = (first + query) // group, head * group + (first + query) % group
        source = job.q + (token * job.q_token_stride + own_head * job.q_head_stride)
        _prepare(job, queries + query * padded, source, job.q_norm, token)
        for i in range(0, padded, LANES):
            store(sums + (query * padded + i), spread(0.0))
        store(masses + query * LANES, spread(0.0))
        peaks[query], newest[query] = _FLOOR, job.positions[token] - begin

    last_page = (end - 1) // PAGE
    for page in range(begin // PAGE, last_page + 1):
        here, following = (
            _page_offset(job, leader, head, page),
            _page_offset(job, leader, head, min(page + 1, last_page)),
        )
        _widen_page(job, page_rows, job.keys + here, job.keys + following)
        for slot in range(0, PAGE, LANES):
            for i in range(0, width, LANES):
                transpose(key_columns + (i * PAGE + slot), PAGE, page_rows + (slot * padded + i), padded)
        _widen_page(job, page_rows, job.values + here, job.values + following)
        # Slots outside this range may hold NaN, which a weight of zero would not cancel.
        low, high = max(begin - page * PAGE, 0), min(end - page * PAGE, PAGE)
        for tile in range(0, count, ROWS):
            rows = min(ROWS, count - tile)
            for slot in range(0, PAGE, PANEL):
                multiply_tile(
                    scores + slot, PAGE, queries + tile * padded, padded, key_columns + slot, PAGE, rows, width
                )
            for query in range(tile, tile + rows):
                own = int(newest[query]) + begin - page * PAGE
                _weigh(
                    job,
                    scores + (query - tile) * PAGE,
                    own,
                    peaks + query,
                    masses + query * LANES,
                    sums + query * padded,
                )
            for i in range(0, width, PANEL):
                multiply_tile(
                    products, PANEL, scores + low, PAGE, page_rows + (low * padded + i), padded, rows, high - low
                )
                for row in range(rows):
                    for lane in range(0, PANEL, LANES):
                        at = sums + ((tile + row) * padded + i + lane)
                        store(at, load(at) + load(products + (row * PANEL + lane)))

    for query in range(count):
        token, own_head = (first + query) // group, head * group + (first + query) % group
        out, share = (
            job.out + (token * job.kv_heads * group + own_head) * width,
            1 / total(load(masses + query * LANES)),
        )
        for i in range(0, width, LANES):
            store(out + i, load(sums + (query * padded + i)) * share, width - i)


@routine
def attend(job: Attention, thread: int, threads: int) -> None:
    space = stack(2 * (_QUERIES + PAGE) * job.padded_width)
    turn = 0
    for run in range(job.runs):
        token, tokens = (job.tiles[2 * run], job.tiles[2 * run + 1]) if job.tiles else (run, 1)
        if tokens == 0 or job.sequences[token] < 0:
            continue
        end = (token + tokens) * job.group
        for first in range(token * job.group, end, _QUERIES):
            for head in range(job.kv_heads):
                if turn % threads == thread:
                    _attend(job, head, first, min(_QUERIES, end - first), space)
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
    job = Attention(
        *(out, q[:1, :1], k[:1, :1], v[:1, :1], cache[0], cache[1], positions, sequences, page_table[:1]),
        *(positions.new_empty(0) if tiles is None else tiles, cos, sin, q_norm, k_norm),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], page_table.stride(0)),
        *(tokens, tokens if tiles is None else len(tiles), kv_heads, heads // kv_heads),
        *(width, -(-width // PANEL) * PANEL, window or page_table.shape[1] * PAGE),
        *(float(scale), float(softcap), float(eps)),
    )
    # Two launches, because a token reads keys that another thread writes.
    write = bind(write_cache, job, 4 * k.numel())
    read = bind(attend, job, q.numel() * page_table.shape[1] * PAGE)
    return lambda: (write(), read())
