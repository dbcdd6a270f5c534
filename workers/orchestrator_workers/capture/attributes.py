"""A snapshot of the Python side of a model: what a graph bakes in, and what a capture must leave as it found it."""

import ctypes
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from .. import compat
from .tape import is_ordinary

_PLAIN = {bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, types.NoneType}
_UNSET: Any = object()
_OURS = ("orchestrator", "orchestrator_workers")
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_BOOKKEEPING = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))} - {
    *_REGISTRIES,
    "_forward_hooks",
    "_forward_pre_hooks",
}
"""What every module holds for backward passes and state dicts."""
_LARGEST_SETTING = 256
"""Outside the model, a container with more items than this is taken for data, and is not watched."""


@dataclass(frozen=True)
class Change:
    path: str
    owner: str
    """The name of the module that holds it."""
    value: Any = None
    function: Any = None
    """Set when it is reached through a variable that this function closes over, or a global that it names."""


class _Place(NamedTuple):
    path: str
    owner: str
    function: Any = None

    def at(self, key: object) -> "_Place":
        return _Place(f"{self.path}.{key}".lstrip("."), self.owner, self.function)

    def change(self, value: Any = None) -> Change:
        return Change(self.path, self.owner, value, self.function)


class Attributes:
    """Looks through modules, containers and the user's own objects. It keeps all that it saw alive."""

    def __init__(self, root: Any, outside: "Attributes | None" = None) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._dicts: list[tuple[_Place, dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[_Place, Any, list[Any]]] = []
        self._variables: list[tuple[_Place, Any, Any]] = []
        self._arrays: list[tuple[_Place, numpy.ndarray, bytes]] = []
        self._tensors: list[tuple[_Place, Tensor, Tensor]] = []
        self.tensors: list[Tensor] = []
        self._code: dict[int, Any] = {}
        self._of_modules: set[int] = set()
        self._outside = outside is not None
        self._seen: set[int] = outside._seen - outside._code.keys() if outside else set()
        pending = deque([(root, _Place("", ""))])
        while pending:
            pending.extend(self._visit(*pending.popleft()))
        self._live = [tensor for _, tensor, _ in self._tensors]
        self._original = [original for _, _, original in self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._live))
        self._same_layouts = compat.same_layouts(self._live)
        self._classes = list(map(type, self.modules.values()))
        self._contents = _Contents([entry[1] for entry in (*self._dicts, *self._collections)], self._of_modules)

    def surroundings(self) -> "Attributes":
        """What the user's code in this model reaches outside it: globals, closures and class attributes."""
        return Attributes(tuple(self._code.values()), outside=self)

    def _visit(self, value: Any, place: _Place) -> list[tuple[Any, _Place]]:
        if type(value) in _PLAIN or id(value) in self._seen or (self._outside and place.path and _is_data(value)):
            return []
        self._seen.add(id(value))
        if isinstance(value, dict) and not value:  # Most of what a module holds.
            self._dicts.append((place, value, {}))
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            if has_address(value):
                self._tensors.append((place, value, value.data))
        elif isinstance(value, numpy.ndarray):
            self._arrays.append((place, value, value.tobytes()))
        elif isinstance(value, dict):
            self._dicts.append((place, value, dict(value)))
            inner = [(k, v) for k, v in value.items() if type(v) not in _PLAIN and k not in _BOOKKEEPING]
            return [(item, place if key in _REGISTRIES else place.at(key)) for key, item in inner]
        elif isinstance(value, (list, set, deque, tuple)):
            if not isinstance(value, tuple):
                self._collections.append((place, value, list(value)))
            return [(item, place.at(index)) for index, item in enumerate(value) if type(item) not in _PLAIN]
        elif isinstance(value, nn.Module):
            self.modules[place.path] = value
            self._of_modules.update(id(vars(value).get(name)) for name in _REGISTRIES)
            self._of_modules.add(id(vars(value)))
            return [(vars(value), _Place(place.path, place.path)), (type(value), place)]
        elif isinstance(value, types.MethodType):
            return [(value.__self__, place), (value.__func__, place.at("__func__"))]
        elif isinstance(value, partial):
            return [(value.func, place), (value.args, place), (value.keywords, place)]
        elif isinstance(value, (property, staticmethod, classmethod)):
            return [(value.fget if isinstance(value, property) else value.__func__, place)]
        elif isinstance(value, (types.FunctionType, type)):
            return self._visit_code(value, place)
        elif _is_looked_into(type(value), self._outside):
            slots = [name for kind in type(value).__mro__ for name, slot in vars(kind).items() if _is_slot(slot)]
            found = self._watch({place.at(name): _Attribute(value, name) for name in slots})
            return [*found, (getattr(value, "__dict__", None), place), (type(value), place)]
        return []

    def _visit_code(self, code: Any, place: _Place) -> list[tuple[Any, _Place]]:
        is_function = isinstance(code, types.FunctionType)
        if not self._outside and (place.path or not is_function):
            self._code[id(code)] = code
            return []
        if not is_function:
            kinds = [kind for kind in code.__mro__ if _is_users(kind.__module__)]
            members = [(kind, name) for kind in kinds for name in vars(kind) if name[:2] != "__" or name == "__call__"]
            return self._watch({_Place(f"{kind.__name__}.{n}", ""): _Global(vars(kind), n) for kind, n in members})
        home = code.__globals__.get("__name__") or ""
        if self._outside and not _is_users(home):  # A break reads its variables afresh on every replay.
            return [] if home.partition(".")[0] in _OURS else [(getattr(code, "__wrapped__", None), place)]
        names = list(_names_in(code.__code__))
        holders: dict[str, Any] = {name: _Global(code.__globals__, name) for name in names if name in code.__globals__}
        for name, module in [(name, holder.cell_contents) for name, holder in holders.items()]:
            if isinstance(module, types.ModuleType) and _is_users(module.__name__):
                holders |= {f"{name}.{n}": _Global(vars(module), n) for n in names if n in vars(module)}
        holders |= dict(zip(code.__code__.co_freevars, code.__closure__ or (), strict=True))
        return self._watch({_Place(name, "", code): holder for name, holder in holders.items()})

    def _watch(self, holders: dict[_Place, Any]) -> list[tuple[Any, _Place]]:
        found = [(place, holder, _read(holder)) for place, holder in holders.items()]
        self._variables += found
        return [(value, place) for place, _, value in found]

    def changes(self) -> list[Change]:
        """What differs now. The values inside tensors do not count: a graph reads those afresh.

        This runs before every call in the user's process, so finding nothing takes no Python for each module.
        """
        found = [
            place.change(now)
            for place, holder, before in self._variables
            if (now := _read(holder)) is not before and not _equal(now, before)
        ]
        found += [place.change() for place, array, before in self._arrays if array.tobytes() != before]
        if not self._contents.are_the_same():
            for place, live, before in self._dicts:
                changed = [key for key in live | before if not _equal(live.get(key, _UNSET), before.get(key, _UNSET))]
                found += [place.at(key).change(live.get(key)) for key in changed]
            found += [p.change(live) for p, live, old in self._collections if not _equal(tuple(live), tuple(old))]
        if list(map(type, self.modules.values())) != self._classes:
            pairs = zip(self.modules.items(), self._classes, strict=True)
            found += [_Place(name, name).at("__class__").change() for (name, m), kind in pairs if type(m) is not kind]
        addresses = list(map(Tensor.data_ptr, self._live))
        if addresses != self._addresses or not (
            self._same_layouts() or all(map(Tensor.is_set_to, self._live, self._original))
        ):
            for (place, tensor, original), now, then in zip(self._tensors, addresses, self._addresses, strict=True):
                found += [place.change(tensor)] if now != then or not tensor.is_set_to(original) else []
        return found

    def restore(self) -> None:
        if not self.changes():
            return
        for _, live, before in self._dicts:
            if not _equal(tuple(live.items()), tuple(before.items())):
                live.clear()
                live.update(before)
        for _, collection, items in self._collections:
            if not _equal(tuple(collection), tuple(items)):
                collection.clear()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for _, holder, value in self._variables:
            if value is not _UNSET and _read(holder) is not value:
                holder.cell_contents = value
        for module, kind in zip(self.modules.values(), self._classes, strict=True):
            if type(module) is not kind:
                module.__class__ = kind
        for _, array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = numpy.frombuffer(data, array.dtype).reshape(array.shape)
        for _, tensor, original in self._tensors:
            if tensor.device != original.device or not tensor.is_set_to(original):
                tensor.data = original
        self._addresses = list(map(Tensor.data_ptr, self._live))  # A storage that has grown stays where it is now.


