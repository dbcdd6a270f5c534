"""Arithmetic on vectors, in generic LLVM IR that compiles for any processor."""

import math
from collections.abc import Callable

from llvmlite import ir
from numba import types

from .language import FLOATS, VECTOR, WORD, WORDS, call, primitive, spread
from .target import LANES

UNDERFLOW = -87.0
"""`exp` is zero below this, so it never gives a subnormal number, which some processors are slow with."""


@primitive(VECTOR)
def lane_numbers(b: ir.IRBuilder) -> ir.Value:
    return FLOATS([float(lane) for lane in range(LANES)])


@primitive(VECTOR)
def where(b: ir.IRBuilder, mask: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(mask, spread(b, x), spread(b, y))


@primitive(VECTOR)
def maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """`y` where either is NaN."""
    x, y = spread(b, x), spread(b, y)
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(VECTOR)
def minimum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """`y` where either is NaN."""
    x, y = spread(b, x), spread(b, y)
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def _fold(b: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for level in range(1, LANES.bit_length()):
        x = combine(b, x, b.shuffle_vector(x, x, WORDS([lane ^ (LANES >> level) for lane in range(LANES)])))
    return b.extract_element(x, WORD(0))


@primitive(types.float32)
def total(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, ir.IRBuilder.fadd)


@primitive(types.float32)
def largest(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, maximum)


@primitive(types.float32)
def smallest(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, minimum)


@primitive(types.boolean)
def any_lane(b: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    bits = ir.IntType(LANES)
    return b.icmp_unsigned("!=", b.bitcast(mask, bits), bits(0))


def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


@primitive(VECTOR)
def exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2**n * exp(r), where r = x - n * log(2) is small enough for a Taylor series. It saturates and keeps NaN."""
    x = minimum(b, FLOATS(88.0), x)
    # A sum this large has no fraction bits, so it rounds to an integer and holds the biased n in its lowest bits.
    rounder = FLOATS(1.5 * 2**23 + 127)
    shifted = multiply_add(b, x, FLOATS(1 / math.log(2)), rounder)
    n, r = b.fsub(shifted, rounder), x
    short_log = 355 / 512  # Its product with n is exact.
    for part in (short_log, math.log(2) - short_log):
        r = multiply_add(b, n, FLOATS(-part), r)
    series = FLOATS(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = multiply_add(b, series, r, FLOATS(1 / math.factorial(power)))
    scaled = b.fmul(series, b.bitcast(b.shl(b.bitcast(shifted, WORDS), WORDS(23)), FLOATS))
    return b.select(b.fcmp_ordered("<", x, FLOATS(UNDERFLOW)), FLOATS(0.0), scaled)
