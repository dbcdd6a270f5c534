"""Norm, projection, gate and residual: one kernel for a few rows, and cuBLAS between two small ones for many."""

from collections.abc import Sequence

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .device import chip_of, pin, prefetch, prefetch_vector, release, threads, wait
from .fragments import along, from_along, repeated, summed
from .norm import rms_norm
from .projection_tiles import FUSED_NORM_ROWS, small_tiling, tiling_of

PREFETCH_BYTES = 16 << 20
"""How much of a weight to ask for ahead of its use. More would push itself out of the L2 cache."""


@triton.jit
def _gated(switch: tl.tensor, value: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE == "silu":
        steepened = switch
    else:
        tl.static_assert(GATE == "gelu_tanh", "unknown gate")
        steepened = 1.5957691216057308 * (switch + 0.044715 * switch * switch * switch)
    return switch * tl.sigmoid(steepened) * value


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))


@triton.jit
def _accumulate(
    sums: tl.tensor, squares: tl.tensor, x: tl.tensor, w: tl.tensor, norm: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add `w` times the transpose of `x` to `sums` and, under a norm, `x` times its own transpose to `squares`.

    The weight is on the left because tensor cores take as few as 8 columns, but no fewer than 16 or 64 rows.
    """
    if norm is not None:
        gain = tl.load(norm + k, k < INPUTS, 0.0)
    if x.shape[-2] == 1:
        wide = x.to(tl.float32)
        if norm is not None:
            squares += tl.sum(wide * wide, 1)[None, :]
            wide *= gain.to(tl.float32)
        sums += tl.sum(w.to(tl.float32) * wide, 1)[:, None]
    else:
        if norm is not None:
            squares = tl.dot(x, tl.trans(x), squares)
            if x.dtype == tl.float16:  # It is not normalised yet, so with the gain it could overflow.
                w *= gain
            else:
                x *= gain
        sums = tl.dot(w, tl.trans(x), sums)
    return sums, squares


@triton.jit
def _accumulate_directly(
    sums: tl.tensor,
    squares: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    norm: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Like `_accumulate`, for a `w` that was loaded from `along`. `x` is the address of `rows` rows."""
    WARPS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    ROWS: tl.constexpr = sums.shape[2]
    EACH: tl.constexpr = w.numel // (WARPS * COLUMNS)
    _, row, k = along(ROWS, EACH, WARPS, True)
    x = tl.load(x + row * INPUTS + k, (row < rows) & (k < INPUTS), 0.0)
    if norm is not None:
        _, _, k = along(8, EACH, WARPS, True)
        gain = tl.load(norm + k, k < INPUTS, 0.0)
    pin(True)
    if norm is not None:
        squares = tl.dot(from_along(x, ROWS, WARPS), tl.trans(from_along(x, ROWS, WARPS)), squares)
        if x.dtype == tl.float16:  # It could overflow, as in `_accumulate`.
            w *= repeated(gain, EACH // 32, COLUMNS // 8)
        else:
            x *= repeated(gain, EACH // 32, ROWS // 8)
    return tl.dot(from_along(w, COLUMNS, WARPS), tl.trans(from_along(x, ROWS, WARPS)), sums), squares


@triton.jit(do_not_specialize=["rows"])
def _project(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    RESULTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    GATE: tl.constexpr,
    AHEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    EARLY: tl.constexpr,
    DIRECT: tl.constexpr,
    GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release(OVERLAP and EARLY)
    # Under a gate each switch lies beside its value, so that one product gives both.
    PARTS: tl.constexpr = 1 if GATE is None else 2
    KEPT: tl.constexpr = COLUMNS // PARTS
    row_blocks = 1 if ROWS == 1 else tl.cdiv(rows, ROWS)
    first, row_block = tl.program_id(0) // row_blocks * KEPT, tl.program_id(0) % row_blocks
    row = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    real = tl.full([1, 1], True, tl.int1) if ROWS == 1 else row < rows
    output = _outputs(first, tl.arange(0, COLUMNS), RESULTS, PARTS)
    k = tl.arange(0, DEPTH // SLICES)[None, :]
    sums, squares = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([ROWS, ROWS], tl.float32)
    if SLICES > 1:
        k = tl.arange(0, SLICES)[:, None, None] * (DEPTH // SLICES) + k[None, :, :]
        sums, squares = tl.zeros([SLICES, COLUMNS, ROWS], tl.float32), tl.zeros([SLICES, ROWS, ROWS], tl.float32)
    xs = x + row * INPUTS + k
    ws = weight + output[:, None] * OUTPUT_STRIDE + k.to(tl.int64) * INPUT_STRIDE
    if DIRECT:
        _, column, k = along(COLUMNS, DEPTH // SLICES, SLICES, True)
        ws = weight + _outputs(first, column, RESULTS, PARTS) * OUTPUT_STRIDE + k

    if DEPTH >= INPUTS:
        w = tl.load(ws, k < INPUTS, 0.0, eviction_policy="evict_first")
    elif OVERLAP and AHEAD:
        starts = weight + _outputs(first, threads(), RESULTS, PARTS) * OUTPUT_STRIDE
        prefetch(starts, (threads() < COLUMNS) & (row_block == 0), AHEAD)
    if OVERLAP:
        prefetch_vector(norm, INPUTS)
        prefetch_vector(bias, RESULTS * PARTS)
    wait(OVERLAP)
    release(OVERLAP and not EARLY)

    result = first + tl.arange(0, KEPT)[None, :]
    live = real & (result < RESULTS)
    if residual is not None:
        skipped = tl.load(residual + row * RESULTS + result, live)
    if bias is not None:
        offset = tl.load(bias + output[None, :])
    if not DIRECT and (residual is not None or bias is not None):
        pin()
    if DIRECT:
        above = row_block * ROWS
        sums, squares = _accumulate_directly(sums, squares, x + above * INPUTS, w, norm, rows - above, INPUTS)
    elif DEPTH >= INPUTS:
        sums, squares = _accumulate(sums, squares, tl.load(xs, real & (k < INPUTS), 0.0), w, norm, k, INPUTS)
    else:
        for start in range(0, INPUTS, DEPTH):
            inside = k < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - start)
            w = tl.load(ws + tl.cast(start, tl.int64) * INPUT_STRIDE, inside, 0.0, eviction_policy="evict_first")
            part = tl.load(xs + start, real & inside, 0.0)
            sums, squares = _accumulate(sums, squares, part, w, norm, start + k, INPUTS)

    sums = tl.trans(sums)
    if SLICES > 1:
        sums = summed(sums) if DIRECT else tl.sum(sums, 0)
    if norm is not None:
        if ROWS > 1:
            diagonal = tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :]
            squares = tl.sum(tl.where(diagonal, squares, 0.0), -1)
            squares = (tl.sum(squares, 0) if SLICES > 1 else squares)[:, None]
        sums *= tl.rsqrt(squares / INPUTS + eps)
    if bias is not None:
        sums += offset.to(tl.float32)
    if GATE is not None:
        switch, value = tl.split(tl.reshape(sums, [ROWS, KEPT, 2]))
        sums = _gated(switch, value, GATE)
    if GELU:
        sums = _gelu(sums)
    if residual is not None:
        sums += skipped.to(tl.float32)
    tl.store(out + row * RESULTS + result, sums, live)


@triton.jit(do_not_specialize=["rows"])
def _project_each(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    RESULTS: tl.constexpr,
    INPUTS: tl.constexpr,
    AHEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    EARLY: tl.constexpr,
    DIRECT: tl.constexpr,
    GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    part, weight, bias = tl.program_id(1), weights[0], biases[0]
    for other in tl.static_range(1, len(weights)):
        weight, bias = tl.where(part == other, weights[other], weight), tl.where(part == other, biases[other], bias)
    out += part * rows * RESULTS
    _project(
        *(x, weight, bias, None, residual, out, rows, 0.0, RESULTS, INPUTS, INPUTS, 1, None, AHEAD),
        *(ROWS, COLUMNS, DEPTH, SLICES, EARLY, DIRECT, GELU, OVERLAP),
    )


@triton.jit
def _outputs(first: tl.tensor, column: tl.tensor, RESULTS: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """The weight's row for each column of a tile. Those past the end wrap round, so loads need no mask."""
    return ((first + column // PARTS) % RESULTS + column % PARTS * RESULTS).to(tl.int64)


@triton.jit
def _finish(
    y: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    RESULTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * RESULTS
    result = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = result < RESULTS
    wait(OVERLAP)
    release(OVERLAP)
    if GATE is None:
        sums = tl.load(y + row + result, live).to(tl.float32)
    else:
        switch = y + 2 * row + result
        sums = _gated(tl.load(switch, live).to(tl.float32), tl.load(switch + RESULTS, live).to(tl.float32), GATE)
    if residual is not None:
        sums += tl.load(residual + row + result, live).to(tl.float32)
    tl.store(out + row + result, sums, live)


def _ahead(outputs: int, weight: Tensor) -> int:
    """How many inputs of each output to prefetch."""
    return min(weight.shape[1], PREFETCH_BYTES // (outputs * weight.element_size()))


def pack(weight: Tensor, gated: bool) -> None:
    """The kernels read a weight where it lies, so the GPU holds no second copy."""


def linear(
    x: Tensor,
    weight: Tensor,
    packed: Tensor | None,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    gate: str | None,
    residual: Tensor | None,
) -> Tensor:
    """See `reference.linear`. `weight` is read early, so it must not be the result of a kernel just before."""
    chip, rows, (outputs, inputs) = chip_of(x.device), x.shape[:-1].numel(), weight.shape
    results = outputs if gate is None else outputs // 2
    tiling = tiling_of(rows, weight, chip)
    if norm is not None and (tiling is None or (rows > FUSED_NORM_ROWS and not tiling.direct)):
        x, norm = rms_norm(x, norm, eps), None
    if tiling is None:
        y = F.linear(x, weight, bias)
        if gate is None and residual is None:
            return y
        out = y if gate is None else x.new_empty(*x.shape[:-1], results)
        _finish[rows, triton.cdiv(results, 1024)](y, residual, out, results, gate, 1024, **chip.launch)
        return out
    out = x.new_empty(*x.shape[:-1], results)
    ahead = _ahead(outputs, weight) if weight.stride(1) == 1 else 0
    _project[(triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.columns),)](
        *(x, weight, bias, norm, residual, out, rows, eps, results, inputs, *weight.stride(), gate, ahead),
        *(tiling.rows, tiling.columns, tiling.depth, tiling.slices, tiling.early, tiling.direct),
        GELU=False,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **chip.launch,
    )
    return out


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], gelu: bool = False, residual: Tensor | None = None
) -> Tensor:
    """Stacked projections of a few rows by separate weights of one shape. All is contiguous, in half precision."""
    chip, rows, (results, inputs) = chip_of(x.device), x.shape[:-1].numel(), weights[0].shape
    outputs, out = len(weights) * results, x.new_empty(len(weights), *x.shape[:-1], results)
    tiling = small_tiling(rows, outputs, inputs, chip)
    _project_each[triton.cdiv(rows, tiling.rows) * triton.cdiv(results, tiling.columns), len(weights)](
        *(x, tuple(weights), tuple(biases), residual, out, rows, results, inputs, _ahead(outputs, weights[0])),
        *(tiling.rows, tiling.columns, tiling.depth, tiling.slices, tiling.early, tiling.direct, gelu),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **chip.launch,
    )
    return out
