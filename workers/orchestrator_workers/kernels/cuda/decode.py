"""Attention for one token a sequence, in one kernel.

Each token has a program, and the grid has a fixed number of helpers besides. They work out on the device which contexts
are long enough to need them, and the last program of a context to finish merges the results. All that does not depend
on the new token is done while the kernel that computes it still runs.
"""

import triton
import triton.language as tl

from .by_warps import attend_by_warps, load_shares
from .device import pin, prefetch, prefetch_vector, release, threads, wait
from .heads import LOWEST, PAGE, attend, exponents, fold, load_heads, normalised, nothing_seen, oldest, slot


@triton.jit
def _base(at: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return oldest(at, WINDOW) // PAGE * PAGE


@triton.jit
def _length(positions: tl.tensor, sequences: tl.tensor, real: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    at = tl.load(positions, real, 0).to(tl.int32)
    return tl.where(tl.load(sequences, real, -1) < 0, 0, at - _base(at, WINDOW))


@triton.jit
def _assignment(
    turn: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    shortest: tl.tensor,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's token and split, how many programs that token gets, and how many the tokens before it get.

    The turns past the tokens are helpers. `TOKENS` is a bound on `tokens`, or 0 if there are no helpers.
    """
    token, split, splits, before = turn, turn * 0, turn * 0 + 1, turn
    if TOKENS == 1:
        token, split, splits, before = turn * 0, turn, turns, turn * 0
    elif TOKENS > 1:  # noqa: SIM102 - The outer test is made by the compiler.
        if (turn >= tokens) | (_length(positions + turn, sequences + turn, turn < tokens, WINDOW) > shortest):
            each, helper = tl.arange(0, TOKENS), turn - tokens
            lengths = _length(positions + each, sequences + each, each < tokens, WINDOW)
            # A length gets the nearest number of shares: rounding up would often make more programs than run at once.
            # Half a share is at least 1, which keeps the sum of `extra` within the helpers.
            share = tl.maximum(tl.cdiv(tl.sum(lengths), turns - tokens + 1), 2)
            extra = tl.minimum(tl.maximum(lengths - share // 2, 0) // share, tl.maximum(lengths - 1, 0) // shortest)
            # A helper that nobody needs gets a split past the end of the last token.
            helped = tl.minimum(tl.sum((tl.cumsum(extra, 0) <= helper).to(tl.int32)), tokens - 1)
            token = tl.where(helper < 0, turn, helped)
            taken = tl.sum(tl.where(each < token, extra, 0))
            split = tl.where(helper < 0, 0, helper - taken + 1)
            splits, before = 1 + tl.sum(tl.where(each == token, extra, 0)), token + taken
    return token, split, splits, before


@triton.jit
def _share(
    at: tl.tensor, split: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's range of the positions before `at`, and how many programs have one."""
    base = _base(at, WINDOW)
    span = tl.cdiv(tl.maximum(tl.cdiv(at - base, splits), BLOCK), PAGE) * PAGE
    begin = base + split * span
    return tl.maximum(begin, oldest(at, WINDOW)), tl.minimum(begin + span, at), tl.maximum(tl.cdiv(at - base, span), 1)


@triton.jit
def _merge(
    partials: tl.tensor, sizes: tl.tensor, used: tl.tensor, HEADS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Combine the splits' results in a fixed order, so that it makes no difference which finished last."""
    TOGETHER: tl.constexpr = 8 if HEADS * PADDED <= 512 else 2
    top = tl.full([HEADS], LOWEST, tl.float32)
    total, mixed = tl.zeros([HEADS], tl.float32), tl.zeros([HEADS, PADDED], tl.float32)
    for start in range(0, used, TOGETHER):
        split = start + tl.arange(0, TOGETHER)[None, :]
        entry = split * HEADS + tl.arange(0, HEADS)[:, None]
        # Other processors wrote these, so they must not come from this one's L1 cache.
        scores = tl.load(sizes + entry, split < used, -float("inf"), cache_modifier=".cg")
        where = partials + entry[:, :, None] * PADDED + tl.arange(0, PADDED)[None, None, :]
        parts = tl.load(where, (split < used)[:, :, None], 0.0, cache_modifier=".cg")
        top, total, fade, weights = fold(top, total, scores)
        mixed = mixed * fade + tl.sum(weights[:, :, None] * parts, 1)
    return mixed / total[:, None]


@triton.jit(do_not_specialize=["table_stride", "tokens", "shortest", "ahead"])
def decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    page_table: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    sizes: tl.tensor,
    arrivals: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    shortest: tl.tensor,
    ahead: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release(OVERLAP and EARLY)
    TEAMS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    LANES: tl.constexpr = TEAMS * KV_HEADS
    turn, turns, lane = tl.program_id(0) // LANES, tl.num_programs(0) // LANES, tl.program_id(0) % LANES
    token, split, splits, before = _assignment(turn, turns, positions, sequences, tokens, shortest, WINDOW, TOKENS)
    token, kv_head, team = token.to(tl.int64), lane // TEAMS, lane % TEAMS
    member = team * HEADS + tl.arange(0, HEADS)[:, None]
    head, d = kv_head * GROUP + member, tl.arange(0, PADDED)[None, :]

    sequence, at = tl.load(sequences + token), tl.load(positions + token).to(tl.int32)
    results, live = out + (token * KV_HEADS * GROUP + head) * WIDTH + d, (member < GROUP) & (d < WIDTH)
    begin, end, used = _share(at, split, splits, WINDOW, BLOCK)
    if sequence < 0:
        wait(OVERLAP)
        tl.store(results, tl.zeros([HEADS, PADDED], out.dtype.element_ty), live)
    elif split < used:
        table, start = page_table + sequence * table_stride, begin // PAGE * PAGE
        context, own_page = (keys, values, table, kv_head, begin, end), tl.load(table + at // PAGE)
        if WARPS:
            held = load_shares(context, start, WINDOW, PAGE_STRIDE, WIDTH, PADDED, BLOCK, WARPS)
            start += BLOCK
        if OVERLAP:
            column = start // PAGE + threads()
            wanted = (column * PAGE < end) & (threads() * used < ahead) & (team == 0)
            starts = slot(tl.load(table + column, wanted, 0), kv_head, 0, PAGE_STRIDE, WIDTH)
            prefetch(keys + starts, wanted, PAGE * WIDTH)
            prefetch(values + starts, wanted, PAGE * WIDTH)
            prefetch_vector(q_norm, WIDTH)
            prefetch_vector(k_norm, WIDTH)
            pin(WARPS > 0)
        wait(OVERLAP)
        release(OVERLAP and not EARLY)

        own = tl.full([HEADS if WARPS else 1, 1], 0, tl.int32) + kv_head
        value = tl.load(v + token * v_strides[0] + own * v_strides[1] + d, d < WIDTH, 0.0)
        new_keys = k + token * k_strides[0] + own * k_strides[1]
        queries = q + token * q_strides[0] + head * q_strides[1]
        new_key = load_heads(new_keys, True, token, cos, sin, k_norm, WIDTH, PADDED)
        new_query = load_heads(queries, member < GROUP, token, cos, sin, q_norm, WIDTH, PADDED)
        pin(WARPS > 0)
        query = normalised(new_query, q_norm, eps, WIDTH, value.dtype)
        key = normalised(new_key, k_norm, eps, WIDTH, value.dtype)
        score = exponents(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1, keep_dims=True), scale, SOFTCAP)
        if WARPS:
            top, total, mixed = attend_by_warps(
                held, context, start, query, scale, WINDOW, SOFTCAP, PAGE_STRIDE, WIDTH, BLOCK, WARPS
            )
        else:
            top, total, mixed = attend(
                nothing_seen(query), context, start, query, at, scale, WINDOW, SOFTCAP, PAGE_STRIDE, WIDTH, BLOCK
            )
        # No program reads the new slot: the first split takes the token's own key and value from its registers.
        if split + team == 0:
            own_slot = slot(own_page, own, at, PAGE_STRIDE, WIDTH) + d
            one = (d < WIDTH) & (tl.arange(0, own.shape[0])[:, None] == 0)
            tl.store(keys + own_slot, key, one)
            tl.store(values + own_slot, value, one)
        top, total, fade, weight = fold(top, total, tl.where(split == 0, score, -float("inf")))
        mixed = (mixed * fade + weight * value.to(tl.float32)) / total[:, None]
        if used == 1:
            tl.store(results, mixed, live)
        else:
            first = (lane * turns + before) * HEADS
            entry = first + split * HEADS + tl.arange(0, HEADS)
            tl.store(partials + entry[:, None] * PADDED + d, mixed)
            tl.store(sizes + entry, top + tl.log2(total))
            # One thread counts the arrival, and it must not do so before the others have stored.
            tl.debug_barrier()
            counter = arrivals + token * LANES + lane
            if tl.atomic_add(counter, 1, sem="acq_rel") == used - 1:
                merged = _merge(partials + first * PADDED, sizes + first, used, HEADS, PADDED)
                tl.store(results, merged, live)
                tl.store(counter, 0)
