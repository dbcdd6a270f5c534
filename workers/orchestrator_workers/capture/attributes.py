"""A snapshot of the Python side of a model: what a graph bakes in, and what a capture must leave as it found it."""

import sys
import types
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy
import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, types.NoneType)
_UNSET: Any = object()


@dataclass(frozen=True)
class Change:
    path: str
    owner: str
    """The name of the module that holds it."""
    value: Any = None
    function: Any = None
    """Set when it is reached through a variable that this function closes over, or a global that it names."""


@dataclass(frozen=True)
class _Place:
    path: str
    owner: str
    function: Any = None

    def at(self, key: object) -> "_Place":
        return _Place(f"{self.path}.{key}".lstrip("."), self.owner, self.function)

    def change(self, value: Any = None) -> Change:
        return Change(self.path, self.owner, value, self.function)


class Attributes:
    """Looks through modules, containers and the user's own objects. It keeps all that it saw alive."""

    def __init__(self, root: Any) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._dicts: list[tuple[_Place, dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[_Place, Any, list[Any]]] = []
        self._variables: list[tuple[_Place, Any, Any]] = []
        self._arrays: list[tuple[_Place, numpy.ndarray, bytes]] = []
        self._tensors: list[tuple[_Place, Tensor, Tensor]] = []
        self._seen: set[int] = set()
        pending = deque([(root, _Place("", ""))])
        while pending:
            pending.extend(self._visit(*pending.popleft()))
        self.tensors = [tensor for _, tensor, _ in self._tensors]
        self._strided = [tensor for tensor in self.tensors if tensor.layout == torch.strided]
        self._containers = [entry[1] for entry in self._dicts] + [entry[1] for entry in self._collections]
        self._filled = [live.values() for _, live, _ in self._dicts if live] + [c for _, c, _ in self._collections]
        self._values = list(chain.from_iterable(self._filled))
        self._outline = self._outline_now()

    def _visit(self, value: Any, place: _Place) -> list[tuple[Any, _Place]]:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return []
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._tensors.append((place, value, value.data))
        elif isinstance(value, numpy.ndarray):
            self._arrays.append((place, value, value.tobytes()))
        elif isinstance(value, dict):
            self._dicts.append((place, value, dict(value)))
            registries = ("_modules", "_parameters", "_buffers")
            return [(item, place if key in registries else place.at(key)) for key, item in value.items()]
        elif isinstance(value, (list, set, deque, tuple)):
            if not isinstance(value, tuple):
                self._collections.append((place, value, list(value)))
            return [(item, place.at(index)) for index, item in enumerate(value)]
        elif isinstance(value, nn.Module):
            self.modules[place.path] = value
            return [(vars(value), _Place(place.path, place.path))]
        elif isinstance(value, types.MethodType):
            return [(value.__self__, place)]
        elif isinstance(value, partial):
            return [(value.func, place), (value.args, place), (value.keywords, place)]
        elif isinstance(value, types.FunctionType):
            return self._visit_variables(value) if not place.path else []
        elif _is_users(value):
            return [(vars(value), place)]
        return []

    def _visit_variables(self, function: types.FunctionType) -> list[tuple[Any, _Place]]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        names = [name for name in function.__code__.co_names if name in function.__globals__]
        holders = {name: _Global(function.__globals__, name) for name in names} | cells
        found = [(_Place(name, "", function), holder, _read(holder)) for name, holder in holders.items()]
        self._variables += found
        return [(value, place) for place, _, value in found]

    def _outline_now(self) -> tuple[list[int], list[int]]:
        return list(map(len, self._containers)), list(map(Tensor.data_ptr, self._strided))

    def changes(self) -> list[Change]:
        """What differs now. The values inside tensors do not count: a graph reads those afresh."""
        found = [p.change(_read(holder)) for p, holder, before in self._variables if not _equal(_read(holder), before)]
        found += [place.change() for place, array, before in self._arrays if array.tobytes() != before]
        if self._outline_now() == self._outline and all(map(is_, chain.from_iterable(self._filled), self._values)):
            return found
        for place, live, before in self._dicts:
            changed = [key for key in live | before if not _equal(live.get(key, _UNSET), before.get(key, _UNSET))]
            found += [place.at(key).change(live.get(key)) for key in changed]
        found += [p.change(live) for p, live, before in self._collections if not _equal(tuple(live), tuple(before))]
        found += [place.change(live) for place, live, before in self._tensors if _moved(live, before)]
        return found

    def restore(self) -> None:
        if not self.changes():
            return
        for _, live, before in self._dicts:
            if not _equal(tuple(live.items()), tuple(before.items())):
                live.clear()
                live.update(before)
        for _, collection, items in self._collections:
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(items)
        for _, holder, value in self._variables:
            if value is not _UNSET:
                holder.cell_contents = value
        for _, array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = numpy.frombuffer(data, array.dtype).reshape(array.shape)
        for _, tensor, original in self._tensors:
            if _moved(tensor, original):
                tensor.data = original


class _Global:
    """A global variable, with the interface of a closure's cell."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self._name = namespace, name

    @property
    def cell_contents(self) -> Any:
        return self._namespace.get(self._name, _UNSET)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self._namespace[self._name] = value


def _read(holder: Any) -> Any:
    try:
        return holder.cell_contents
    except ValueError:
        return _UNSET


def _is_users(value: Any) -> bool:
    """Loggers, locks, process groups and the like lead to the rest of the process, which is not the model."""
    library = type(value).__module__.partition(".")[0]
    foreign = library in sys.stdlib_module_names or library in ("torch", "orchestrator", "orchestrator_workers")
    namespace = type(value).__name__ in ("SimpleNamespace", "Namespace")
    return hasattr(value, "__dict__") and not isinstance(value, type) and (namespace or not foreign)


def _equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_equal, one, other))
    return isinstance(one, _PLAIN) and bool(one == other)


def _moved(tensor: Tensor, before: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.data_ptr(), tensor.shape) != (before.data_ptr(), before.shape)