class _Contents:
    """Tells whether many containers still hold the very same objects."""

    def __init__(self, containers: Sequence[Any], of_modules: set[int]) -> None:
        self._empty = [container for container in containers if not container]
        self._versioned: list[Any] = []
        self._iterated: list[Any] = []
        for container in filter(None, containers):
            # Python can store an ordinary object's attribute without a new version. A module's goes the long way.
            if id(container) in of_modules and type(container) is dict:
                self._versioned.append(container)
            else:
                self._iterated.append(container)
        self._read_versions = compat.dict_versions(self._versioned)
        self._versions = self._read_versions()
        self._parts = [_parts_of(self._versioned), _parts_of(self._iterated)]
        self._items = [tuple(chain.from_iterable(parts)) for parts in self._parts]
        self._identities = list(map(_identities, self._items))

    def are_the_same(self) -> bool:
        versions = self._read_versions()
        if versions != self._versions and self._holds(0):  # Something was changed and put back.
            self._versions = versions
        return versions == self._versions and not any(self._empty) and self._holds(1)

    def _holds(self, kind: int) -> bool:
        return _identities(tuple(chain.from_iterable(self._parts[kind]))) == self._identities[kind]


def _parts_of(containers: Sequence[Any]) -> list[Any]:
    """Live views of all that these hold, with a mark between one container and the next."""
    return [part for one in containers for part in (one, one.values() if isinstance(one, dict) else (), (_UNSET,))]


