"""A call's arguments in one form, however they were passed, and the axes that the user's options name in them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from orchestrator_workers.protocol import tree
from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.messages import Axis
from orchestrator_workers.protocol.votes import Shape

from .fitting import Dim, buckets_of

Dynamic = Mapping[Any, Mapping[int, Dim]]


def unpack(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple holds arguments, a mapping holds keyword arguments, and anything else is the only argument."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if type(example) is tuple else (example,)), {}


def names_in(option: str | Sequence[str]) -> tuple[str, ...]:
    return (option,) if isinstance(option, str) else tuple(option)


def positional(names: Sequence[str], count: int) -> tuple[str, ...]:
    return (*names[:count], *map(str, range(len(names), count)))


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(zip(names if len(args) <= len(names) else positional(names, len(args)), args, strict=False))
    named.update(kwargs)
    if len(named) < len(args) + len(kwargs):
        twice = next(name for name in positional(names, len(args)) if name in kwargs)
        raise TypeError(f"The argument {twice!r} is given both by position and by name.")
    return named if len(named) == 1 else {name: named[name] for name in sorted(named)}


def owners(named: Mapping[str, Any]) -> list[str]:
    """The argument that each tensor is in."""
    return [name for name, value in named.items() for _ in tree.flatten(value)[1]]


def exact_shape(named: Mapping[str, Any]) -> Shape:
    """Names every axis, for a bucket without dimensions of the user's."""
    names, tensors = owners(named), tree.flatten(named)[1]
    labels = [name if names.count(name) == 1 else f"{name}[{names[:i].count(name)}]" for i, name in enumerate(names)]
    return tuple((f"{label}.{i}", n) for label, t in zip(labels, tensors, strict=True) for i, n in enumerate(t.shape))


def _is_float_mask(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(((tensor == 0) | (tensor == 1)).all())


def dimensions(
    names: Sequence[str], named: Mapping[str, Any], batch: Sequence[int] | None, dynamic: Dynamic | None
) -> tuple[tuple[Axis, ...], tuple[Shape, ...]]:
    holders, tensors = owners(named), tree.flatten(named)[1]
    dims: dict[tuple[int, int], Dim] = {}
    if batch is not None:
        dims = dict.fromkeys([(i, 0) for i, tensor in enumerate(tensors) if tensor.ndim], Dim("batch", batch))
        if not dims:
            raise UsageError("batch gives sizes for dimension 0, but the example holds no tensor that has one.")
    for key, axes in (dynamic or {}).items():
        name = positional(names, key + 1)[key] if isinstance(key, int) and key >= 0 else key
        if name not in holders:
            raise UsageError(f"dynamic names {key!r}, but the example's tensors are in {sorted(set(holders))}.")
        if not isinstance(axes, Mapping) or not all(isinstance(dim, Dim) for dim in axes.values()):
            raise UsageError(f'dynamic[{key!r}] must map axes to dimensions, as in {{0: Dim("batch", [1, 8])}}.')
        for index in (i for i, holder in enumerate(holders) if holder == name):
            for axis, dim in axes.items():
                if not isinstance(axis, int) or not -tensors[index].ndim <= axis < tensors[index].ndim:
                    raise UsageError(f"dynamic names axis {axis!r} of {name!r}, which has {tensors[index].ndim} axes.")
                dims[index, axis % tensors[index].ndim] = dim
    sizes: dict[str, int] = {}
    for (index, axis), dim in dims.items():
        size = tensors[index].shape[axis]
        if sizes.setdefault(dim.name, size) != size or not size:
            raise UsageError(
                f"In the example, {dim.name!r} must have one size above 0, but axis {axis} of {holders[index]!r} has "
                f"{size} and the first has {sizes[dim.name]}. Use dynamic= to say which tensors have that dimension."
            )
    masks = {i: 0 for i, tensor in enumerate(tensors) if "mask" in holders[i].lower() and _is_float_mask(tensor)}
    axes_ = tuple(Axis(i, axis, d.name, masks.get(i) if d.pad is None else d.pad) for (i, axis), d in dims.items())
    return axes_, buckets_of(dims.values()) if dims else (exact_shape(named),)
