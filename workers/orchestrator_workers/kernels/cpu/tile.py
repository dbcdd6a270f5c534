"""The inner loop of every matrix product: a few rows times a panel of two vectors, summed in registers."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .language import BFLOAT16, FLOAT, FLOATS, INT, WORD, WORDS, Address, call, primitive, repeated
from .memory import CACHE_LINE, load, prefetch
from .target import LANES, REGISTERS
from .vectors import multiply_add

PANEL = 2 * LANES
"""Columns in a tile."""

ROWS = REGISTERS // 4
"""Most rows in a tile. Their sums take half of the registers."""


def _read_weights(b: ir.IRBuilder, at: Address) -> ir.Value:
    return at.read(b, WORDS) if at.dtype == types.int32 else load(b, at)


def _accumulate(b: ir.IRBuilder, x: Address, step: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    if weights.type == FLOATS:
        return multiply_add(b, repeated(b, x.plus(b, step).read(b, FLOAT)), weights, sums)
    pair = x.plus(b, b.mul(step, INT(2)))
    if x.dtype == BFLOAT16:
        return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, repeated(b, pair.read(b, WORD)))
    for i, half in enumerate((b.shl(weights, WORDS(16)), b.and_(weights, WORDS(-(1 << 16))))):
        sums = _accumulate(b, pair, INT(i), b.bitcast(half, FLOATS), sums)
    return sums


@primitive(types.void)
def multiply_tile(
    b: ir.IRBuilder,
    out: Address,
    out_stride: ir.Value,
    x: Address,
    x_stride: ir.Value,
    panel: Address,
    panel_stride: ir.Value,
    rows: ir.Value,
    steps: ir.Value,
    ahead: Address | None = None,
    pace: ir.Value | None = None,
) -> None:
    """out[:rows, :PANEL] = x[:rows] @ panel[:steps, :PANEL], with each sum in the same order whatever `rows` is.

    An int32 panel holds two bfloat16 weights in a word, for two neighbouring elements of `x`. `x` is float32, or
    bfloat16 to use AVX-512-BF16 on such a panel. Each step prefetches from `ahead`, which moves on by `pace`.
    """
    done = b.append_basic_block()
    switch = b.switch(rows, done)
    for count in range(1, ROWS + 1):
        case = b.append_basic_block()
        switch.add_case(INT(count), case)
        b.position_at_end(case)
        sums = {(r, c): cgutils.alloca_once_value(b, FLOATS(0.0)) for r in range(count) for c in (0, LANES)}
        with cgutils.for_range(b, steps) as loop:
            if ahead is not None:
                for line in range(0, PANEL, CACHE_LINE * 8 // ahead.dtype.bitwidth):
                    prefetch(b, ahead.plus(b, b.mul(loop.index, pace)).plus(b, INT(line)))
            start = panel.plus(b, b.mul(loop.index, panel_stride))
            weights = {column: _read_weights(b, start.plus(b, INT(column))) for column in (0, LANES)}
            for (row, column), slot in sums.items():
                own = x.plus(b, b.mul(x_stride, INT(row)))
                b.store(_accumulate(b, own, loop.index, weights[column], b.load(slot)), slot)
        for (row, column), slot in sums.items():
            out.plus(b, b.mul(out_stride, INT(row))).plus(b, INT(column)).write(b, b.load(slot))
        b.branch(done)
    b.position_at_end(done)
