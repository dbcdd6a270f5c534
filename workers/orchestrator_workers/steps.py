"""The captured methods of one model, and the calls to them. Ranks and in-process `capture` both use this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .capture.attributes import Attributes
from .capture.bucket import Bucket
from .capture.engine import Engine
from .capture.module import Example, ModuleProgram
from .capture.serving import replay_or_run
from .fusion.dense import DenseAttention
from .fusion.encoder import EncoderFusion, has_kernels
from .fusion.rewrite import Fusion
from .outcome import Outcome, watch_arguments
from .protocol import tree
from .protocol.messages import Defined, ModuleSpec
from .protocol.votes import Shape


class Steps:
    def __init__(self, engine: Engine, model: Any, check: Callable[..., None] | None = None) -> None:
        self._engine, self._model, self._check = engine, model, check
        self.fusion = Fusion()
        self._surroundings: Attributes | None = None
        self._restless: set[str] = set()
        self.accept_model()

    def accept_model(self) -> None:
        """Take the model as it is now for what graphs may bake in."""
        self._attributes, self._surroundings = Attributes(self._model), None

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Where the user can reach the model, also watch its surroundings, except what running it changes there."""
        before = self._attributes.surroundings()
        yield
        self._restless |= {change.path for change in before.changes()}
        self._surroundings = self._attributes.surroundings()

    def define(self, key: int, spec: ModuleSpec, example: Example) -> Defined:
        program = self._engine.programs[key] = ModuleProgram(self._model, spec, self._engine.device, example)
        program.check = self._check
        if spec.fuse and not spec.compile and self._engine.device.type == "cpu":
            self.fusion.fuse_linear_layers(program.modules.values())
            program.optimisations += [self.fusion.applied, DenseAttention] if self.fusion else []
        if spec.fuse and not spec.compile and self._engine.group.size == 1 and has_kernels(self._engine.device):
            encoders = EncoderFusion(program)
            program.optimisations += [encoders.applied] if encoders.layers else []
        return Defined(program.buckets, bool(program.optimisations))

    def run(self, key: int, bucket: Shape | None, given: Any, shared: bool = False) -> Outcome:
        """`given` is the input tensors, or without a bucket `(args, kwargs, autocast)`. `shared` means in-process."""
        engine, program = self._engine, self._engine.programs[key]
        assert isinstance(program, ModuleProgram)
        own = tree.on_device(given, engine.device) if bucket is None else given
        changes = tuple if shared and own is given else watch_arguments(own, by_value=bucket is None)
        try:
            if bucket is not None:
                result, miss = replay_or_run(engine, key, bucket, given, copy=shared)
            else:
                with engine.group.checked([]):
                    result, miss = program.call(*own), None
            if shared and (miss or bucket is None):
                result = self._apart_from_state(result)
            return Outcome(result, miss, *changes())
        finally:
            if self.fusion.depends_on(program.written):
                self.fusion.refresh()

    def only_replays(self, bucket: Bucket) -> bool:
        """Whether all that `run` would do with a call that fits is to replay it."""
        program = bucket.program
        plain = bucket.plan.mode == "full" and not bucket.written_inputs and not program.eager_segments
        return plain and not self.fusion.depends_on(program.written)

    def _apart_from_state(self, result: Any) -> Any:
        """A result that is a view of the state would change under its owner."""
        state = set().union(*(program.written for program in self._engine.programs.values()))
        if not state or not any(tensor.untyped_storage() in state for tensor in tree.flatten(result)[1]):
            return result
        return tree.map_tensors(lambda tensor: tensor.clone() if tensor.untyped_storage() in state else tensor, result)

    def drop_if_stale(self) -> bool:
        """Whether the Python side of the model has changed, on any rank of the replica. If so, its graphs are gone."""
        engine, changed = self._engine, {change.path for change in self._attributes.changes()}
        if changed:  # What a break of one graph may change, another graph may have baked in.
            graphs = [bucket for buckets in engine.buckets.values() for bucket in buckets.values() if bucket.graph]
            changed -= set.intersection(*(bucket.volatile for bucket in graphs)) if graphs else set()
        if self._surroundings and (around := self._surroundings.changes()):
            changed |= {change.path for change in around} - self._restless
        if engine.group.least(not changed):
            return False
        for key, program in engine.programs.items():
            if isinstance(program, ModuleProgram):
                engine.drop(key)
                program.follow_model()
        self.fusion.rebind()
        self.accept_model()
        return True
