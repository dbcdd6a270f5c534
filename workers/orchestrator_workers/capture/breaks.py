"""Breaks: functions that run eagerly, between two segments of a graph, on every replay."""

import dis
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar, overload

from torch import Tensor

from .. import compat
from ..protocol import tree
from .cpu import Diverged

F = TypeVar("F", bound=Callable[..., Any])
Sizes = Sequence[Sequence[int]]


class Interruption:
    """One call of a break, as handed to whoever is recording."""

    def __init__(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, discarded: bool) -> None:
        self.function, self.name, self.args, self.kwargs, self.discarded = function, name, args, kwargs, discarded

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class _Current(threading.local):
    handler: Callable[[Interruption], Any] | None = None


_current = _Current()


@contextmanager
def handled_by(handler: Callable[[Interruption], Any] | None) -> Iterator[None]:
    before, _current.handler = _current.handler, handler
    try:
        yield
    finally:
        _current.handler = before


def as_break(function: F, name: str) -> F:
    @functools.wraps(function)
    def interrupting(*args: Any, **kwargs: Any) -> Any:
        handler = _current.handler
        if handler is None:
            return function(*args, **kwargs)
        with handled_by(None):  # A break inside a break is just a call.
            return handler(Interruption(function, name, args, kwargs, _discards_result(sys._getframe(1))))

    compat.never_inline(interrupting)
    return interrupting  # type: ignore[return-value]


def describe(function: Callable[..., Any], name: str | None = None) -> str:
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    name = name or getattr(function, "__qualname__", repr(function))
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else str(name)


@overload
def eager_on_graph(function: F, *, enable: bool = True) -> F: ...
@overload
def eager_on_graph(*, enable: bool = True) -> Callable[[F], F]: ...
def eager_on_graph(function: Any = None, *, enable: bool = True) -> Any:
    """Mark a function as a break. Outside a capture, or with `enable=False`, it is just the function."""
    if function is None:
        return functools.partial(eager_on_graph, enable=enable)
    return as_break(function, describe(function)) if enable else function


def _nothing() -> None:
    pass


def break_graph() -> None:
    """End one segment and begin the next."""
    caller = sys._getframe(1)
    as_break(_nothing, f"break_graph ({caller.f_code.co_filename}:{caller.f_lineno})")()


def _discards_result(caller: FrameType) -> bool:
    following = (dis.opname[code] for code in caller.f_code.co_code[caller.f_lasti + 2 :: 2])
    return next((name for name in following if name not in ("CACHE", "CALL")), "") == "POP_TOP"


