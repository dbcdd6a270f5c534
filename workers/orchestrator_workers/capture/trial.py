"""One bucket's way through the phases of one attempt, on one rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..dumping import journal
from ..protocol import tree
from ..protocol.errors import OrchestratorError, PeerFailed
from ..protocol.votes import Findings
from .attributes import Attributes, Change, has_address
from .bounds import CheckedIndices
from .bucket import Bucket
from .graph import BreakableGraph, Pool
from .padding import PaddingStudy, own_padding
from .recorder import Hazard
from .reductions import Reduction, reductions
from .rehearsal import Recording, attribute_hazards, choose_breaks, holding_results, record
from .runner import Observation, Runner
from .verification import distance


class Hazardous(OrchestratorError):
    """The step works, but not as a graph of this plan."""

    def __init__(self, what: str, where: str = "", breaks: frozenset[str] = frozenset(), marked: bool = False) -> None:
        super().__init__(what)
        self.where, self.breaks, self.marked = where, breaks, marked


def _storages_in(changes: Sequence[Change]) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for change in changes for tensor in tree.flatten(change.value)[1]}


class Trial:
    def __init__(self, runner: Runner, pool: Pool) -> None:
        self.runner, self._pool = runner, pool
        self.bucket = Bucket(runner.program, runner.shape, runner.plan, [])
        self.findings = Findings()
        self._eager = runner.plan.mode == "eager"
        self._settles = False
        """The first call builds a cache in the model's attributes, which later calls only read."""
        self._first: Recording | None = None
        self._reductions: list[Reduction] = []

    def _example(self) -> list[Tensor]:
        """The static inputs, with the example's values."""
        values = self.runner.program.example(self.runner.shape)
        self.bucket.inputs = self.bucket.inputs or [value.clone() for value in values]
        return [buffer.copy_(value).detach() for buffer, value in zip(self.bucket.inputs, values, strict=True)]

    def rehearse(self) -> None:
        runner, inputs = self.runner, self._example()
        # Perhaps the recorder is what it fails on.
        if self._eager and not runner.group.everyone(not runner.program.failed_while_recorded):
            inputs = self._accepted_example()
            runner.call(inputs)
            seen = Recording(changes=runner.checkpoint.attributes.changes())
        else:
            seen = record(runner, inputs, listen=not self._eager)
        runner.group.announce("the end of the step")
        self._note_effects(seen, inputs)
        if self._eager:
            return
        if resized := sorted({axis.tensor for axis in runner.program.axes}):
            results = None if seen.breaks else tree.flatten(seen.result)[1]
            self._reductions = reductions(seen.tape, [inputs[index] for index in resized], results)
        hazards = seen.hazards
        if not runner.group.everyone(not seen.changes):
            hazards += self._unsettled(seen, inputs)
        self.bucket.volatile |= seen.harmless
        self.bucket.stateful |= bool(seen.changes) and not self._settles
        self.findings = replace(self.findings, stateful=self.bucket.stateful)
        self._object(hazards)
        if seen.breaks and runner.plan.mode == "full":
            raise Hazardous(f"it marks a break: {seen.breaks[0]}", marked=True)
        self._first = replace(seen, result=None)

    def _accepted_example(self) -> list[Tensor]:
        """A size that eager rejects everywhere, like one row for a batch norm, is an error only once it is called."""
        runner, own = self.runner, self.runner.program.given(self.runner.shape)
        if own is None:
            return self._example()
        errors: list[Exception] = []

        def run() -> None:
            try:
                with CheckedIndices():
                    runner.call(self._example())
            except Exception as error:
                errors.append(error.with_traceback(None))
                raise

        runner.group.attempt(run)
        runner.checkpoint.restore()
        rejected = bool(errors) and not isinstance(errors[0], OrchestratorError)
        return own if runner.group.everyone(rejected) else self._example()

    def _note_effects(self, seen: Recording, inputs: Sequence[Tensor]) -> None:
        runner, bucket = self.runner, self.bucket
        own = [tensor.untyped_storage() for tensor in inputs]
        bucket.written_inputs = runner.written_inputs = [i for i, storage in enumerate(own) if storage in seen.written]
        declared = {tensor.untyped_storage() for tensor in runner.program.state}
        scratch = {tensor.untyped_storage() for tensor in runner.program.scratch}
        state = (seen.written | declared | set(runner.checkpoint.written())) - set(own) - scratch
        tensors = [t for t in runner.checkpoint.attributes.tensors if has_address(t)]
        types = {t.untyped_storage(): t.dtype for t in tensors}
        windows = (w for op in seen.tape.ops for w in op.args if getattr(w, "storage", None) in seen.tape.existing)
        types |= {seen.tape.existing[window.storage]: window.dtype for window in windows}
        runner.state = {storage: types.get(storage, torch.uint8) for storage in state}
        bucket.volatile = set(seen.volatile)
        bucket.stateful = bool(state or seen.volatile or (self._eager and seen.changes))
        places = {tensor.untyped_storage(): place for place, tensor in enumerate(tensors)}
        reads, writes = (
            frozenset(places.get(storage, -1) for storage in storages)
            for storages in (set(seen.tape.existing.values()) - set(own), state)
        )
        unseen = self._eager or bool(seen.breaks)
        self.findings = Findings(bucket.stateful, None if unseen else reads, None if unseen or seen.changes else writes)
        numbers = [seen.tape.number(tensor) for tensor in inputs]
        for op in seen.tape.ops:
            if op.function is torch.ops.aten.embedding.default and op.args[1].storage in numbers:
                runner.program.note_embedding(numbers.index(op.args[1].storage), op.args[0].shape[0])

    def _unsettled(self, first: Recording, inputs: Sequence[Tensor]) -> list[Hazard]:
        """Changed attributes are harmless if they are made without the inputs, and are a cache or are made anew.

        A cache is left alone once it is built. What `weight_norm` keeps is made anew, before each run reads it.
        """
        spec, results = tree.flatten(first.result)
        results = [result.clone() for result in results]
        kept = holding_results(first.changes, first.tape, inputs)
        self.runner.checkpoint.restore_tensors()
        second = record(self.runner, self._example())
        again_spec, again = tree.flatten(second.result)
        repeats = spec == again_spec and distance(again, results) == 0
        # A tensor that the first run made and the second wrote to is state, and no cache.
        repeats = repeats and second.written.isdisjoint(_storages_in(first.changes) - first.written)
        if repeats and not kept and not first.breaks and second.tape.first_difference(first.tape) is None:
            first.harmless |= {change.path for change in second.changes if isinstance(change.value, Tensor)}
        changing = [change for change in second.changes if change.path not in first.harmless]
        unsettled = (changing + kept) or ([] if repeats else first.changes)
        self._settles = self.runner.group.everyone(not unsettled)
        if self._settles:  # Whatever building the cache did will not be in the graph.
            first.tape, first.hazards[:] = second.tape, second.hazards
        return attribute_hazards(unsettled)

    def _object(self, hazards: Sequence[Hazard]) -> None:
        if self.runner.group.everyone(not hazards):
            return
        breaks = choose_breaks(self.runner, [hazard.site for hazard in hazards], self._variants())
        if not hazards:
            raise PeerFailed("another rank of this replica cannot capture the step")
        raise Hazardous(hazards[0].what, hazards[0].site.where, breaks)

    def _variants(self) -> Iterator[list[Tensor]]:
        yield self._example()
        yield self.runner.program.probe(self.runner.shape)
        if not self.runner.program.scratch:  # A client with scratch memory indexes it by its inputs, unchecked.
            sparse = [value.contiguous() for value in self.runner.program.probe(self.runner.shape)]
            for value in sparse:
                value.view(-1)[::2] = 0
            yield sparse

    def _settle(self) -> None:
        if self._settles:
            self.runner.call(self._example())
            self.runner.checkpoint.restore_tensors()

    def warm_up(self) -> None:
        """Run it again. Operators that differ from run to run follow something that a graph would bake in."""
        if self._eager:
            return
        changed, checkpoint = None, self.runner.checkpoint
        self._settle()
        for _ in range(2):  # The very first run may have filled a cache, in the model or outside it.
            assert self._first is not None
            seen = record(self.runner, self._example(), unread=self._first.volatile.values(), locate=True)
            checkpoint.restore_tensors() if self._settles else checkpoint.restore()
            self._object(seen.hazards)
            changed, self._first = seen.tape.first_difference(self._first.tape), replace(seen, result=None)
            if self.runner.group.everyone(changed is None):
                self._first = None
                return
        what = "its operators or their arguments change from call to call"
        self._object([Hazard(what, changed.site)] if changed else [])

    def capture(self) -> None:
        if self._eager:
            return
        runner, bucket = self.runner, self.bucket
        self._settle()
        inputs = self._example()
        bucket.graph = BreakableGraph(runner.device)
        bucket.graph.before_launch = partial(runner.group.announce, "the end of a segment")
        with bucket.graph.capture(pool=self._pool):
            # Within the capture, so that a break's plain fields count as read if the step returns them.
            bucket.spec, bucket.results = tree.flatten(runner.call(inputs))
        runner.group.synchronize()
        bucket.keep_alive = Attributes(runner.program.root)  # Custom kernels read tensors that no tape shows.
        if bucket.graph.breaks and runner.plan.mode == "full":
            raise Hazardous(f"it marks a break: {bucket.graph.breaks[0].name}", marked=True)

    def verify(self) -> None:
        runner, bucket = self.runner, self.bucket
        if bucket.graph is None:
            return
        if runner.program.pads_itself and bucket.graph.breaks:
            bucket.pad_by(own_padding(runner))
        values = runner.program.probe(runner.shape)

        def replay(inputs: list[Tensor]) -> Any:
            return tree.unflatten(bucket.spec, bucket.call(inputs))

        # The replay goes first, so that it cannot lean on what eager leaves in the client's scratch memory.
        errors: list[Exception] = []

        def noting(run: Callable[[], Observation]) -> Observation:
            try:
                return run()
            except Exception as error:
                errors.append(error)
                raise

        seen = runner.group.attempt(lambda: noting(lambda: runner.observe(replay, values)))
        expected = runner.group.attempt(lambda: noting(lambda: runner.eager(values)))
        if expected is None and runner.group.attempt(lambda: runner.eager(values)) is None:
            values = runner.program.example(runner.shape)  # Eager refuses the altered values, so the example must do.
            seen, expected = runner.observe(replay, values), runner.eager(values)
        if seen is None or expected is None:
            raise errors.pop(0) if errors else PeerFailed("another rank of this replica failed")
        agrees, error = runner.compare(seen, expected, values)
        if not agrees:
            kind = PeerFailed if error <= runner.judge.tolerance else OrchestratorError
            raise kind(f"the replay differs from eager by {error:.2g}, and {runner.judge.tolerance:.2g} is allowed")
        names = tuple(made.name for made in bucket.graph.breaks)
        self.findings = replace(
            self.findings,
            breaks=tuple(dict.fromkeys(names)),
            segments=len(names) + 1,
            error=error,
            replay_s=self._fastest(seen.seconds, lambda: runner.observe(replay, values).seconds),
            eager_s=self._fastest(expected.seconds, lambda: runner.eager(values).seconds),
            memory_bytes=bucket.graph.memory_bytes + sum(buffer.nbytes for buffer in bucket.inputs),
        )
        if runner.program.axes:
            with journal.unfollowed():
                study = PaddingStudy(runner, bucket, self._reductions)
                self.findings = replace(self.findings, paddable=study.paddable(), rows=study.independent_rows())

    def _fastest(self, first_s: float, again: Callable[[], float]) -> float:
        """The first run of a small step is mostly cold caches. For a dump it was also followed line by line."""
        if not journal.current() and not self.runner.group.everyone(first_s < 0.01):
            return first_s
        with journal.unfollowed():
            return min(first_s, again(), again())
