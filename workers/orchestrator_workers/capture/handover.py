"""What crosses a break: the arguments that it is called with again, and the result that the next segment reads."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..protocol import tree
from .cpu import Diverged


class Argument:
    """It stays the caller's own object, so that the break may change it and the user may update it between replays.

    If the captured code changes it afterwards, as in `outputs.append(split(outputs))`, replays get it as it was.
    """

    def __init__(self, value: Any, hold: Callable[[Tensor], Tensor]) -> None:
        self._value = hold(value) if isinstance(value, Tensor) else value
        self._spec, self._tensors = tree.flatten(self._value)
        self.frozen = False
        self.may_change = self._spec[0] not in ("tensor", "plain", "opaque")
        self._last: Any = None

    def get(self) -> Any:
        return tree.unflatten(self._spec, self._tensors) if self.frozen else self._value

    def before_segment(self) -> None:
        self._last = _fingerprint(self._value)

    def after_segment(self) -> None:
        self.frozen = self.frozen or _fingerprint(self._value)[0] != self._last[0]


def _fingerprint(value: Any) -> tuple[Any, list[Tensor]]:
    """The tensors come along so that their ids stay their own."""

    def comparable(spec: tree.Spec) -> tree.Spec:
        if spec[0] in ("opaque", "plain"):
            return (id(spec[1].value),) if spec[0] == "opaque" else spec
        return (*spec[:2], *map(comparable, spec[2:]))

    spec, tensors = tree.flatten(value)
    return (comparable(spec), list(map(id, tensors))), tensors


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict or an object, if each can be replaced by itself."""
    if isinstance(value, dict):
        return None if getattr(value, "__dict__", None) else value
    if isinstance(value, (Tensor, tuple, list)) or tree.flatten(value)[0][0] != "object":
        return None
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None) or None


class Result:
    """One part of a break's first result, and what later results may do to it.

    A plain field of a dict or an object is updated, unless the captured code read it and so may have baked it in.
    """

    def __init__(self, value: Any, capturing: Callable[[], bool]) -> None:
        self._kind, self._baked = type(value), set[Any]()
        self._parts: dict[Any, Result] | None = None
        self._spec, self._buffers = tree.flatten(value)
        self.value, self._watched = value, False
        if type(value) in (tuple, list):
            self._parts = {index: Result(item, capturing) for index, item in enumerate(value)}
            self.value = self._kind(part.value for part in self._parts.values())
        elif (fields := _fields(value)) and not all(isinstance(field, Tensor) for field in fields.values()):
            self._parts = {key: Result(field, capturing) for key, field in fields.items()}
            self.value, self._watched = _watch(value, self._baked, list(fields), capturing), True
            for key, part in self._parts.items():
                self._set(key, part.value)

    def _set(self, key: Any, value: Any) -> None:
        self.value.__setitem__(key, value) if isinstance(self.value, dict) else object.__setattr__(
            self.value, key, value
        )

    def seal(self) -> None:
        if self._watched and _may_change_class(self._kind):
            object.__setattr__(self.value, "__class__", self._kind)
        for part in (self._parts or {}).values():
            part.seal()

    def take(self, new: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Update the plain fields from `new`, and pair each buffer with its new tensor."""
        if self._parts is None:
            spec, tensors = tree.flatten(new)
            if spec != self._spec:
                raise Diverged(f"{self.value!r:.60} became {new!r:.60}, and later code may have baked it in")
            yield from zip(self._buffers, tensors, strict=True)
            return
        fields = None if type(new) is not self._kind else _fields(new) if self._watched else dict(enumerate(new))
        if fields is None or list(fields) != list(self._parts):
            raise Diverged(f"a {self._kind.__name__} of {list(self._parts)} became {new!r:.60}")
        for key, part in self._parts.items():
            if self._watched and key not in self._baked and not part._buffers and not tree.flatten(fields[key])[1]:
                self._set(key, fields[key])
            else:
                yield from part.take(fields[key])


def _may_change_class(kind: type) -> bool:
    return not kind.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE, as on `dict` and `SimpleNamespace`.


def _watch(value: Any, reads: set[Any], keys: list[Any], capturing: Callable[[], bool]) -> Any:
    """The value as an instance of a subclass that notes which fields the captured code reads."""
    kind: Any = type(value)
    wholesale = ("__dict__", "items", "values", "pop", "popitem", "copy", "setdefault")

    def note(*names: Any) -> None:
        if capturing():
            reads.update(names)

    def getattribute(self: Any, name: str) -> Any:
        note(*keys) if name in wholesale else note(name)
        return kind.__getattribute__(self, name)

    def reduce(self: Any, protocol: int) -> Any:
        note(*keys)
        if isinstance(self, dict):
            return kind, (), None, None, iter(dict.items(self))
        build, arguments, *rest = kind.__reduce_ex__(self, protocol)
        ordinary = [kind if part is type(self) else part for part in (build, *arguments)]
        return ordinary[0], tuple(ordinary[1:]), *rest

    def reading(method: str) -> Callable[..., Any]:
        return lambda self, key, *rest: note(key) or getattr(kind, method)(self, key, *rest)  # type: ignore[func-returns-value]

    methods = {"__getattribute__": getattribute, "__reduce_ex__": reduce, "__slots__": ()}
    if isinstance(value, dict):
        # With an `__iter__` of its own, `**fields` and `dict(fields)` read through `__getitem__`.
        methods |= {
            "__getitem__": reading("__getitem__"),
            "get": reading("get"),
            "__iter__": lambda s: kind.__iter__(s),
        }
    watched: Any = type(kind.__name__, (kind,), methods)
    if not _may_change_class(kind):
        return watched()
    object.__setattr__(value, "__class__", watched)
    return value
