"""Attention for runs of tokens: one kernel fills the cache, and a second attends over it a tile at a time."""

import triton
import triton.language as tl

from .. import reference
from .device import release, wait
from .heads import PAGE, attend, load_heads, normalised, nothing_seen, oldest, slot

TILE = tl.constexpr(reference.TILE)


@triton.jit(do_not_specialize=["table_stride"])
def remember(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    page_table: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    k_norm: tl.tensor,
    out: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    table_stride: tl.tensor,
    eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write a token's keys and values, or zero the result of a padding token, which no tile covers."""
    token = tl.program_id(0).to(tl.int64)
    kv_head, d = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    live = (kv_head < KV_HEADS) & (d < WIDTH)
    wait(OVERLAP)
    release(OVERLAP)
    sequence, at = tl.load(sequences + token), tl.load(positions + token)
    if sequence < 0:
        for member in range(GROUP):
            where = ((token * KV_HEADS + kv_head) * GROUP + member) * WIDTH + d
            tl.store(out + where, tl.zeros([HEADS, PADDED], out.dtype.element_ty), live)
    else:
        own = slot(tl.load(page_table + sequence * table_stride + at // PAGE), kv_head, at, PAGE_STRIDE, WIDTH) + d
        value = tl.load(v + token * v_strides[0] + kv_head * v_strides[1] + d, live)
        starts = k + token * k_strides[0] + kv_head * k_strides[1]
        new_key = load_heads(starts, kv_head < KV_HEADS, token, cos, sin, k_norm, WIDTH, PADDED)
        tl.store(keys + own, normalised(new_key, k_norm, eps, WIDTH, value.dtype), live)
        tl.store(values + own, value, live)


@triton.jit(do_not_specialize=["table_stride"])
def prefill(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    page_table: tl.tensor,
    tiles: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    table_stride: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend for `ROWS` of a tile's pairs of token and query head. They share a KV head, and so their loads."""
    PARTS: tl.constexpr = (TILE * GROUP + ROWS - 1) // ROWS
    # Later tiles have longer contexts, so they start first.
    job = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, part, kv_head = job // (KV_HEADS * PARTS), job // KV_HEADS % PARTS, job % KV_HEADS
    wait(OVERLAP)
    release(OVERLAP)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    if part * ROWS < count * GROUP:
        pair = part * ROWS + tl.arange(0, ROWS)[:, None]
        token, head = first + tl.minimum(pair // GROUP, count - 1), kv_head * GROUP + pair % GROUP
        at = tl.load(positions + token).to(tl.int32)
        table = page_table + tl.load(sequences + first) * table_stride
        starts = q + token * q_strides[0] + head * q_strides[1]
        new_query = load_heads(starts, True, token, cos, sin, q_norm, WIDTH, PADDED)
        query = normalised(new_query, q_norm, eps, WIDTH, q.dtype.element_ty)
        begin, end = oldest(tl.min(at), WINDOW), tl.max(at) + 1
        context, start = (keys, values, table, kv_head, begin, end), begin // PAGE * PAGE
        _, total, mixed = attend(
            nothing_seen(query), context, start, query, at, scale, WINDOW, SOFTCAP, PAGE_STRIDE, WIDTH, BLOCK
        )
        d = tl.arange(0, PADDED)[None, :]
        results = out + (token * KV_HEADS * GROUP + head) * WIDTH + d
        tl.store(results, mixed / total[:, None], (pair < count * GROUP) & (d < WIDTH))
