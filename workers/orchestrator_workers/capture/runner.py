"""Runs one bucket of a program in the ways that a transaction needs, each time from the same checkpoint."""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..parallel.group import Group
from ..patching import override
from ..protocol import tree
from ..protocol.votes import Plan, Shape
from .breaks import as_break, describe
from .checkpoint import Checkpoint, as_bytes
from .program import Program
from .verification import Judge, distance


@contextmanager
def planned(program: Program, plan: Plan) -> Iterator[None]:
    """Within this, the model has the plan's stand-ins, optimisations and breaks."""
    with ExitStack() as stack:
        for module, forward in program.stand_ins.items() if plan.mode != "eager" else ():
            stack.enter_context(override(module, "forward", forward))
        for optimisation in program.optimisations if plan.optimised else ():
            stack.enter_context(optimisation())
        for name in plan.breaks | program.pieces.split_points:
            module = program.modules[name]
            marked = as_break(module.forward, describe(inspect.getattr_static(type(module), "forward"), name))
            stack.enter_context(override(module, "forward", marked))
        yield


def call_planned(program: Program, shape: Shape, plan: Plan, inputs: Sequence[Tensor]) -> Any:
    with planned(program, plan):
        return program.run(shape, inputs)


@dataclass
class Observation:
    """Everything that one run did."""

    spec: tree.Spec
    results: list[Tensor]
    effects: list[Tensor]
    """The inputs afterwards, then the state."""
    seconds: float = 0.0

    @property
    def tensors(self) -> list[Tensor]:
        return self.results + self.effects


@dataclass
class Runner:
    program: Program
    shape: Shape
    plan: Plan
    group: Group
    checkpoint: Checkpoint
    judge: Judge
    state: dict[UntypedStorage, torch.dtype] = field(default_factory=dict)
    written_inputs: list[int] = field(default_factory=list)
    state_offset: float = 0.0
    """Is added to the floating-point state before each observation."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.group.place.device)

    def call(self, inputs: Sequence[Tensor]) -> Any:
        return call_planned(self.program, self.shape, self.plan, inputs)

    def observe(self, run: Callable[[list[Tensor]], Any], values: Sequence[Tensor]) -> Observation:
        """Run on copies of `values`, note the outcome, and put everything back."""
        inputs = [value.clone() for value in values]
        try:
            for storage, dtype in self.state.items() if self.state_offset else ():
                if dtype.is_floating_point and dtype.itemsize > 1:
                    as_bytes(storage).view(dtype).add_(self.state_offset)
            self.group.synchronize()
            start = time.perf_counter()
            spec, results = tree.flatten(run(inputs))
            self.group.synchronize()
            seconds = time.perf_counter() - start
            state = [as_bytes(storage).view(dtype).clone() for storage, dtype in self.state.items()]
            effects = [inputs[index] for index in self.written_inputs] + state
            return Observation(spec, [result.clone() for result in results], effects, seconds)
        finally:
            self.checkpoint.restore()

    def eager(self, values: Sequence[Tensor], within: AbstractContextManager[Any] | None = None) -> Observation:
        def run(inputs: list[Tensor]) -> Any:
            with within or ExitStack():
                return call_planned(self.program, self.shape, Plan("eager", breaks=self.plan.breaks), inputs)

        with self.program.plainly():
            return self.observe(run, values)

    def compare(self, seen: Observation, expected: Observation, values: Sequence[Tensor]) -> tuple[bool, float]:
        """Whether `seen` matches what eager gave for `values`, on every rank, and its error on this one."""
        error = distance(seen.tensors, expected.tensors) if seen.spec == expected.spec else float("inf")
        return self.judge.accepts(error, expected.tensors, lambda: self.eager(values).tensors), error
