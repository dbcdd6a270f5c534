"""Chooses the tiles of a projection, from its shape and the chip."""

from typing import NamedTuple

import triton
from torch import Tensor

from .device import Chip, power_of_two

FUSED_NORM_ROWS = 8
"""Every program repeats a fused norm. Above this a kernel of its own costs less, unless the tiling is direct."""

_DIRECT_ROWS = 16
"""With more, a program fills so many registers that the next kernel cannot start beside it."""

FUSED_ROWS = 32
"""cuBLAS is faster for more rows than this."""

_HELD = 1 << 16
"""So many 16-bit weights fill half of a processor's registers."""

_OPERANDS = _HELD * 5 // 4
"""With the inputs, that is. The rest is for the sums."""


class Tiling(NamedTuple):
    """One program's share of a projection."""

    rows: int
    columns: int
    """Rows of the weight, so twice the results when there is a gate."""
    depth: int
    """Inputs taken in one step."""
    slices: int
    """Parts of a step that go to different warps. A narrow tile has no other work to share between them."""
    warps: int
    stages: int
    early: bool
    """Whether to `release` the next kernel before waiting."""
    direct: bool = False
    """Whether the operands go straight to the tensor cores' registers. There is then one step, and a slice a warp."""


def tiling_of(rows: int, weight: Tensor, chip: Chip) -> Tiling | None:
    """How to fuse this projection, or None where cuBLAS is faster."""
    outputs, inputs = weight.shape
    if rows == 1 and weight.stride(1) == 1:
        depth = power_of_two(inputs, 16, 16384)
        if outputs <= inputs <= 4096:
            return Tiling(1, 8, depth, 1, power_of_two(depth // 512, 4), 1, early=True)
        return Tiling(1, 4 if depth <= 8192 else 2, depth, 1, power_of_two(depth // 1024), 1, early=True)
    if rows > FUSED_ROWS or weight.element_size() > 2:
        return None
    if rows <= _DIRECT_ROWS and weight.stride(1) == 1 and (direct := _direct_tiling(rows, outputs, inputs, chip)):
        return direct
    together, share = power_of_two(rows, 8), outputs // chip.processors
    if share >= 40:
        columns, slices, stages = 64, 1, 4
        depth = 128 if together > 16 or share >= 128 else 256
    else:
        columns, stages = power_of_two(share, 16, 32), 5
        depth = power_of_two(inputs // 4, 64, 512)
        if rows <= FUSED_NORM_ROWS and inputs <= min(1024, outputs // 2) and chip.shared_bytes >= 192 << 10:
            # For a transposed weight, which has no direct tiling: one step, loaded before the wait.
            return Tiling(together, columns, power_of_two(inputs, 64), 4, 4, 1, early=True)
        if together > 16 and 2 * outputs <= columns * chip.processors:
            together //= 2
        slices = 1 if together * columns >= 1024 and depth < 512 else 4
    early = rows > FUSED_NORM_ROWS and outputs > inputs
    return _fitted(Tiling(together, columns, depth, slices, 4, stages, early), chip)


def _direct_tiling(rows: int, outputs: int, inputs: int, chip: Chip) -> Tiling | None:
    """For a weight that fits in the chip's registers, where all of it can wait for the kernel before."""
    depth = power_of_two(inputs, 256)
    columns = power_of_two(triton.cdiv(outputs, chip.processors), 16, min(64, _HELD // depth))
    together = power_of_two(rows, 8) if (16 + columns) * depth <= _OPERANDS else 8
    programs = triton.cdiv(rows, together) * triton.cdiv(outputs, columns)
    if not chip.fragments or columns * depth > _HELD or programs > chip.processors * 5 // 4:
        return None
    return Tiling(together, columns, depth, 8, 8, 1, early=columns * depth < _HELD, direct=True)


def small_tiling(rows: int, outputs: int, inputs: int, chip: Chip) -> Tiling:
    """For small weights, where the time is latency: the smallest tile that needs only one program a processor."""
    depth = power_of_two(inputs, 256)
    for together, columns in [(8, 16), (16, 16), (16, 32), (32, 32), (32, 64)]:
        if triton.cdiv(rows, together) * triton.cdiv(outputs, columns) <= chip.processors:
            if (together + columns) * depth <= _OPERANDS:
                warps = min(depth // 128, 8)
                return Tiling(together, columns, depth, warps, warps, 1, early=False, direct=True)
            if inputs > 2048 and together * columns <= 1024:
                return _fitted(Tiling(together, columns, 8192 // columns, 4, 4, 5, early=False), chip)
    return _fitted(Tiling(power_of_two(rows, 8, 32), 64, 128, 1, 4, 4, early=False), chip)


def _fitted(tiling: Tiling, chip: Chip) -> Tiling:
    """All stages but one hold a step of 16-bit values in shared memory, and the reductions need a little too."""
    while (tiling.stages - 1) * (tiling.rows + tiling.columns) * tiling.depth * 2 > chip.shared_bytes * 3 // 4:
        tiling = tiling._replace(depth=tiling.depth // 2)
    return tiling
