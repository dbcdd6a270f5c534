"""`Step`: a captured method. It fits each call to a bucket, and captures the shapes that keep coming."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from orchestrator_workers.capture.module import Autocast, Example
from orchestrator_workers.outcome import Outcome
from orchestrator_workers.protocol import tree
from orchestrator_workers.protocol.errors import OrchestratorError, UsageError
from orchestrator_workers.protocol.messages import ModuleSpec
from orchestrator_workers.protocol.votes import Shape

from . import arguments
from .captured import Bucket, Captured
from .config import whole_number
from .fitting import TOO_LARGE, Fit, fit, sizes_of
from .futures import chain, join
from .ladder import Policy
from .report import StepReport

_Part = tuple[Captured, Shape | None, Any]
_RECURS_AFTER = 3
_MOST_VARIANTS = 64
_MOST_REMEMBERED = 4096


class Host(Protocol):
    """Where a step runs: on ranks, or in this process."""

    @property
    def replicas(self) -> int: ...

    def capture(self, spec: ModuleSpec, example: Any, policy: Policy) -> Captured: ...

    def submit(self, program: Captured, bucket: Shape | None, given: Any, replica: int | None) -> Future[Outcome]: ...

    def call(self, program: Captured, bucket: Shape | None, given: Any, replica: int | None) -> Outcome: ...

    def wait(self, future: Future[Any]) -> Any: ...

    def restart(self) -> None: ...


@dataclass
class _Variant:
    """One captured example."""

    form: Hashable
    shapes: tuple[torch.Size, ...]
    program: Captured
    fits: dict[tuple[torch.Size, ...], Fit | None] = field(default_factory=dict)
    fitted_to: Any = None

    def fit(self, shapes: tuple[torch.Size, ...]) -> Fit | None:
        committed = self.program.committed
        if self.fitted_to is not committed or len(self.fits) > _MOST_REMEMBERED:
            self.fits, self.fitted_to = {}, committed
        fits = self.fits
        if shapes not in fits:
            sizes = sizes_of(shapes, self.shapes, self.program.spec.axes)  # type: ignore[union-attr]
            fits[shapes] = None if sizes is None else fit(sizes, {s: found for s, (_, found) in committed.items()})
        return fits[shapes]


def _autocast() -> Autocast:
    return tuple(
        [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    )


def _form(spec: tree.Spec, tensors: Sequence[Tensor]) -> Hashable:
    """All but the shapes that a call must share with an example to use its graphs."""
    return spec, tuple([tensor.dtype for tensor in tensors]), _autocast(), torch.get_default_dtype()


class Step:
    """Takes what the method takes and returns what it returns. The caller owns the result. Thread-safe."""

    def __init__(
        self,
        host: Host,
        names: Sequence[str],
        example: Any,
        *,
        method: str = "forward",
        batch: Sequence[int] | None = None,
        dynamic: arguments.Dynamic | None = None,
        mode: str = "auto",
        compile: bool = False,
        strict: bool = False,
        state: Sequence[str] = (),
        split_at: Sequence[str] = (),
        fuse: bool = True,
        pad: bool = True,
        head: nn.Module | None = None,
        eager_segments: bool = False,
        memory_budget_bytes: int = 1 << 30,
    ) -> None:
        self._host, self._names, self._policy = host, names, Policy(mode, strict)
        self._replica: int | None = None
        self._budget = whole_number("memory_budget_bytes", memory_budget_bytes, 0)
        self._pad, self._head = bool(pad), head
        self._lock, self._counting = threading.Lock(), threading.Lock()
        self._sightings: Counter[Hashable] = Counter()
        self._exact: dict[Hashable, _Variant] = {}
        self.method = method
        self.misses: Counter[str] = Counter()
        """How many calls ran eagerly, by reason."""
        args, kwargs = arguments.unpack(example)
        named = arguments.by_name(names, args, kwargs)
        axes, buckets = arguments.dimensions(names, named, batch, dynamic)
        state, split_at = arguments.names_in(state), arguments.names_in(split_at)
        self._spec = ModuleSpec(method, b"", axes, buckets, state, fuse, compile, split_at, eager_segments)
        self._first = self._capture(self._spec, self._policy, named, len(args))

    @property
    def buckets(self) -> list[Bucket]:
        """The buckets that the ranks hold now. After a reset there are none until the next call."""
        return [bucket for variant in (self._first, *self._exact.values()) for bucket in variant.program.buckets()]

    def report(self) -> StepReport:
        """Prints as a table, and has `.to_dict()`."""
        return StepReport(self.method, self.buckets, dict(self.misses))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parts, finish = self._prepare(args, kwargs)
        if len(parts) == 1:
            return finish([self._host.call(*parts[0], replica=self._replica)])
        return finish(self._host.wait(join([self._host.submit(*part, replica=self._replica) for part in parts])))

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start a call. The arguments are read now; one that the method changes is changed when the call ends."""
        parts, finish = self._prepare(args, kwargs)
        return chain(join([self._host.submit(*part, replica=self._replica) for part in parts]), finish)

    def map(self, inputs: Iterable[Any]) -> list[Any]:
        """The result for each input, in order. An input is a tuple of arguments, a dict of them, or the only one."""
        futures = [self.submit(*args, **kwargs) for args, kwargs in map(arguments.unpack, inputs)]
        return [future.result() for future in futures]

    def on(self, replica: int) -> Self:
        """The same step, on one replica. A step with state uses replica 0 unless told otherwise."""
        pinned = object.__new__(type(self))
        vars(pinned).update(vars(self), _replica=whole_number("replica", replica, 0, self._host.replicas - 1))
        return pinned

    def restart(self) -> None:
        """Accept that a replica lost this step's state, and go on from the model's initial state there."""
        self._host.restart()

    def _refresh(self, program: Captured) -> None:
        """Bring what is known of the graphs up to date, before a call is fitted to them."""

    def _capture(self, spec: ModuleSpec, policy: Policy, named: dict[str, Any], by_position: int) -> _Variant:
        structure, tensors = tree.flatten(named)
        if (kind := tree.opaque_type(structure)) and policy.strict:
            raise UsageError(f"An argument is a {kind}, which a graph could not tell from another.")
        policy = Policy("eager") if kind else policy
        example = Example(named, arguments.positional(self._names, by_position), _autocast(), self._pad, self._head)
        program = self._host.capture(spec, example, policy)
        if kind:
            program.explain(f"an argument is a {kind}, which a graph could not tell from another")
        program.warn(stacklevel=4)
        return _Variant(_form(structure, tensors), tuple(tensor.shape for tensor in tensors), program)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[_Part], Any]:
        """The calls to make, and what turns their outcomes into the result."""
        named = arguments.by_name(self._names, args, kwargs)
        structure, tensors = tree.flatten(named)
        form, shapes = _form(structure, tensors), tuple([tensor.shape for tensor in tensors])
        variant = (self._exact and self._exact.get((form, shapes))) or self._first
        if form == variant.form:
            self._refresh(variant.program)
            found = variant.fit(shapes) or Fit(miss="another shape than the example's")
        else:
            found = Fit(miss="other arguments or types than the example's")
        if (found.miss or found.wasteful) and self._recurs(found, form, shapes, named, len(args)):
            return self._prepare(args, kwargs)
        program = variant.program
        program.note_call()
        program.warn(stacklevel=3)
        if found.pieces and program.committed[found.pieces[0][0]][0].plan.mode == "eager":
            found = Fit(miss="its bucket is eager")
        elif found.rows and program.outdated:  # Its rows may no longer be independent.
            found = Fit(miss="its graph is being captured again")
        if found.miss:
            parts: list[_Part] = [(program, None, (args, kwargs, _autocast()))]
        elif found.rows:
            along = {axis.tensor: axis.axis for axis in self._spec.axes if axis.name == found.rows[0]}
            sizes = [rows for _, rows in found.pieces]
            cut = [t.split(sizes, along[i]) if i in along else [t] * len(sizes) for i, t in enumerate(tensors)]
            parts = [(program, shape, list(own)) for (shape, _), *own in zip(found.pieces, *cut, strict=True)]
        else:
            parts = [(program, found.pieces[0][0], tensors)]

        def finish(outcomes: list[Outcome]) -> Any:
            for (_, shape, given), outcome in zip(parts, outcomes, strict=True):
                outcome.apply_to(given)
                with self._counting:
                    if miss := found.miss or outcome.miss:
                        self.misses[miss] += 1
                    elif shape is not None:
                        program.hits[shape] += 1
            if not found.rows:
                return outcomes[0].result
            specs, columns = zip(*(tree.flatten(outcome.result) for outcome in outcomes), strict=True)
            joined = [torch.cat(column, axis) for *column, axis in zip(*columns, found.rows[1], strict=True)]
            return tree.unflatten(specs[0], joined)

        return parts, finish

    def _recurs(self, found: Fit, form: Any, shapes: Any, named: dict[str, Any], by_position: int) -> bool:
        """Count a call that no bucket serves well. Returns whether it has just been given a graph of its own."""
        if not self._first.program.has_graphs or found.miss == TOO_LARGE:
            return False
        if tree.opaque_type(form[0]) or any(0 in shape for shape in shapes):
            return False
        # A future's callback runs on the thread that a capture needs, so no call waits for another's capture.
        if not self._lock.acquire(blocking=False):
            return False
        with ExitStack() as held:
            held.callback(self._lock.release)
            if len(self._sightings) > _MOST_REMEMBERED:
                self._sightings.clear()
            self._sightings[form, shapes] += 1
            used = sum(b.memory_bytes for variant in self._exact.values() for b in variant.program.buckets())
            if (
                self._sightings[form, shapes] != _RECURS_AFTER
                or used >= self._budget
                or len(self._exact) >= _MOST_VARIANTS
            ):
                return False
            sizes = sizes_of(shapes, self._first.shapes, self._spec.axes) if self._spec.axes else None
            shape = tuple(sizes.items()) if sizes else arguments.exact_shape(named)
            spec = replace(self._spec, axes=(), buckets=(shape,))
            with suppress(OrchestratorError):  # The call goes on as it would have, and shows any error of its own.
                self._exact[form, shapes] = self._capture(spec, replace(self._policy, strict=False), named, by_position)
            return (form, shapes) in self._exact
