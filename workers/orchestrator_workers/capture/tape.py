"""A recording of operators. Like a CUDA graph it knows memory, not tensors: a view is just a window on a storage."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, UntypedStorage

from .. import compat


def is_dense(value: Any) -> TypeGuard[Tensor]:
    """Whether it is a tensor that a shape and strides describe."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def is_ordinary(tensor: Tensor) -> bool:
    """Dense, and no wrapper around other tensors."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and is_dense(tensor)


class Window(NamedTuple):
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Site:
    """Where in the model something happened."""

    where: str = ""
    modules: tuple[str, ...] = ()
    """The modules that were running, innermost first."""


@dataclass
class Op:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Window | None]
    """The new memory that each result lies in; None where it is an argument again, or no tensor."""
    reads: set[int]
    writes: set[int]
    pure: bool
    """Its effect follows from its arguments alone."""
    site: Site

    def same_as(self, other: "Op") -> bool:
        same_function = self.function is other.function or not isinstance(self.function, compat.OpOverload)
        return same_function and _same([self.args, self.kwargs], [other.args, other.kwargs])


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict):
        return _same(list(one.items()), list(other.items()))
    if isinstance(one, Tensor):
        return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())
    return isinstance(one, (torch.Generator, torch.ScriptObject)) or one == other or (one != one and other != other)


def leaves(value: Any) -> list[Any]:
    """Operators nest their arguments in plain lists and tuples only."""
    if type(value) is Window or not isinstance(value, (list, tuple)):
        return [value]
    found = []
    for item in value:
        if type(item) is Window or not isinstance(item, (list, tuple)):
            found.append(item)
        else:
            found += leaves(item)
    return found


def convert(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: convert(item, kind, change) for key, item in value.items()}
    return type(value)([convert(item, kind, change) for item in value]) if type(value) in (list, tuple) else value


_UNDECLARED_WRITES = ("running_mean", "running_var")


@functools.cache
def _written_arguments(op: compat.OpOverload) -> list[tuple[int, str, bool]]:
    return [
        (index, argument.name, declared)
        for index, argument in enumerate(compat.schema(op).arguments)
        if (declared := bool(argument.alias_info and argument.alias_info.is_write))
        or argument.name in _UNDECLARED_WRITES
    ]


def written_by(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Batch norms update their statistics without declaring it, when the flag after them says "training"."""
    found = [
        args[index] if index < len(args) else kwargs.get(name)
        for index, name, declared in _written_arguments(op)
        if declared or any(flag is True for flag in args[index + 1 : index + 3])
    ]
    return [tensor for tensor in leaves(found) if isinstance(tensor, Tensor)]


@dataclass
class Tape:
    ops: list[Op] = field(default_factory=list)
    existing: dict[int, UntypedStorage] = field(default_factory=dict)
    """Storages from before the recording. Holding them keeps every address that a graph uses valid."""
    sizes: dict[int, int] = field(default_factory=dict)
    """Bytes of each storage that the recording made."""
    constant: set[int] = field(default_factory=set)
    """Storages whose present contents would be the same on every run."""
    _numbers: dict[int, int] = field(default_factory=dict)
    _references: list[compat.StorageWeakRef] = field(default_factory=list)

    def number(self, tensor: Tensor) -> int | None:
        return self._numbers.get(compat.storage_key(tensor.untyped_storage()))

    def window(self, tensor: Tensor, new: bool = False) -> Window:
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(compat.storage_key(storage), len(self._references))
        if number == len(self._references):
            self._references.append(compat.StorageWeakRef(storage))
            if not new:
                self.existing[number] = storage
        if number not in self.existing:
            self.sizes[number] = storage.nbytes()
        return Window(number, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def add(self, function: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor], site: Site) -> None:
        """Note an operator that has just run."""
        args, kwargs = convert(args, Tensor, self.window), convert(kwargs, Tensor, self.window)
        reads = {leaf.storage for leaf in leaves([args, list(kwargs.values())]) if isinstance(leaf, Window)}
        values = leaves(result)
        fresh = [isinstance(value, Tensor) and self.number(value) is None for value in values]
        results = [self.window(value, new=True) if new else None for value, new in zip(values, fresh, strict=True)]
        writes = {self.window(tensor).storage for tensor in written} | {new.storage for new in results if new}
        if not writes and any(value is not None for value in values):
            return  # A view, or a question that Python has already acted on.
        is_aten = getattr(function, "namespace", "") == "aten"
        pure = is_aten and torch.Tag.nondeterministic_seeded not in function.tags
        self.ops.append(Op(function, args, kwargs, results, reads, writes, pure, site))
        if pure and reads <= self.constant:
            self.constant |= writes
        else:
            self.constant -= writes

    def add_literal(self, tensor: Tensor, site: Site) -> None:
        """Note a tensor made from Python data. The step may go on to change it, so each run starts from a copy."""
        window = self.window(tensor, new=True)
        self.ops.append(
            Op(torch.ops.aten.clone.default, (tensor.clone(),), {}, [window], set(), {window.storage}, True, site)
        )
        self.constant.add(window.storage)

    def survivors(self) -> dict[int, UntypedStorage]:
        """Storages that the recording made and that something still holds."""
        alive = {number: compat.revive(self._references[number]) for number in self.sizes}
        return {number: storage for number, storage in alive.items() if storage is not None}

    def derived_from(self, tensors: list[Tensor]) -> set[int | None]:
        """Storages that depend on these tensors or on chance."""
        tainted = {self.number(tensor) for tensor in tensors} - {None}
        for op in self.ops:
            if not op.pure or op.reads & tainted:
                tainted |= op.writes
        return tainted

    def first_difference(self, other: "Tape") -> Op | None:
        for own, theirs in zip(self.ops, other.ops, strict=False):
            if not own.same_as(theirs) or any(self.existing.get(n) is not other.existing.get(n) for n in own.reads):
                return own
        shared = min(len(self.ops), len(other.ops))
        return next(iter(self.ops[shared:] + other.ops[shared:]), None)
