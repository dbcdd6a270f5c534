"""One captured bucket: its graph, its static buffers, and how a smaller call is fitted into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..protocol import tree
from ..protocol.votes import Plan, Shape
from .breaks import Interruption, handled_by, trim
from .graph import BreakableGraph
from .program import Program
from .runner import call_planned

_MOST_CUTS = 1024
_COMMON_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)


@dataclass(frozen=True)
class SizeRule:
    """How one axis shrinks with one dimension: by `step` for each `period` below `edge`, as after strides."""

    dimension: str
    edge: int
    period: int
    step: int

    def shrinkage(self, real: Mapping[str, int]) -> int:
        return self.step * max(0, -((real[self.dimension] - self.edge) // self.period))


@dataclass
class Padding:
    """Covers the results, then each break's arguments and results, in one list of tensors."""

    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """At the bucket's own size."""
    counts: list[int] = field(default_factory=list)
    """How many tensors each of those parts has."""
    rules: dict[tuple[int, int], SizeRule] = field(default_factory=dict)
    """By tensor and axis."""
    least: dict[str, int] = field(default_factory=dict)
    """The smallest size of each dimension that has been shown to pad safely."""

    def real_shapes(self, real: Mapping[str, int]) -> list[list[list[int]]]:
        shapes = [list(shape) for shape in self.shapes]
        for (tensor, axis), rule in self.rules.items():
            shapes[tensor][axis] -= rule.shrinkage(real)
        rest = iter(shapes)
        return [list(islice(rest, count)) for count in self.counts]


class _Cut(NamedTuple):
    """A bucket's buffers as a call of one size sees them."""

    fits: bool
    inputs: list[Tensor]
    margins: list[tuple[Tensor, float | None]]
    """The padding of the inputs, and the value that the user wants in it."""
    results: list[Tensor]
    breaks: list[Any]
    """For each break, the shapes of its arguments and of its results."""


@dataclass
class Bucket:
    program: Program
    shape: Shape
    plan: Plan
    inputs: list[Tensor]
    graph: BreakableGraph | None = None
    """None when the bucket runs eagerly."""
    spec: tree.Spec = ()
    results: list[Tensor] = field(default_factory=list)
    written_inputs: list[int] = field(default_factory=list)
    stateful: bool = False
    volatile: set[str] = field(default_factory=set)
    padding: Padding = field(default_factory=Padding)
    keep_alive: Any = None
    _cuts: dict[tuple[Any, ...], _Cut] = field(default_factory=dict)

    def pad_by(self, padding: Padding) -> None:
        self.padding, self._cuts = padding, {}

    def cut_for(self, tensors: Sequence[Tensor]) -> _Cut:
        key = self.program.real_size if self.padding.rules else None, tuple([tensor.shape for tensor in tensors])
        if (cut := self._cuts.get(key)) is None:
            if len(self._cuts) >= _MOST_CUTS:
                self._cuts.clear()
            cut = self._cuts[key] = self._make_cut(*key)
        return cut

    def _make_cut(self, real_size: int | None, shapes: Sequence[torch.Size]) -> _Cut:
        if real_size is not None:
            _, *breaks = self.padding.real_shapes({name: real_size for name, _ in self.shape})
            return _Cut(True, self.inputs, [], self.results, list(zip(breaks[::2], breaks[1::2], strict=True)))
        real = dict(self.shape) | {axis.name: shapes[axis.tensor][axis.axis] for axis in self.program.axes}
        fits = all(self.padding.least.get(name, size) <= real[name] <= size for name, size in self.shape)
        margins = [
            (self.inputs[axis.tensor].narrow(axis.axis, real[axis.name], short), axis.pad)
            for axis in self.program.axes
            if fits and (short := dict(self.shape)[axis.name] - real[axis.name])
        ]
        if not margins:
            return _Cut(fits, self.inputs, [], self.results, [])
        # An explicit value goes last, so that it also fills the corner which it shares with another axis.
        margins.sort(key=lambda margin: margin[1] is not None)
        results, *breaks = self.padding.real_shapes(real)
        inputs, results_ = list(map(trim, self.inputs, shapes)), list(map(trim, self.results, results))
        return _Cut(fits, inputs, margins, results_, list(zip(breaks[::2], breaks[1::2], strict=True)))

    @cached_property
    def _copies_at_once(self) -> bool:
        return bool(self.inputs) and all(buffer.is_cuda and buffer.dtype in _COMMON_TYPES for buffer in self.inputs)

    def fill(self, tensors: Sequence[Tensor], poison: float = 0, cut: _Cut | None = None) -> _Cut:
        cut, ahead = cut or self.cut_for(tensors), self.program.pins_inputs
        for margin, pad in cut.margins:
            margin.fill_(pad if pad is not None else poison if margin.is_floating_point() else 0)
        if self._copies_at_once:
            compat.copy_each(cut.inputs, list(tensors), ahead)
        else:
            for buffer, tensor in zip(cut.inputs, tensors, strict=True):
                buffer.copy_(tensor, ahead)
        return cut

    def call(self, tensors: Sequence[Tensor], poison: float = 0, cut: _Cut | None = None) -> list[Tensor]:
        """Replay on `tensors`. The results are views of the graph's own memory, good until the next replay."""
        assert self.graph is not None
        cut = self.fill(tensors, poison, cut)
        results = cut.results
        if self.program.eager_segments:
            results = list(map(trim, self._run_segments_eagerly(cut.breaks), (result.shape for result in results)))
        else:
            self.graph.replay(cut.breaks)
        for index in self.written_inputs:
            tensors[index].copy_(cut.inputs[index])
        return results

    def _run_segments_eagerly(self, real: list[Any]) -> list[Tensor]:
        assert self.graph is not None
        breaks, sizes = iter(self.graph.breaks), iter(real)

        def interrupt(call: Interruption) -> Any:
            return next(breaks).replay_on(call, next(sizes, None))

        with handled_by(interrupt):
            return tree.flatten(call_planned(self.program, self.shape, self.plan, self.inputs))[1]

    def release(self) -> None:
        """The graph goes last: tensors in its pool must be gone before the pool can be."""
        graph, self.graph = self.graph, None
        self.inputs, self.results, self.keep_alive, self._cuts = [], [], None, {}
        if graph:
            graph.reset()