def trim(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == tuple(shape) else tensor[tuple(map(slice, shape))]


class Break:
    """A captured break. The next segment reads the buffers that hold its first result, so later results go there."""

    def __init__(self, call: Interruption, hold: Callable[[Tensor], Tensor]) -> None:
        self.name, self._function, self._discarded = call.name, call.function, call.discarded

        def held(value: Any) -> Any:
            """Anything but a tensor stays the caller's own object, so that the break may change it."""
            return hold(value) if isinstance(value, Tensor) else value

        self._arguments = tuple(map(held, call.args)), {key: held(value) for key, value in call.kwargs.items()}
        self._shapes = [tuple(tensor.shape) for tensor in tree.flatten(self._arguments)[1]]
        result = call.run()
        # Copies, because the function may return a weight, its argument or a buffer that it reuses.
        self.result: Any = None if self._discarded else tree.map_tensors(Tensor.clone, result)
        self._spec, self._buffers = tree.flatten(self.result)
        self._reads: set[Any] | None = None
        self._fields: dict[Any, Any] | None = None
        self._ordinary_class = type(self.result)
        if not self._discarded:
            self._watch_fields()

    def _watch_fields(self) -> None:
        """A plain field may change between replays, unless the captured code reads it and so may bake it in."""
        fields = self.result if type(self.result) is dict else getattr(self.result, "__dict__", None)
        if isinstance(self.result, (Tensor, tuple, list, dict)) and type(self.result) is not dict:
            return
        if not fields or all(isinstance(value, Tensor) for value in fields.values()) or self._spec[0] == "plain":
            return
        self._reads = set()
        if type(self.result) is dict:
            self.result = self._fields = _WatchedDict(fields, self._reads)
        elif self._spec[0] == "object":
            self._fields = fields
            object.__setattr__(self.result, "__class__", _watched_class(type(self.result), self._reads))

    def seal(self) -> None:
        """The capture has ended: what is read from now on is not baked in."""
        if self._reads is not None:
            self._baked = set(self._reads)
            if self._fields is not self.result:
                object.__setattr__(self.result, "__class__", self._ordinary_class)

    def bind(self, real: tuple[Sizes, Sizes] | None) -> Callable[[], Any]:
        """The call to replay. In a padded step, `real` gives eager's shapes: of the arguments, and of the results."""
        args, kwargs = self._arguments
        run = functools.partial(self._function, *args, **kwargs)
        if real:
            return functools.partial(self._run, args, kwargs, real)
        if self._discarded:
            return run
        if self._spec[0] != "tensor":
            return lambda: self._write_back(run(), None)
        shape, dtype, copy = self.result.shape, self.result.dtype, self.result.copy_

        def one_tensor() -> None:
            result = run()
            usual = type(result) is Tensor and result.shape == shape and result.dtype is dtype
            copy(result) if usual else self._write_back(result, None)

        return one_tensor

    def replay_on(self, call: Interruption, real: tuple[Sizes, Sizes] | None) -> Any:
        """The same, for the arguments of a run whose segments are eager."""
        self._run(call.args, call.kwargs, real)
        return self.result

    def _run(self, args: Any, kwargs: Any, real: tuple[Sizes, Sizes] | None) -> None:
        if real and [tuple(shape) for shape in real[0]] != self._shapes:
            spec, tensors = tree.flatten((args, kwargs))
            args, kwargs = tree.unflatten(spec, list(map(trim, tensors, real[0])))
        result = self._function(*args, **kwargs)
        if not self._discarded:
            self._write_back(result, real)

    def _write_back(self, result: Any, real: tuple[Sizes, Sizes] | None) -> None:
        spec, tensors = tree.flatten(result)
        if spec != self._spec:
            self._update_fields(result)
        for index, (buffer, tensor) in enumerate(zip(self._buffers, tensors, strict=True)):
            target = trim(buffer, real[1][index]) if real else buffer
            if tensor.shape != target.shape or tensor.dtype != target.dtype:
                now, then = (f"{t.dtype}{list(t.shape)}" for t in (tensor, target))
                raise Diverged(f"the break {self.name} returned {now}, but the next segment was captured for {then}")
            if target is not buffer:
                buffer.zero_()
            target.copy_(tensor)

    def _update_fields(self, result: Any) -> None:
        changed = (
            f"the break {self.name} returned a value that changed since the capture, and later code has baked it in"
        )
        if self._fields is None or type(result) is not self._ordinary_class:
            raise Diverged(changed)
        old, new = dict(self._fields.items()), result if isinstance(result, dict) else vars(result)
        if list(old) != list(new):
            raise Diverged(changed)
        for key, value in new.items():
            (spec, tensors), (old_spec, old_tensors) = tree.flatten(value), tree.flatten(old[key])
            if spec != old_spec:
                if tensors or old_tensors or key in self._baked:
                    raise Diverged(f"{changed}: {key!r} was {old[key]!r} and is now {value!r}")
                self._fields[key] = value
        self._spec = tree.flatten(result)[0]


class _WatchedDict(dict[Any, Any]):
    def __init__(self, fields: dict[Any, Any], reads: set[Any]) -> None:
        super().__init__(fields)
        self._reads = reads

    def _note(self, keys: Any) -> None:
        if _current.handler is not None:
            self._reads.update(keys)

    def __getitem__(self, key: Any) -> Any:
        self._note([key])
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._note([key])
        return super().get(key, default)

    def __iter__(self) -> Iterator[Any]:
        """Overriding this makes `**fields` and `dict(fields)` read through `__getitem__`."""
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "pop", "popitem", "copy", "setdefault"):
            self._note(self.keys())
        return super().__getattribute__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def _watched_class(kind: type, reads: set[Any]) -> type:
    def watched(self: Any, name: str) -> Any:
        value = kind.__getattribute__(self, name)  # type: ignore[call-arg, arg-type]
        if _current.handler is not None:
            reads.update(value if name == "__dict__" else [name])
        return value

    return type(kind.__name__, (kind,), {"__getattribute__": watched, "__slots__": ()})
