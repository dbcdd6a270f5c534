"""The pointer and vector types that kernels are written in, and the two ways to define a function over them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from .target import LANES

Pointer: TypeAlias = Any
"""A tensor or None in a job. A kernel sees the address of its first element, which is false for None."""

Vector: TypeAlias = Any
"""LANES float32 values. A number that meets one is repeated in every lane."""

INT, WORD, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)

# Numba has no 16-bit floats. These integer types, which no kernel needs otherwise, stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16

OPTIONS = {"error_model": "numpy", "_nrt": False}


class PointerType(types.CPointer):
    """A type of our own, so that its arithmetic does not leak into other users of Numba."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"pointer({dtype})"


class LanesType(types.Type):
    def __init__(self, name: str, bits: int) -> None:
        super().__init__(name)
        self.bits = bits


VECTOR, MASK = LanesType("vector", 32), LanesType("mask", 1)
register_model(PointerType)(models.PointerModel)


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, FLOATS if kind == VECTOR else ir.VectorType(ir.IntType(kind.bits), LANES))


class Address(NamedTuple):
    """A pointer as a primitive sees it."""

    value: ir.Value
    dtype: types.Type

    def plus(self, b: ir.IRBuilder, offset: ir.Value) -> "Address":
        return Address(b.gep(self.value, [offset]), self.dtype)

    def read(self, b: ir.IRBuilder, kind: ir.Type) -> ir.Value:
        return b.load(b.bitcast(self.value, kind.as_pointer()), align=1)

    def write(self, b: ir.IRBuilder, value: ir.Value) -> None:
        b.store(value, b.bitcast(self.value, value.type.as_pointer()), align=1)


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Python function callable from kernels. It cannot allocate or raise."""
    return register_jitable(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)`, which writes LLVM IR, callable from kernels without its builder.

    `result` is a Numba type, or a function from the arguments' types to one. Numbers arrive as int64 or float32.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        infer = (lambda *_: result) if isinstance(result, types.Type) else result
        _define(emit, infer, emit, [(types.VarArg(types.Any),)])
        return emit

    return register


def _define(name: Any, infer: Callable[..., Any], emit: Callable[..., Any], overloads: list[tuple]) -> None:
    def narrowed(kind: types.Type) -> types.Type:
        if isinstance(kind, types.Integer):
            return types.int64
        return types.float32 if isinstance(kind, types.Float) else kind

    class Template(AbstractTemplate):
        key = name

        def generic(self, args: tuple, keywords: dict) -> Any:
            result = infer(*args)
            return None if result is None else result(*map(narrowed, args))

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: tuple) -> ir.Value:
        pairs = zip(values, signature.args, strict=True)
        result = emit(b, *(Address(v, kind.dtype) if isinstance(kind, PointerType) else v for v, kind in pairs))
        return context.get_dummy_value() if result is None else result

    infer_global(name, types.Function(Template))
    for overload in overloads:
        lower_builtin(name, *overload)(lower)


def _operator(names: list[Any], result: Any, emit: Callable[..., Any], overloads: list[tuple]) -> None:
    def infer(*args: types.Type) -> Any:
        if any(len(args) == len(overload) and all(map(isinstance, args, overload)) for overload in overloads):
            return args[0] if result is None else result
        return None

    for name in names:
        _define(name, infer, emit, overloads)


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def repeated(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return b.shuffle_vector(b.insert_element(empty, value, WORD(0)), empty, WORDS(None))


@primitive(VECTOR)
def spread(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A number in every lane; a vector stays as it is."""
    if value.type == FLOATS:
        return value
    return repeated(b, b.sitofp(value, FLOAT) if value.type == INT else value)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    # Contraction alone: the kernels rely on infinities, NaN and the order of their sums.
    return lambda b, x, y: getattr(b, instruction)(spread(b, x), spread(b, y), flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda b, x, y: b.fcmp_ordered(symbol, spread(b, x), spread(b, y))


_MIXED: list[tuple] = [(LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)]
_operator([operator.add, operator.iadd], VECTOR, _arithmetic("fadd"), _MIXED)
_operator([operator.sub, operator.isub], VECTOR, _arithmetic("fsub"), _MIXED)
_operator([operator.mul, operator.imul], VECTOR, _arithmetic("fmul"), _MIXED)
_operator([operator.truediv], VECTOR, _arithmetic("fdiv"), _MIXED)
_operator([operator.lt], MASK, _comparison("<"), _MIXED)
_operator([operator.ge], MASK, _comparison(">="), _MIXED)
_operator([operator.and_], MASK, lambda b, x, y: b.and_(x, y), [(LanesType, LanesType)])
_operator([operator.add], None, lambda b, at, offset: at.plus(b, offset).value, [(PointerType, types.Integer)])
_operator([bool], types.boolean, lambda b, at: cgutils.is_not_null(b, at.value), [(PointerType,)])
