"""What decode and prefill attention share: preparing heads, finding slots, and the running softmax over pages."""

import triton
import triton.language as tl

from .. import reference

PAGE = tl.constexpr(reference.PAGE)

LOWEST = tl.constexpr(-1e30)
"""The running maximum before any key is seen. It is finite so that a query that sees none gives no NaN."""


@triton.jit
def load_heads(
    starts: tl.tensor,
    live: tl.tensor,
    token: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load a head from each of the column `starts`. Gives it scaled and rotated where that is asked for, and as it was.

    `normalised` completes it. The two are apart because no later load can start before a reduction has ended.
    """
    d = tl.arange(0, PADDED)[None, :]
    inside, low = d < WIDTH, d < WIDTH // 2
    across = tl.where(low, d + WIDTH // 2, d - WIDTH // 2)
    gain = 1.0 if norm is None else tl.load(norm + d, inside, 0.0).to(tl.float32)
    if cos is not None:
        partner_gain = 1.0 if norm is None else tl.load(norm + across, inside, 0.0).to(tl.float32)
        gain *= tl.load(cos + token * WIDTH + d, inside, 0.0).to(tl.float32)
        partner_gain *= tl.load(sin + token * WIDTH + d, inside, 0.0).to(tl.float32) * tl.where(low, -1.0, 1.0)
    raw = tl.load(starts + d, live & inside, 0.0).to(tl.float32)
    x = raw * gain
    if cos is not None:
        x += tl.load(starts + across, live & inside, 0.0).to(tl.float32) * partner_gain
    return x, raw


@triton.jit
def normalised(heads: tl.tuple, norm: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    x, raw = heads
    if norm is not None:
        x *= tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / WIDTH + eps)
    return x.to(dtype)


@triton.jit
def slot(
    page: tl.tensor, kv_head: tl.tensor, at: tl.tensor, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Where a position's head starts among the keys or the values. A cache can pass 2**31 elements."""
    return page.to(tl.int64) * PAGE_STRIDE + (kv_head * PAGE + (at & (PAGE - 1))) * WIDTH


@triton.jit
def exponents(products: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Scale and cap the products of queries and keys, as powers of two."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    if SOFTCAP > 0:
        scores = (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def fold(top: tl.tensor, total: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of a running softmax: the new maximum and sum, the factor for what came before, and the weights."""
    highest = tl.maximum(top, tl.max(scores, 1))
    fade, weights = tl.exp2(top - highest), tl.exp2(scores - highest[:, None])
    return highest, total * fade + tl.sum(weights, 1), fade[:, None], weights


@triton.jit
def load_block(
    context: tl.tuple,
    start: tl.tensor,
    WINDOW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The positions from `start` on, with their keys and values.

    A `context` is the keys, the values, a row of the page table, a KV head, and the range of positions that count.
    """
    keys, values, table, kv_head, begin, end = context
    d = tl.arange(0, PADDED)[None, :]
    position = tl.multiple_of(start, PAGE if BLOCK > PAGE else BLOCK) + tl.arange(0, BLOCK)
    # A weight of zero would not hide the NaN of an unwritten slot, so those are never loaded.
    written = position < end
    if WINDOW:
        written &= position >= begin
    page = tl.load(table + position // PAGE, position // PAGE * PAGE < end, 0)
    where = slot(page, kv_head, position, PAGE_STRIDE, WIDTH)[:, None] + d
    live = written[:, None] & (d < WIDTH)
    return position, tl.load(keys + where, live, 0.0), tl.load(values + where, live, 0.0)


@triton.jit
def nothing_seen(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's largest exponent, its sum of weights, and its weighted sum of values."""
    return tl.full([q.shape[0]], LOWEST, tl.float32), tl.zeros([q.shape[0]], tl.float32), tl.zeros(q.shape, tl.float32)


@triton.jit
def absorb(
    seen: tl.tuple,
    block: tl.tuple,
    q: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block to what queries at the positions `at` have seen."""
    top, total, mixed = seen
    position, k, v = block
    if q.shape[0] == 1:
        products = tl.sum(k.to(tl.float32) * q.to(tl.float32), 1)[None, :]
    else:
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
    visible = position[None, :] <= tl.minimum(at, end - 1)
    if WINDOW:
        visible &= position[None, :] > at - WINDOW
    scores = tl.where(visible, exponents(products, scale, SOFTCAP), -float("inf"))
    top, total, fade, weights = fold(top, total, scores)
    if q.shape[0] == 1:
        mixed = mixed * fade + tl.sum(tl.trans(weights) * v.to(tl.float32), 0)[None, :]
    else:
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade, input_precision="ieee")
    return top, total, mixed


@triton.jit
def attend(
    seen: tl.tuple,
    context: tl.tuple,
    first: tl.tensor,
    q: tl.tensor,
    at: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`absorb` the context's blocks from the position `first` on."""
    top, total, mixed = seen
    for start in range(first, context[5], BLOCK):
        block = load_block(context, start, WINDOW, PAGE_STRIDE, WIDTH, q.shape[1], BLOCK)
        top, total, mixed = absorb((top, total, mixed), block, q, at, context[5], scale, WINDOW, SOFTCAP)
    return top, total, mixed


@triton.jit
def oldest(at: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first position that a token at `at` sees."""
    return tl.maximum(at - WINDOW + 1, 0) if WINDOW else tl.zeros_like(at)
