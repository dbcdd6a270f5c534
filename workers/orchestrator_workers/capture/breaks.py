"""Breaks: functions that run eagerly, between two segments of a graph, on every replay."""

import dis
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from .. import compat
from ..protocol import tree
from .cpu import Diverged
from .handover import Argument, Result

F = TypeVar("F", bound=Callable[..., Any])
Sizes = Sequence[Sequence[int]]


class Interruption:
    """One call of a break, as handed to whoever is recording."""

    def __init__(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, discarded: bool) -> None:
        self.function, self.name, self.args, self.kwargs, self.discarded = function, name, args, kwargs, discarded

    def run(self) -> Any:
        result = self.function(*self.args, **self.kwargs)
        # The caller's bytecode can mislead, as when `map` makes the call, so tensors are always kept.
        self.discarded = self.discarded and not tree.flatten(result)[1]
        return result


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


def wrapped_by(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> AbstractContextManager[None]:
    """Within this, each break's function is wrapped as it is met, for instance to bring a context to its replays."""
    if (handler := _current.handler) is None:
        return nullcontext()

    def wrapping(call: Interruption) -> Any:
        call.function = wrap(call.function)
        return handler(call)

    return handled_by(wrapping)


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
    following = [dis.opname[code] for code in caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 64 : 2]]
    current, *rest = (name for index, name in enumerate(following) if name != "CACHE" or not index)
    return rest[current == "PRECALL" :][:1] == ["POP_TOP"]  # Python 3.11 spells a call as PRECALL and then CALL.


def trim(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == tuple(shape) else tensor[tuple(map(slice, shape))]


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class Break:
    """A captured break. The next segment reads the buffers that hold its first result, so later results go there."""

    def __init__(self, call: Interruption, hold: Callable[[Tensor], Tensor]) -> None:
        self.name, self._function = call.name, call.function
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self._function = torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False)(self._function)
        self._args = [Argument(value, hold) for value in call.args]
        self._kwargs = {key: Argument(value, hold) for key, value in call.kwargs.items()}
        self.containers = [argument for argument in (*self._args, *self._kwargs.values()) if argument.may_change]
        self._given = _addresses(tree.flatten((call.args, call.kwargs))[1])
        result = call.run()
        self._discarded, self._aliased = call.discarded, self._given & _addresses(tree.flatten(result)[1])
        # Copies, because the function may return a weight, its argument or a buffer that it reuses.
        copied = tree.map_tensors(Tensor.clone, result)
        self._touched, self._aliases_matter = self._given | _addresses(tree.flatten(copied)[1]), False
        self._result = Result(copied, lambda: _current.handler is not None)
        self.result, self.seal = self._result.value, self._result.seal

    def note_writes(self, addresses: set[int]) -> None:
        """Once later code writes to an argument or the result, it matters whether the two are the same tensor."""
        self._aliases_matter |= not addresses.isdisjoint(self._touched)

    def bind(self, real: tuple[Sizes, Sizes] | None) -> Callable[[], Any]:
        """The call to replay. In a padded step, `real` gives eager's shapes: of the arguments, and of the results."""
        if real or any(argument.frozen for argument in self.containers):
            return lambda: self._run(*self._arguments(), real)
        args, kwargs = self._arguments()
        run = functools.partial(self._function, *args, **kwargs)
        if self._discarded:
            return run
        # One tensor that was an argument at the capture can bring no new aliasing.
        if type(self.result) is not Tensor or (self._aliases_matter and not self._aliased):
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

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return [argument.get() for argument in self._args], {key: own.get() for key, own in self._kwargs.items()}

    def _run(self, args: Any, kwargs: Any, real: tuple[Sizes, Sizes] | None) -> None:
        shapes = iter(real[0] if real else ())

        def unpadded(value: Any) -> Any:
            """An argument without padding stays itself, so that what the break does to it lasts."""
            spec, tensors = tree.flatten(value)
            cut = [trim(tensor, next(shapes, tensor.shape)) for tensor in tensors]
            return value if all(map(operator.is_, cut, tensors)) else tree.unflatten(spec, cut)

        result = self._function(*list(map(unpadded, args)), **{key: unpadded(value) for key, value in kwargs.items()})
        if not self._discarded:
            self._write_back(result, real)

    def _write_back(self, result: Any, real: tuple[Sizes, Sizes] | None) -> None:
        try:
            pairs = list(self._result.take(result))
        except Diverged as error:
            raise Diverged(f"the break {self.name} returned another value than at the capture: {error}") from None
        if self._aliases_matter and self._given & _addresses(tensor for _, tensor in pairs) > self._aliased:
            raise Diverged(
                f"the break {self.name} returned its own argument, and a later segment writes to one of them"
            )
        for index, (buffer, tensor) in enumerate(pairs):
            target = trim(buffer, real[1][index]) if real else buffer
            if tensor.shape != target.shape or tensor.dtype != target.dtype:
                now, then = (f"{t.dtype}{list(t.shape)}" for t in (tensor, target))
                raise Diverged(f"the break {self.name} returned {now}, but the next segment was captured for {then}")
            if target is not buffer:
                buffer.zero_()
            target.copy_(tensor)