def _identities(items: tuple[Any, ...]) -> bytes:
    """The tuple's own array of pointers. Comparing the items would call `==`, which for tensors means arithmetic."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


class _Global:
    """A name in a namespace, with the interface of a closure's cell."""

    def __init__(self, namespace: Any, name: str) -> None:
        self._namespace, self._name = namespace, name

    @property
    def cell_contents(self) -> Any:
        return self._namespace.get(self._name, _UNSET)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self._namespace[self._name] = value


class _Attribute(_Global):
    """The same for an object's slot."""

    @property
    def cell_contents(self) -> Any:
        return getattr(self._namespace, self._name, _UNSET)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        object.__setattr__(self._namespace, self._name, value)


def _read(holder: Any) -> Any:
    try:
        return holder.cell_contents
    except ValueError:
        return _UNSET


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_data(value: Any) -> bool:
    size = len(value) if isinstance(value, (dict, list, set, deque, tuple)) else 0
    return (value.size if isinstance(value, numpy.ndarray) else size) > _LARGEST_SETTING


def _is_slot(value: Any) -> bool:
    return isinstance(value, types.MemberDescriptorType) and "__slots__" in vars(value.__objclass__)


def has_address(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and is_ordinary(tensor) and not tensor.is_meta


@functools.cache
def _is_users(module: str) -> bool:
    """Whether a Python module is the user's own, and not an installed library."""
    library, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or not (library in sys.stdlib_module_names or library in _OURS or "-packages" in file)


def _is_looked_into(kind: type, outside: bool) -> bool:
    """Loggers, locks, process groups and the like lead to the rest of the process, which is not the model."""
    if kind.__name__ in ("SimpleNamespace", "Namespace") or _is_users(kind.__module__):
        return True
    library = kind.__module__.partition(".")[0]
    return not (outside or library in sys.stdlib_module_names or library in ("torch", *_OURS))


def _equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_equal, one, other))
    return type(one) in _PLAIN and bool(one == other)
