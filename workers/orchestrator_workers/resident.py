"""The model that lives on a rank, and all that is done with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, UntypedStorage

from .capture.attributes import Attributes
from .capture.checkpoint import Checkpoint, as_bytes
from .capture.engine import Engine
from .capture.module import positional_names
from .capture.plan_check import check_plan
from .capture.recorder import Recorder
from .decoder.loop import DecodeLoop
from .decoder.program import DecoderProgram
from .fusion.rewrite import Fusion
from .inbox import DELIVERED, Inbox
from .models import loading
from .parallel import collectives
from .protocol import messages as m
from .protocol import wire
from .protocol.errors import UsageError
from .steps import Steps


class Resident:
    def __init__(self, engine: Engine, source: m.Source) -> None:
        self._engine, self._group, self._device, self._source = engine, engine.group, engine.device, source
        self._group.used = collectives.rank_was_asked = False
        self._shard, checksum = loading.load(source, self._group.rank, self._device)
        self.model = self._shard.model
        self._decoder_fusion = Fusion()
        self._steps = Steps(engine, self.model, partial(check_plan, self._shard, self._group))
        self._asleep: dict[UntypedStorage, Tensor | int] = {}
        self.loop: DecodeLoop | None = None
        engine.give_back_memory()
        free = torch.cuda.mem_get_info()[0] if self._device.type == "cuda" else psutil.virtual_memory().available
        self.loaded = m.Loaded(free, None if collectives.rank_was_asked else checksum, self._group.used)

    def carry_out(self, command: Any) -> Any:
        match command:
            case m.Describe(method):
                return positional_names(self.model, method)
            case m.Define(key, spec):
                with self._group.checked([]), self._engine.timed():
                    return self._define(key, spec)
            case m.Drop(key, forget):
                self._engine.drop(key, forget)
                self._engine.give_back_memory()
            case m.Export():
                assert isinstance(self._source.model, m.ParcelAddress)
                whole, _ = loading.build(self._source.model, self._source.seed)
                return wire.dumps(dict(whole.named_parameters()) | dict(whole.named_buffers()))
            case m.UpdateWeights(weights, dry_run):
                self._shard.update(wire.open_parcel(weights), dry_run)
                if not dry_run:
                    self._refresh()
            case m.Sleep():
                self._sleep()
            case m.Wake():
                self._wake()
            case m.Apply(function):
                return self._apply(wire.loads(function))
            case m.Measure():
                return self._measure()
            case _:
                raise TypeError(f"unknown command {command!r}")
        return None

    def _define(self, key: int, spec: m.ModuleSpec | m.DecoderSpec) -> m.Defined:
        self._engine.drop(key, forget=True)
        if isinstance(spec, m.DecoderSpec):
            self._decoder_fusion, self.loop = Fusion(), None  # An earlier cache must go before the new one comes.
            decoder = self._engine.programs[key] = DecoderProgram(self._shard, self._group, self._decoder_fusion, spec)
            self.loop = DecodeLoop(self._engine, key, decoder)
            self._steps.accept_model()  # Merging moved the weights.
            return m.Defined(decoder.buckets, bool(decoder.optimisations), decoder.cache_tokens)
        return self._steps.define(key, spec, wire.loads(spec.example))

    def call(self, command: m.Call, inbox: Inbox | None) -> m.Called:
        bucket = None if command.bucket is None else self._engine.buckets.get(command.program, {}).get(command.bucket)
        if inbox and bucket and self._steps.only_replays(bucket) and inbox.replay(bucket):
            self._group.synchronize()
            return DELIVERED
        given = inbox.letter.copies() if inbox else wire.loads(command.payload or b"")
        outcome = self._steps.run(command.program, command.bucket, given)
        self._group.synchronize()
        ran_python = bucket is None or bucket.plan.mode != "full" or outcome.miss is not None
        changed_module = ran_python and self._steps.drop_if_stale()
        return m.Called(wire.dumps(outcome, answer=True) if self._group.rank.tp_rank == 0 else None, changed_module)

    def _refresh(self) -> None:
        self._decoder_fusion.refresh()
        self._steps.fusion.refresh()

    def _apply(self, function: Callable[[Any], Any]) -> bytes:
        """A change on one rank would set it apart from the others, and from the graphs, so it is undone and refused."""
        checkpoint, recorder = Checkpoint(self.model, self._device), Recorder(self._device, lambda hazard: None)
        own = {t.untyped_storage() for t in checkpoint.attributes.tensors if t.layout == torch.strided}

        def save_before_writing(op: Any, arguments: list[Any], written: list[Tensor]) -> None:
            for storage in own.intersection(t.untyped_storage() for t in written if t.layout == torch.strided):
                checkpoint.keep(storage)

        recorder.listening, recorder.before_op = False, save_before_writing
        try:
            with self._group.checked([]), recorder:
                result = function(self.model)
            answer = wire.dumps(result, answer=True)
            changes = [change.path for change in checkpoint.attributes.changes()]
            if changes or checkpoint.written():
                raise UsageError(
                    f"apply() is for reading, but the function changed {changes[0] if changes else 'a tensor'} of the "
                    "module. The change was undone; use update_weights() to change weights."
                )
            return answer
        finally:
            checkpoint.restore()

    def _sleep(self) -> None:
        """Storages shrink in place, so that every view of them is whole again on waking."""
        for key in list(self._engine.buckets):
            self._engine.drop(key)
        disposable = [
            projection.packed
            for fusion in (self._decoder_fusion, self._steps.fusion)
            for projection in fusion.projections
        ]
        for program in self._engine.programs.values():
            disposable += getattr(program, "caches", None) or []
        for tensor in Attributes(self.model).tensors:
            if tensor.is_cuda and (storage := tensor.untyped_storage()) not in self._asleep:
                self._asleep[storage] = as_bytes(storage).cpu()
        for storage in (tensor.untyped_storage() for tensor in disposable if tensor is not None):
            self._asleep.setdefault(storage, storage.nbytes())
        for storage in self._asleep:
            storage.resize_(0)
        self._engine.give_back_memory()

    def _wake(self) -> None:
        for storage, kept in list(self._asleep.items()):
            storage.resize_(kept if isinstance(kept, int) else len(kept))
            if isinstance(kept, Tensor):
                as_bytes(storage).copy_(kept)
            del self._asleep[storage]
        self._refresh()

    def _measure(self) -> m.Usage:
        on_gpu = self._device.type == "cuda"
        storages = {parameter.untyped_storage() for parameter in self.model.parameters()}
        return m.Usage(
            str(self._device),
            {
                key: {shape: b.plan.mode for shape, b in buckets.items()}
                for key, buckets in self._engine.buckets.items()
            },
            self._engine.capture_s,
            torch.cuda.memory_reserved() if on_gpu else psutil.Process().memory_info().rss,
            sum(storage.nbytes() for storage in storages),
        )
