"""Splits any nested value into its tensors and a hashable description of everything else."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from operator import is_
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor

Spec = tuple[Any, ...]
"""A node's kind, then what that kind needs. Equal specs mean equal values, tensors aside."""

_TENSOR: Spec = ("tensor",)
_PLAIN = {NoneType, bool, int, str, bytes, complex, object, range, torch.dtype, torch.device, torch.Size}
_NAMED = (type, Enum, FunctionType, BuiltinFunctionType)


class Opaque:
    """An object that cannot be looked into. It equals nothing, because it may have changed inside."""

    def __init__(self, value: object) -> None:
        self.value = value


def flatten(value: Any) -> tuple[Spec, list[Tensor]]:
    tensors: list[Tensor] = []
    return _describe(value, tensors, ()), tensors


def _describe(value: Any, tensors: list[Tensor], parents: tuple[int, ...]) -> Spec:
    kind = type(value)
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            return ("opaque", Opaque(value))
        tensors.append(value)
        return _TENSOR
    if kind is FunctionType and value.__closure__:
        return ("opaque", Opaque(value))
    if kind in _PLAIN or isinstance(value, _NAMED):
        return ("plain", value, kind)
    if kind is float:
        return ("plain", value, value.hex())  # 0.0 equals -0.0, but does not act like it.
    if id(value) in parents or isinstance(value, (torch.nn.Module, torch.Generator, Iterator)):
        return ("opaque", Opaque(value))
    parents = (*parents, id(value))
    if kind is tuple or kind is list:
        return ("sequence", kind, *[_describe(item, tensors, parents) for item in value])
    if kind is dict:
        return ("dict", tuple(value), *[_describe(item, tensors, parents) for item in value.values()])
    if _mirrors_its_items(value):
        layout = (kind, tuple(value), tuple(vars(value)))
        return ("record", layout, *[_describe(item, tensors, parents) for item in value.values()])
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return ("opaque", Opaque(value))
    if isinstance(reduced, str):
        return ("plain", value, kind)
    build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    parts = (arguments, state, list(items or ()), dict(pairs or ()))
    return ("object", build, *[_describe(part, tensors, parents) for part in parts])


def _mirrors_its_items(value: Any) -> bool:
    """A `ModelOutput` holds each tensor as an item and as an attribute, and pickles it a third time."""
    if not isinstance(value, OrderedDict) or not hasattr(value, "__dataclass_fields__"):
        return False
    return all(field is value.get(name) for name, field in vars(value).items())


def unflatten(spec: Spec, tensors: Sequence[Any]) -> Any:
    return _build(spec, iter(tensors))


def _build(spec: Spec, tensors: Iterator[Any]) -> Any:
    kind = spec[0]
    if kind == "tensor":
        return next(tensors)
    if kind == "plain":
        return spec[1]
    if kind == "opaque":
        return spec[1].value
    children = [_build(child, tensors) for child in spec[2:]]
    if kind == "sequence":
        return spec[1](children)
    if kind == "dict":
        return dict(zip(spec[1], children, strict=True))
    if kind == "record":
        record_type, keys, fields = spec[1]
        record = OrderedDict.__new__(record_type)
        for key, item in zip(keys, children, strict=True):
            OrderedDict.__setitem__(record, key, item)
        vars(record).update(zip(fields, map(record.get, fields), strict=True))
        return record
    arguments, state, items, pairs = children
    value = spec[1](*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for fields in state if isinstance(state, tuple) else (state,):
            for name, field in (fields or {}).items():
                object.__setattr__(value, name, field)
    if items:
        value.extend(items)
    for key, item in pairs.items():
        value[key] = item
    return value


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with each tensor replaced."""
    spec, tensors = flatten(value)
    return unflatten(spec, [change(tensor) for tensor in tensors])


def on_device(value: Any, device: torch.device) -> Any:
    """`value` itself if nothing has to move. A tensor that it holds twice is still one tensor afterwards."""
    spec, tensors = flatten(value)
    away = {id(tensor): tensor for tensor in tensors if tensor.device != device}
    moved = {key: tensor.to(device) for key, tensor in away.items()}
    return unflatten(spec, [moved.get(id(tensor), tensor) for tensor in tensors]) if moved else value


def opaque_values(spec: Spec) -> list[Any]:
    """The parts that could not be looked into."""
    if spec[0] == "opaque":
        return [spec[1].value]
    return [] if spec[0] == "plain" else [value for child in spec[2:] for value in opaque_values(child)]


def opaque_type(spec: Spec) -> str | None:
    return next((type(value).__name__ for value in opaque_values(spec)), None)


def assign(target: Any, source: Any) -> Any:
    """Give `target` the contents of `source`, in place wherever both hold the same kind of container."""
    if target is source or type(target) is not type(source) or isinstance(source, (Tensor, *_NAMED)):
        return source
    if isinstance(target, (list, tuple)):
        merged = [*map(assign, target, source), *source[len(target) :]]
        if isinstance(target, tuple):
            return target if len(merged) == len(target) and all(map(is_, merged, target)) else source
        target[:] = merged
        return target
    if isinstance(target, dict):
        for key in [key for key in target if key not in source]:
            del target[key]
        for key, item in source.items():
            target[key] = assign(target[key], item) if key in target else item
    elif not hasattr(target, "__dict__"):
        return source
    if hasattr(target, "__dict__"):
        assign(vars(target), vars(source))
    return target
