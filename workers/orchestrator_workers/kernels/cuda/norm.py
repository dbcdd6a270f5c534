"""RMS and layer normalisation as a kernel of its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .device import chip_of, pin, power_of_two, prefetch_vector, release, wait


@triton.jit(do_not_specialize=["rows"])
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release(OVERLAP)
    if OVERLAP:
        prefetch_vector(weight, WIDTH)
        prefetch_vector(bias, WIDTH)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < WIDTH)
    wait(OVERLAP)
    wide = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        offset = tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
        pin()
        wide = tl.where(live, wide - tl.sum(wide, 1, keep_dims=True) / WIDTH, 0.0)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    scaled = unit.to(x.dtype.element_ty).to(tl.float32) * gain if bias is None else unit * gain + offset
    tl.store(out + row * WIDTH + column, scaled, live)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """See `reference.rms_norm`. `x` is contiguous."""
    out = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    block = power_of_two(width)
    together = max(1, 1024 // block)
    _normalise[(triton.cdiv(rows, together),)](
        *(x, weight, None, out, rows, eps, width, together, block),
        num_warps=power_of_two(block // 512, 4, 16),
        **chip_of(x.device).launch,
    )
    return out


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """For a few contiguous rows. Each has as few warps as can hold it, since sums across warps are slow."""
    out, rows, width = torch.empty_like(x), x.shape[:-1].numel(), x.shape[-1]
    block = power_of_two(width)
    _normalise[(rows,)](
        *(x, weight, bias, out, rows, eps, width, 1, block),
        num_warps=power_of_two(block // 1024, 1, 16),
        **chip_of(x.device).launch,
    )
    return out
