"""One captured bucket: its graph, its static buffers, and how a smaller call is fitted into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor

from ..protocol import tree
from ..protocol.votes import Plan, Shape
from .breaks import Interruption, handled_by, trim
from .graph import BreakableGraph
from .program import Program
from .runner import call_planned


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

    def real_sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        return dict(self.shape) | {axis.name: tensors[axis.tensor].shape[axis.axis] for axis in self.program.axes}

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        real = self.real_sizes(tensors)
        return all(self.padding.least.get(name, size) <= real[name] <= size for name, size in self.shape)

    def call(self, tensors: Sequence[Tensor], poison: float = 0) -> list[Tensor]:
        """Replay on `tensors`. The results are views of the graph's own memory, good until the next replay."""
        padded, ahead = False, self.program.pins_inputs
        for index, (buffer, tensor) in enumerate(zip(self.inputs, tensors, strict=True)):
            if buffer.shape != tensor.shape:
                padded = True
                self._pad(index, tensor.shape, poison)
                buffer = trim(buffer, tensor.shape)
            buffer.copy_(tensor, non_blocking=ahead)
        results, *breaks = self.padding.real_shapes(self.real_sizes(tensors)) if padded else [[]]
        outputs = self._replay(list(zip(breaks[::2], breaks[1::2], strict=True)))
        for index in self.written_inputs:
            tensors[index].copy_(trim(self.inputs[index], tensors[index].shape))
        return list(map(trim, outputs, results)) if padded else outputs

    def _pad(self, index: int, shape: Sequence[int], poison: float) -> None:
        buffer = self.inputs[index]
        for axis in self.program.axes:
            size = shape[axis.axis] if axis.tensor == index else None
            if size is not None and size < buffer.shape[axis.axis]:
                value = axis.pad if axis.pad is not None else poison if buffer.is_floating_point() else 0
                buffer.narrow(axis.axis, size, buffer.shape[axis.axis] - size).fill_(value)

    def _replay(self, real: list[Any]) -> list[Tensor]:
        assert self.graph is not None
        if not self.program.eager_segments:
            self.graph.replay(real)
            return self.results
        breaks, sizes = iter(self.graph.breaks), iter(real)

        def interrupt(call: Interruption) -> Any:
            return next(breaks).replay_on(call, next(sizes, None))

        with handled_by(interrupt):
            return tree.flatten(call_planned(self.program, self.shape, self.plan, self.inputs))[1]

    def release(self) -> None:
        """The graph goes last: tensors in its pool must be gone before the pool can be."""
        graph, self.graph = self.graph, None
        self.inputs, self.results, self.keep_alive = [], [], None
        if graph:
            graph.reset()
