"""Attention of one token's queries in which each warp takes positions of its own, and they meet only at the end."""

import triton
import triton.language as tl

from .fragments import across, along, from_across, from_along, repeated, shuffled, summed, unshuffled
from .heads import LOWEST, PAGE, exponents, slot


@triton.jit
def _load(
    cache: tl.tensor,
    context: tl.tuple,
    first: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    d: tl.tensor,
    WINDOW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    _, _, _, kv_head, begin, end = context
    written = first + row < end
    if WINDOW:
        written &= first + row >= begin
    starts = cache + slot(page, kv_head, first, PAGE_STRIDE, WIDTH)
    return tl.load(starts + (row * WIDTH + d), written & (d < WIDTH), 0.0, eviction_policy="evict_first")


@triton.jit
def load_shares(
    context: tl.tuple,
    start: tl.tensor,
    WINDOW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Like `load_block`. A warp's share lies within one page."""
    keys, values, table, _, _, end = context
    EACH: tl.constexpr = BLOCK // WARPS
    warp, row, d = along(EACH, PADDED, WARPS, False)
    first = start + tl.arange(0, WARPS * 32)[:, None] // 32 * EACH
    page = tl.load(table + first // PAGE, first < end, 0)
    first, page = start + warp * EACH, repeated(page, 1, EACH * PADDED // 256)
    k = _load(keys, context, first, page, row, d, WINDOW, PAGE_STRIDE, WIDTH)
    _, row, d = across(EACH, PADDED, WARPS)
    return start, k, _load(values, context, first, page, row, d, WINDOW, PAGE_STRIDE, WIDTH)


@triton.jit
def _absorb(
    seen: tl.tuple, shares: tl.tuple, q: tl.tensor, context: tl.tuple, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top, totals, mixed = seen
    start, k, v = shares
    products = tl.dot(from_along(k, totals.shape[1], q.shape[0]), q)
    warp, row = tl.arange(0, q.shape[0])[:, None, None], tl.arange(0, products.shape[1])[None, :, None]
    position = start + warp * products.shape[1] + row
    visible = (position >= context[4]) & (position < context[5])
    scores = tl.where(visible, exponents(products, scale, SOFTCAP), -float("inf"))
    highest = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    fade, weights = tl.exp2(top - highest), tl.exp2(scores - highest)
    mixed = tl.dot(from_across(v, totals.shape[1], q.shape[0]), weights.to(v.dtype), mixed * fade)
    return highest, totals * fade + weights, mixed


@triton.jit
def attend_by_warps(
    held: tl.tuple,
    context: tl.tuple,
    first: tl.tensor,
    query: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Like `attend`, for the shares that are `held` and then the positions from `first` on."""
    HEADS: tl.constexpr = query.shape[0]
    PADDED: tl.constexpr = query.shape[1]
    q = tl.broadcast_to(tl.trans(shuffled(query))[None, :, :], [WARPS, PADDED, HEADS])
    top = tl.full([WARPS, 1, HEADS], LOWEST, tl.float32)
    totals, mixed = tl.zeros([WARPS, BLOCK // WARPS, HEADS], tl.float32), tl.zeros([WARPS, PADDED, HEADS], tl.float32)
    top, totals, mixed = _absorb((top, totals, mixed), held, q, context, scale, SOFTCAP)
    for start in tl.range(first, context[5], BLOCK, num_stages=1):
        shares = load_shares(context, start, WINDOW, PAGE_STRIDE, WIDTH, PADDED, BLOCK, WARPS)
        top, totals, mixed = _absorb((top, totals, mixed), shares, q, context, scale, SOFTCAP)
    highest = tl.max(top, 0, keep_dims=True)
    fade = tl.exp2(top - highest)
    total = tl.sum(tl.sum(totals * fade, 1), 0)
    return tl.reshape(highest, [HEADS]), total, unshuffled(tl.trans(summed(mixed * fade)))
