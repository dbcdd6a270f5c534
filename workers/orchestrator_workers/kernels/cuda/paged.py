"""Choose tiles for paged attention and launch its kernels."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..reference import PAGE, TILE
from .decode import decode
from .device import Chip, chip_of, power_of_two
from .prefill import prefill, remember

SPLIT_JOBS = 4096
"""Most decode jobs whose contexts are split. There is a counter for each, and each looks at every token."""

PREFETCH_BYTES = 32 << 20
"""How much of the cache to ask for ahead of its use. More would push itself out of the L2 cache."""


class Tiling(NamedTuple):
    """One program's share of attention."""

    queries: int
    block: int
    """Cached positions taken in one step."""
    warps: int
    stages: int
    splits: int = 1
    """The parts that the contexts of a batch are cut into, all together, when they are long."""
    shortest: int = 1
    """Fewest positions that are worth a program."""
    early: bool = False
    """Whether to `release` the next kernel before waiting."""
    by_warps: bool = False
    """Whether each warp takes positions of its own, and loads its first ones before waiting."""


def _decode_tiling(tokens: int, kv_heads: int, group: int, padded: int, element_size: int, chip: Chip) -> Tiling:
    jobs, side_by_side = tokens * kv_heads, max(1, chip.processors // kv_heads)
    if jobs <= chip.processors and element_size == 2 and padded >= 64 and chip.fragments:
        # Latency counts here. One step fills half of a processor's registers.
        block = min(8 * PAGE, 32768 // padded)
        return Tiling(power_of_two(group, 2, 8), block, 8, 1, min(side_by_side, 32 * tokens), block, True, True)
    queries, block = power_of_two(group, most=16), power_of_two(16384 // (padded * element_size), 16, 64)
    if jobs <= chip.processors:
        return Tiling(queries, block, 2, 2, min(3 * side_by_side, 32 * tokens), 2 * block)
    if jobs <= 2 * chip.processors:
        return Tiling(queries, block, 4, 2, 4 * side_by_side, 512, early=True)
    return Tiling(queries, block, 2, 2, 4 * side_by_side, 512)


def _prefill_tiling(queries: int, group: int, padded: int, element_size: int, chip: Chip) -> Tiling:
    if element_size > 2:
        return Tiling(32, 16, 4, 1)
    if padded > 128:
        return Tiling(64, 32, 4, 2)
    if group > 1 and queries >= 128 * chip.processors and chip.shared_bytes >= 192 << 10:
        return Tiling(128, 128, 8, 2)
    return Tiling(64, 64, 4, 2)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """How many splits of each context have finished. The last resets its count, so all are zero between kernels."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("decode attention keeps counters that must outlive any graph: call it once before capturing")
    return torch.zeros(SPLIT_JOBS, dtype=torch.int32, device=device)


def attention(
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
) -> Tensor:
    """See `reference.attention`. Each page of `cache` and each row of `page_table` is contiguous."""
    chip, (tokens, heads, width), kv_heads = chip_of(q.device), q.shape, k.shape[1]
    group, padded = heads // kv_heads, power_of_two(width, 16)
    out = q.new_empty(q.shape)
    if not tokens:
        return out
    paging = (*cache.unbind(), positions.contiguous(), sequences.contiguous(), page_table)
    q_strides, k_strides, v_strides = (x.stride()[:2] for x in (q, k, v))
    shape = (kv_heads, group, cache.stride(1), width, padded)

    if tiles is not None:
        together = power_of_two(kv_heads, most=max(1, 1024 // padded))
        remember[tokens, triton.cdiv(kv_heads, together)](
            *(k, v, *paging, cos, sin, k_norm, out, k_strides, v_strides, page_table.stride(0), eps, *shape, together),
            **chip.launch,
        )
        tiling = _prefill_tiling(tokens * heads, group, padded, q.element_size(), chip)
        prefill[(len(tiles) * kv_heads * triton.cdiv(TILE * group, tiling.queries),)](
            *(q, *paging, tiles.contiguous(), cos, sin, q_norm, out, q_strides, page_table.stride(0), scale, eps),
            *(window, softcap, *shape, tiling.queries, tiling.block),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **chip.launch,
        )
        return out

    tiling = _decode_tiling(tokens, kv_heads, group, padded, q.element_size(), chip)
    lanes, longest = kv_heads * triton.cdiv(group, tiling.queries), page_table.shape[1] * PAGE
    useful = tokens * triton.cdiv(min(window + PAGE if window else longest, longest), tiling.shortest)
    helpers = min(tiling.splits - 1, useful - tokens) if tokens * max(lanes, 8) <= SPLIT_JOBS else 0
    bound = 0 if not helpers else 1 if tokens == 1 else power_of_two(tokens, 32 if tokens <= 32 else 256)
    sizes = q.new_empty(lanes, tokens + helpers, tiling.queries, dtype=torch.float32)
    partials = sizes.new_empty(*sizes.shape, padded)
    ahead = PREFETCH_BYTES // (tokens * lanes * 2 * PAGE * width * q.element_size())
    decode[(lanes * (tokens + helpers),)](
        *(q, k, v, *paging, cos, sin, q_norm, k_norm, out, partials, sizes, _arrivals(q.device)),
        *(q_strides, k_strides, v_strides, page_table.stride(0)),
        *(tokens, tiling.shortest, ahead, scale, eps, window, softcap, *shape, tiling.queries, tiling.block),
        *(bound, tiling.early, tiling.by_warps * tiling.warps),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **chip.launch,
    )
    return out
