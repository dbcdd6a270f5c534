"""A method of a user's module, or a function, as a client of the capture engine."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..protocol import tree
from ..protocol.errors import UsageError
from ..protocol.messages import ModuleSpec
from ..protocol.votes import Shape
from .attributes import Attributes
from .compiling import Unit
from .program import Program, uncompiled
from .recorder import Recorder
from .stock import stand_in

Autocast = tuple[tuple[str, torch.dtype], ...]
"""The type that the caller's autocast asks for, on each kind of device where it is on."""


class Example(NamedTuple):
    named: Mapping[str, Any]
    positional: Sequence[str]
    """The arguments that were given by position."""
    autocast: Autocast = ()
    pad: bool = True
    head: nn.Module | None = None
    """Is called in place of the method, and is given it as its first argument."""


def callable_of(model: Any, method: str) -> Callable[..., Any]:
    """`forward` is reached by calling the module, so that its hooks run."""
    if method == "forward" and callable(model):
        return model
    if not callable(function := _follow(model, method)):
        raise UsageError(f"{type(model).__name__} has no method {method!r}.")
    return function


def positional_names(model: Any, method: str) -> tuple[str, ...]:
    function = callable_of(model, method)
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # A built-in function may have no signature.
        return ()
    return tuple(name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


class ModuleProgram(Program):
    def __init__(self, model: Any, spec: ModuleSpec, device: torch.device, example: Example) -> None:
        super().__init__(spec.buckets, device, {}, model, eager_segments=spec.eager_segments)
        self.axes = spec.axes if example.pad else ()
        self._method, self._state_names, self._axes = spec.method, spec.state, spec.axes
        self._positional, self._autocast = example.positional, example.autocast
        self._head = None if example.head is None else example.head.to(device)
        self.follow_model()
        self._spec, tensors = tree.flatten(example.named)
        self._example = [tensor.detach().to(device, copy=True) for tensor in tensors]
        self._tables: dict[int, int] = {}
        self.check: Callable[[Callable[[], Any], Callable[[], None]], None] | None = None
        """Given a way to run the step and a way to undo that, raises if the model is unfit."""
        callable_of(model, spec.method)
        self.split(spec.split_at, spec.compile)

    def follow_model(self) -> None:
        """Find the modules and the declared state, which may have been rebound since the last capture."""
        found = Attributes(self.root)
        if any(map(nn.parameter.is_lazy, found.tensors)):
            raise UsageError("The model has lazy layers without weights. Call it once, and then capture it.")
        self.modules = found.modules
        self.stand_ins = {module: forward for module in found.modules.values() if (forward := stand_in(module))}
        self.state = [_find_tensor(self.root, name) for name in self._state_names]
        self.written, self.hazard, self.mixes_rows = set(), None, False
        self._inference = any(tensor.is_inference() for tensor in found.tensors)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], autocast: Autocast) -> Any:
        with ExitStack() as modes:
            modes.enter_context(self.pieces.running(self.modules, self._whole()))
            function = callable_of(self.root, self._method)
            function = function if self._head is None else partial(self._head, function)
            if Recorder.current() and not self.pieces.compile:
                modes.enter_context(uncompiled())
            if self._inference:  # Tensors that were made in that mode can be written in no other.
                modes.enter_context(torch.inference_mode())
            if dtype := dict(autocast).get(self.device.type):
                # Cached casts of the weights would be baked in, and then miss every change to them.
                modes.enter_context(torch.autocast(self.device.type, dtype, cache_enabled=False))
            return function(*args, **kwargs)

    def _whole(self) -> Unit:
        path, _, method = self._method.rpartition(".")
        owner = self.modules.get(path, self.root)
        return (owner, method) if hasattr(owner, method) else (self, "root")

    def given(self, shape: Shape) -> list[Tensor] | None:
        resized = any(self._example[axis.tensor].shape[axis.axis] != dict(shape)[axis.name] for axis in self._axes)
        return [value.clone() for value in self._example] if resized else None

    def example(self, shape: Shape) -> list[Tensor]:
        """The example, repeated or cut to the bucket's size."""
        values, sizes = list(self._example), dict(shape)
        for axis in self._axes:
            value = values[axis.tensor]
            if value.shape[axis.axis] != sizes[axis.name]:
                places = torch.arange(sizes[axis.name], device=value.device) % value.shape[axis.axis]
                values[axis.tensor] = value.index_select(axis.axis, places)
        return [value.clone() for value in values]

    def probe(self, shape: Shape, permute: bool = True) -> list[Tensor]:
        """Floats keep their sign and bounds. Integers may be indices, so they only change places."""
        chance, values = torch.Generator().manual_seed(int(permute)), self.example(shape)
        for index, value in enumerate(values):
            if value.is_floating_point() or value.is_complex():
                scale = torch.rand(value.shape, generator=chance).to(value.device)
                value.copy_(value * (0.5 + scale / 2) if value.any() else scale)
            elif not value.any() and self._tables.get(index, 0) > 1:  # All zero, it could not be told from padding.
                value.copy_(torch.randint(self._tables[index], value.shape, generator=chance))
            elif permute and value.ndim and not (value.ndim == 1 and (value[1:] >= value[:-1]).all()):
                axes = [axis.axis for axis in self._axes if axis.tensor == index] or [0]
                value.copy_(value.roll([1] * len(axes), axes))
        return values

    def note_embedding(self, tensor: int, rows: int) -> None:
        self._tables[tensor] = min(rows, self._tables.get(tensor, rows))

    def run(self, shape: Shape, inputs: Sequence[Tensor]) -> Any:
        named = tree.unflatten(self._spec, inputs)
        before = [(id(tensor), tensor.shape) for tensor in inputs]
        keywords = {name: value for name, value in named.items() if name not in self._positional}
        result = self.call([named[name] for name in self._positional], keywords, self._autocast)
        spec, tensors = tree.flatten(named)
        if spec != self._spec or before != [(id(tensor), tensor.shape) for tensor in tensors]:
            self.hazard = "it changes an argument other than by writing to a tensor"
        return result

    def admit(self, shape: Shape, restore: Callable[[], None]) -> None:
        if self.check:
            self.check(lambda: self.run(shape, self.probe(shape, permute=False)), restore)


def _follow(model: Any, path: str) -> Any:
    found = model
    for part in path.split("."):
        if isinstance(found, Mapping):
            found = found.get(part)
        elif isinstance(found, Sequence):
            found = found[int(part)] if part.isdigit() and int(part) < len(found) else None
        else:
            found = getattr(found, part, None)
    return found


def _find_tensor(model: Any, path: str) -> Tensor:
    if not isinstance(found := _follow(model, path), Tensor):
        raise UsageError(f"state names {path!r}, but that is no tensor of the model.")
    return found
