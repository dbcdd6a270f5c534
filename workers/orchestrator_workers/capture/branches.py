"""Finds the sizes at which a model's Python would take another branch, from one run at one size.

For that run, a size is an `int` that also knows what it would be in a call of each other size.
"""

import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .program import uncompiled

Place = tuple[types.CodeType, int]
_LARGE_CALLS = numpy.concatenate([numpy.arange(1, 4096), 2 ** numpy.arange(12, 25)])
_SHAPE: Any = inspect.getattr_static(Tensor, "shape").__get__


class Branches(TorchFunctionMode):
    """Any axis as long as a dimension is taken for it, so some of what this finds is a coincidence."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        tried = [numpy.union1d(numpy.arange(1, size), _LARGE_CALLS) for size in sizes.values()]
        # One entry for each call that differs from this one in a single dimension.
        self._sizes = numpy.concatenate(tried)
        self._names = numpy.repeat(list(sizes), list(map(len, tried)))
        actual = numpy.repeat(list(sizes.values()), list(map(len, tried)))
        self._axes = {size: numpy.where(actual == size, self._sizes, size) for size in sizes.values()}
        self._outcomes: dict[tuple[Place, bytes], numpy.ndarray] = {}
        self.active = False

    @contextmanager
    def watching(self, code: Iterable[Any]) -> Iterator[None]:
        """`len` strips an `int` of its class, so it is shadowed in the files of these functions and modules."""
        functions = (inspect.getattr_static(type(c), "forward") if isinstance(c, nn.Module) else c for c in code)
        files = (getattr(inspect.unwrap(f), "__globals__", {}) for f in functions if isinstance(f, types.FunctionType))
        with ExitStack() as stack:
            for file in files:
                if "len" not in file and not file.get("__name__", "").startswith("torch."):
                    file["len"] = self._len
                    stack.callback(file.pop, "len")
            stack.enter_context(uncompiled())
            stack.enter_context(self)
            stack.callback(setattr, self, "active", False)
            self.active = True
            yield

    def edges(self, name: str, sizes: range) -> set[int]:
        """The least and the greatest of each group of `sizes` that take the same branches."""
        among = (self._names == name) & (self._sizes >= sizes.start) & (self._sizes < sizes.stop)
        outcomes = [outcome[among] for outcome in self._outcomes.values() if _varies(outcome[among])]
        groups: dict[bytes, list[int]] = {}
        for size, taken in zip(sizes, numpy.stack(outcomes, 1), strict=True) if outcomes else ():
            groups.setdefault(taken.tobytes(), []).append(size)
        return {size for group in groups.values() for size in (group[0], group[-1])}

    def beyond(self, name: str, size: int) -> set[Place]:
        """The comparisons that do not come out alike for all calls larger than `size`."""
        among = (self._names == name) & (self._sizes > size)
        return {place for (place, _), outcome in self._outcomes.items() if _varies(outcome[among])}

    def note(self, outcome: numpy.ndarray, frame: types.FrameType) -> None:
        if _varies(outcome):
            self._outcomes[(frame.f_code, frame.f_lasti), outcome.tobytes()] = outcome

    def _size(self, length: int) -> int:
        return _Size(length, self._axes[length], self) if length in self._axes else length

    def _len(self, value: Any) -> int:
        return self._size(len(value)) if isinstance(value, Tensor) else len(value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.size or function == _SHAPE:
            return self._size(result) if isinstance(result, int) else torch.Size(list(map(self._size, result)))
        return result


def _varies(outcome: numpy.ndarray) -> bool:
    return bool(outcome.any() and not outcome.all())


class _Size(int):
    others: numpy.ndarray
    branches: Branches

    def __new__(cls, value: int, others: numpy.ndarray, branches: Branches) -> "_Size":
        size = super().__new__(cls, value)
        size.others, size.branches = others, branches
        return size

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)

    def __bool__(self) -> bool:
        self.branches.note(self.others != 0, sys._getframe(1))
        return int(self) != 0

    def __neg__(self) -> int:
        return self * -1


def _follow(name: str, apply: Callable[[Any, Any], Any]) -> None:
    def method(self: _Size, other: Any) -> Any:
        result, branches = getattr(int, name)(self, other), self.branches
        # One may outlive its run, in a cache of the user's.
        if result is NotImplemented or not branches.active or abs(int(other)) >= 2**62:
            return result
        theirs = other.others if isinstance(other, _Size) and other.branches is branches else int(other)
        with numpy.errstate(all="ignore"):
            others = apply(self.others, theirs)
        if not isinstance(result, bool):
            return _Size(result, others, branches)
        branches.note(others, sys._getframe(1))
        return result

    setattr(_Size, name, method)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _follow(f"__{_name}__", getattr(operator, _name))
for _name in ("add", "sub", "mul", "floordiv", "mod", "and"):
    _follow(f"__{_name}__", _apply := getattr(operator, f"__{_name}__"))
    _follow(f"__r{_name}__", lambda own, other, apply=_apply: apply(other, own))  # type: ignore[misc]
