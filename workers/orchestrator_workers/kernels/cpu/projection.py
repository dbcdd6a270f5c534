"""The fused linear layer, over weights packed so that each thread reads one unbroken stream."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from .language import Pointer, Vector, routine, spread
from .launch import Bound, bind, require_sizes
from .memory import load, stack, stack_like, store
from .norm import normalise
from .target import HAS_AMX, HAS_BF16_DOT, LANES
from .tile import PANEL, ROWS, multiply_tile
from .vectors import exp

_GATES = {None: (0.0, 0.0), "silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715)}
"""Each activation is x * sigmoid(slope * x * (1 + bend * x**2))."""

_BLOCK_BYTES = 384 << 10
"""Room for the rows that meet the weights in one pass. They live on the stack and should stay in the L2 cache."""

_LOOK_AHEAD = 1024
"""Words between the weights in use and those being fetched."""

_AMX_ROWS = 64
"""From this many bfloat16 rows, a processor's matrix unit, which only torch uses, outweighs the packing."""


class Projection(NamedTuple):
    out: Pointer
    x: Pointer
    packed: Pointer
    bias: Pointer
    norm: Pointer
    residual: Pointer
    staged_like: Pointer
    rows: int
    inputs: int
    outputs: int
    panels: int
    steps: int
    block_rows: int
    staged_stride: int
    eps: float
    slope: float
    bend: float


def pack(weight: Tensor, gated: bool) -> Tensor | None:
    """Rearrange to [panels, steps, PANEL, weights in a 32-bit word], padded with zeros.

    A gated panel holds a vector of switches, then the vector of values that they multiply.
    """
    if weight.dtype not in (torch.bfloat16, torch.float32) or not weight.numel():
        return None
    per_word, parts = 4 // weight.element_size(), 2 if gated else 1
    columns = PANEL // parts
    halves = weight.detach().unflatten(0, (parts, -1))
    padding = (0, -halves.shape[2] % per_word, 0, -halves.shape[1] % columns)
    halves = (F.pad(halves, padding) if any(padding) else halves).contiguous()
    words = halves.flatten().view(torch.int32).view(parts, halves.shape[1] // columns, columns, -1)
    panels = words.permute(1, 3, 0, 2).clone(memory_format=torch.contiguous_format)
    return panels.flatten().view(weight.dtype).view(len(panels), -1, PANEL, per_word)


@routine
def _biased(sums: Pointer, bias: Pointer, column: int, count: int) -> Vector:
    return load(sums) + load(bias + column, count) if bias else load(sums)


@routine
def _finish(job: Projection, sums: Pointer, first_row: int, rows: int, panel: int) -> None:
    """Apply the bias, the gate and the residual to one tile, and write it."""
    columns = LANES if job.slope else PANEL
    for row in range(rows):
        for lane in range(0, min(columns, job.outputs - panel * columns), LANES):
            column = panel * columns + lane
            count, own = job.outputs - column, sums + (row * PANEL + lane)
            y = _biased(own, job.bias, column, count)
            if job.slope:
                y = y / (1 + exp(y * -job.slope * (1 + y * y * job.bend)))
                y *= _biased(own + LANES, job.bias, job.outputs + column, count)
            at = (first_row + row) * job.outputs + column
            if job.residual:
                y += load(job.residual + at, count)
            store(job.out + at, y, count)


@routine
def project(job: Projection, thread: int, threads: int) -> None:
    stride, size = job.staged_stride, job.steps * PANEL
    staged, sums = stack_like(job.staged_like, job.block_rows * stride), stack(ROWS * PANEL)
    begin, end = job.panels * thread // threads, job.panels * (thread + 1) // threads
    for block in range(0, job.rows, job.block_rows):
        rows = min(job.block_rows, job.rows - block)
        # Each thread stages every row for itself, which costs less than a panel and needs no barrier.
        for row in range(rows):
            store(staged + (row * stride + job.inputs), spread(0.0))  # It meets the padding of an odd width.
            normalise(staged + row * stride, job.x + (block + row) * job.inputs, job.norm, job.inputs, job.eps)
        tiles = (rows + ROWS - 1) // ROWS
        pace = (PANEL + tiles - 1) // tiles
        for panel in range(begin, end):
            weights = job.packed + panel * size
            for tile in range(tiles):
                # Several tiles share out the fetching of the next panel, so that memory is busy during all of them.
                ahead = weights + (_LOOK_AHEAD if tiles == 1 else size + tile * pace * job.steps)
                row = tile * ROWS
                count = min(ROWS, rows - row)
                multiply_tile(sums, PANEL, staged + row * stride, stride, weights, PANEL, count, job.steps, ahead, pace)
                _finish(job, sums, block + row, count, panel)


def bind_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    packed: Tensor | None,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    gate: str | None,
    residual: Tensor | None,
) -> Bound:
    rows, inputs, outputs = math.prod(x.shape[:-1]), x.shape[-1], out.shape[-1]
    paired = weight.dtype == torch.bfloat16
    if packed is None or (paired and HAS_AMX and rows >= _AMX_ROWS):
        args = (x, weight, None, bias, norm, eps, gate, residual)
        return torch.inference_mode()(lambda: out.copy_(reference.linear(*args)))
    size = rows * outputs
    require_sizes(out=(out, size), residual=(residual, size), norm=(norm, inputs), bias=(bias, len(weight)))
    panels, steps, columns, per_word = packed.shape
    if (panels, steps, columns) != (-(-outputs // (LANES if gate else PANEL)), -(-inputs // per_word), PANEL):
        raise ValueError(
            f"`packed` has shape {tuple(packed.shape)}, which does not map {inputs} inputs to {outputs} outputs on "
            f"this processor; make it here with `pack(weight, gated={gate is not None})`"
        )
    staged_like = torch.empty(0, dtype=torch.bfloat16 if paired and HAS_BF16_DOT else torch.float32)
    stride = -(-inputs // PANEL) * PANEL + PANEL
    fitting = max(1, _BLOCK_BYTES // (stride * staged_like.element_size()))
    block_rows = max(1, min(rows, fitting // ROWS * ROWS or fitting))
    words = packed.view(torch.int32) if paired else packed
    job = Projection(
        *(out, x, words, bias, norm, residual, staged_like),
        *(rows, inputs, outputs, panels, steps, block_rows, stride),
        *(float(eps), *_GATES[gate]),
    )
    return bind(project, job, rows * weight.numel())
