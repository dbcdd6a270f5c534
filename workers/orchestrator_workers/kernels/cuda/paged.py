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
"""Most decode jobs whose contexts are split. There is a counter for each."""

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
    """Most programs that share one context."""
    shortest: int = 1
    """Fewest positions that are worth a program."""
    early: bool = False
    """Whether to `release` the next kernel before waiting."""
    held: bool = False
    """Whether to load the first block before waiting."""


def _decode_tiling(tokens: int, kv_heads: int, group: int, head_bytes: int, chip: Chip) -> Tiling:
    queries, block = power_of_two(group, most=16), power_of_two(16384 // head_bytes, 16, 64)
    jobs = tokens * kv_heads
    if tokens == 1 and group <= 2:
        # Only latency counts here. One warp for each query head needs no barrier and no shared memory.
        return Tiling(1, block // 2, 1, 1, splits=32, early=True)
    if tokens == 1:
        return Tiling(queries, 2 * block, 4, 1, splits=32, held=True)
    if jobs <= chip.processors:
        return Tiling(queries, block, 2, 2, min(32, 3 * chip.processors // jobs), shortest=2 * block, held=True)
    # Every processor has work already. Splits only keep one long context from holding up the rest.
    if jobs <= 2 * chip.processors:
        return Tiling(queries, 2 * block, 8, 3, splits=2, shortest=1024, early=True)
    return Tiling(queries, block, 2, 3, splits=2, shortest=1024)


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

    tiling = _decode_tiling(tokens, kv_heads, group, padded * q.element_size(), chip)
    jobs = tokens * kv_heads * triton.cdiv(group, tiling.queries)
    longest = page_table.shape[1] * PAGE
    useful = triton.cdiv(min(window or longest, longest), max(tiling.shortest, tiling.block))
    splits = min(tiling.splits, useful) if jobs <= SPLIT_JOBS else 1
    sizes = q.new_empty(jobs, splits, tiling.queries, dtype=torch.float32)
    partials = sizes.new_empty(*sizes.shape, padded)
    ahead = PREFETCH_BYTES // (jobs * 2 * PAGE * width * q.element_size())
    decode[jobs, splits](
        *(q, k, v, *paging, cos, sin, q_norm, k_norm, out, partials, sizes, _arrivals(q.device)),
        *(q_strides, k_strides, v_strides, page_table.stride(0)),
        *(tiling.shortest, ahead, scale, eps, window, softcap, *shape, tiling.queries, tiling.block),
        *(tiling.held, tiling.early),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **chip.launch,
    )
    return out
