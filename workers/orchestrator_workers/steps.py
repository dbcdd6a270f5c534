"""The captured methods of one model, and the calls to them. Ranks and in-process `capture` both use this."""

from collections.abc import Callable
from typing import Any

from .capture.attributes import Attributes
from .capture.engine import Engine
from .capture.module import ModuleProgram
from .capture.serving import replay_or_run
from .fusion.rewrite import Fusion
from .protocol import tree
from .protocol.messages import Defined, ModuleSpec
from .protocol.results import Outcome, watch_arguments
from .protocol.votes import Shape


class Steps:
    def __init__(self, engine: Engine, model: Any, check: Callable[..., None] | None = None) -> None:
        self._engine, self._model, self._check = engine, model, check
        self.fusion = Fusion()
        self.accept_model()

    def accept_model(self) -> None:
        """Take the model as it is now for what graphs may bake in."""
        self._attributes = Attributes(self._model)

    def define(self, key: int, spec: ModuleSpec, example: Any) -> Defined:
        program = self._engine.programs[key] = ModuleProgram(self._model, spec, self._engine.device, *example)
        program.check = self._check
        if spec.fuse and self._engine.device.type == "cpu":
            self.fusion.fuse_linear_layers(program.modules.values())
            program.optimisations += [self.fusion.applied] if self.fusion else []
        return Defined(program.buckets, bool(program.optimisations))

    def run(self, key: int, bucket: Shape | None, given: Any, shared: bool = False) -> Outcome:
        """`given` is the input tensors, or without a bucket `(args, kwargs)`. `shared` means in-process."""
        engine, program = self._engine, self._engine.programs[key]
        assert isinstance(program, ModuleProgram)
        own = given
        if bucket is None and any(tensor.device != engine.device for tensor in tree.flatten(given)[1]):
            own = tree.map_tensors(lambda tensor: tensor.to(engine.device), given)
        changes = tuple if shared and own is given else watch_arguments(own)
        try:
            if bucket is not None:
                return Outcome(*replay_or_run(engine, key, bucket, given, copy=shared), *changes())
            with engine.group.checked([]):
                result = program.function(*own[0], **own[1])
            return Outcome(result, None, *changes())
        finally:
            if self.fusion.depends_on(program.written):
                self.fusion.refresh()

    def drop_if_stale(self) -> bool:
        """Whether the Python side of the model has changed, on any rank of the replica. If so, its graphs are gone."""
        engine, changed = self._engine, {change.path for change in self._attributes.changes()}
        for buckets in engine.buckets.values() if changed else ():
            changed = changed.difference(*(bucket.volatile for bucket in buckets.values()))
        if engine.group.least(not changed):
            return False
        for key, program in engine.programs.items():
            if isinstance(program, ModuleProgram):
                engine.drop(key)
                program.follow_model()
        self.fusion.rebind()
        self.accept_model()
        return True
