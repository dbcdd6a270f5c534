"""Moving vectors to and from memory of any float type."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .language import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
    FLOATS,
    INT,
    VECTOR,
    WORD,
    WORDS,
    Address,
    Pointer,
    PointerType,
    call,
    primitive,
    routine,
)
from .target import LANES

CACHE_LINE = 64

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_INFINITY = 0x7F800000
_HALF_BIAS = (127 - 15) << 23
_LEAST_NORMAL_HALF = _HALF_BIAS + (1 << 23)


# Float16 is converted by hand: on processors without an instruction for it, LLVM calls a library that the JIT lacks.
def _from_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    size = b.and_(bits, WORDS(0x7FFF))
    moved = b.shl(size, WORDS(13))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS(2.0**-24)), WORDS)
    wide = b.select(b.icmp_signed("<", size, WORDS(0x400)), subnormal, b.add(moved, WORDS(_HALF_BIAS)))
    wide = b.select(b.icmp_signed("<", size, WORDS(0x7C00)), wide, b.or_(moved, WORDS(_INFINITY)))
    return b.or_(wide, b.shl(b.xor(bits, size), WORDS(16)))


def _to_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    size = b.and_(bits, WORDS(0x7FFFFFFF))
    normal = _round_off(b, b.sub(size, WORDS(_HALF_BIAS)), 13)
    # Beside 0.5, the last bit of a float32 is worth as much as that of a subnormal float16.
    subnormal = b.bitcast(b.fadd(b.bitcast(size, FLOATS), FLOATS(0.5)), WORDS)
    short = b.select(b.icmp_signed("<", normal, WORDS(0x7C00)), normal, WORDS(0x7C00))
    short = b.select(b.icmp_signed("<", size, WORDS(_LEAST_NORMAL_HALF)), subnormal, short)
    return b.or_(short, b.lshr(b.xor(bits, size), WORDS(16)))


def _round_off(b: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    """Drop the lowest bits, rounding to the nearest and ties to even."""
    odd = b.and_(b.lshr(bits, WORDS(count)), WORDS(1))
    return b.lshr(b.add(b.add(bits, odd), WORDS(2 ** (count - 1) - 1)), WORDS(count))


def _widen(b: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype in (BFLOAT16, FLOAT16):
        bits = b.zext(stored, WORDS)
        return b.bitcast(b.shl(bits, WORDS(16)) if dtype == BFLOAT16 else _from_float16(b, bits), FLOATS)
    return b.fptrunc(stored, FLOATS)


def _narrow(b: ir.IRBuilder, x: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype in (BFLOAT16, FLOAT16):
        bits = b.bitcast(x, WORDS)
        short = _round_off(b, bits, 16) if dtype == BFLOAT16 else _to_float16(b, bits)
        return b.trunc(b.select(b.fcmp_unordered("uno", x, x), WORDS(0x7FFF), short), _SHORTS)
    return b.fpext(x, ir.VectorType(_element(dtype), LANES))


def _element(dtype: types.Type) -> ir.Type:
    return {types.float32: FLOAT, types.float64: ir.DoubleType()}.get(dtype) or ir.IntType(dtype.bitwidth)


def _spare(b: ir.IRBuilder, like: Address) -> Address:
    return Address(cgutils.alloca_once(b, _element(like.dtype), size=LANES), like.dtype)


def _copy(b: ir.IRBuilder, to: Address, source: Address, count: ir.Value) -> None:
    cgutils.raw_memcpy(b, to.value, source.value, count, to.dtype.bitwidth // 8)


@primitive(VECTOR)
def load(b: ir.IRBuilder, at: Address, count: ir.Value | None = None) -> ir.Value:
    """Read a vector. With a positive `count` below LANES, touch only that many elements and give zero for the rest."""
    kind = ir.VectorType(_element(at.dtype), LANES)
    if count is None:
        return _widen(b, at.read(b, kind), at.dtype)
    spare, partial = _spare(b, at), b.icmp_signed("<", count, INT(LANES))
    with b.if_then(partial, likely=False):
        spare.write(b, kind(None))
        _copy(b, spare, at, count)
    return load(b, Address(b.select(partial, spare.value, at.value), at.dtype))


@primitive(types.void)
def store(b: ir.IRBuilder, at: Address, x: ir.Value, count: ir.Value | None = None) -> None:
    """Write a vector, or no more than its first `count` elements."""
    if count is None:
        at.write(b, _narrow(b, x, at.dtype))
        return
    spare, partial = _spare(b, at), b.icmp_signed("<", count, INT(LANES))
    store(b, Address(b.select(partial, spare.value, at.value), at.dtype), x)
    with b.if_then(partial, likely=False):
        _copy(b, at, spare, count)


@primitive(types.void)
def prefetch(b: ir.IRBuilder, at: Address) -> None:
    """Ask for a cache line. Any address is safe."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(at.value, cgutils.voidptr_t), WORD(0), WORD(2), WORD(1))


@primitive(lambda like, count: like)
def stack_like(b: ir.IRBuilder, like: Address, count: ir.Value) -> ir.Value:
    """Scratch that is private to the thread and warm in its cache. It lasts until the routine returns: not in loops."""
    space = b.alloca(_element(like.dtype), size=count)
    space.align = CACHE_LINE
    return space


@primitive(PointerType(types.float32))
def stack(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """`stack_like` for float32."""
    return stack_like(b, Address(None, types.float32), count)


@primitive(types.void)
def transpose(b: ir.IRBuilder, to: Address, to_stride: ir.Value, source: Address, source_stride: ir.Value) -> None:
    """Copy a square of LANES rows, swapping rows and columns."""
    half = LANES // 2
    rows = [load(b, source.plus(b, b.mul(source_stride, INT(row)))) for row in range(LANES)]
    zips = [WORDS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [b.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in zips]
    for row, x in enumerate(rows):
        store(b, to.plus(b, b.mul(to_stride, INT(row))), x)


@routine
def copy(to: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(to + i, load(source + i, count - i), count - i)
