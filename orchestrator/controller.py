"""`Orchestrator`: starts the ranks, and is the user's handle on all of them."""

import atexit
import os
import secrets
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol import wire
from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.votes import spell

from . import sources, weights
from .arguments import Dynamic
from .config import Options, dtype_name
from .dumps.writer import Dump
from .executors.base import Executor
from .executors.spawn import SpawnExecutor, gpus
from .fleet import Fleet
from .fleet_thread import FleetThread
from .progress import CaptureBar
from .remote import RemoteHost, pack
from .report import GenerationReport, RankReport, Report, StepReport
from .scaling import Scaler
from .step import Step


def options_from(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    for name in given.keys() - set(known):
        raise UsageError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
    return Options(**{**given, "device": str(given.get("device", "auto")), "dtype": dtype_name(given.get("dtype"))})


def executor_for(options: Options) -> Executor:
    """Making one starts nothing, and fails at once if there is nowhere to run."""
    if options.executor == "spawn":
        return SpawnExecutor(options)
    try:
        from .executors.ray.executor import RayExecutor
    except ImportError as error:
        raise UsageError(f'executor="ray" needs Ray, which cannot be imported ({error}): pip install ray') from error
    return RayExecutor(options)


class Orchestrator:
    """`dp` replicas of a model, each split over `tp` ranks.

    `model` is an `nn.Module` (copied now), a function without arguments that returns one, a Hub id or a model folder.
    `config.Options` explains the options.
    """

    def __init__(
        self,
        model: Any,
        *,
        tp: int = 1,
        dp: int = 1,
        tp_plan: Mapping[str, str] | None = None,
        device: Any = "auto",
        dtype: Any = None,
        executor: str = "spawn",
        seed: int | None = None,
        debug_dump_path: Any = None,
        **more: Any,
    ) -> None:
        named = {"tp": tp, "dp": dp, "tp_plan": tp_plan, "device": device, "dtype": dtype, "executor": executor}
        self.options = options = options_from({**named, "seed": seed, "debug_dump_path": debug_dump_path, **more})
        self.seed = secrets.randbits(32) if seed is None else int(seed)
        starter = executor_for(options)
        model = sources.Checkpoint(model, options) if isinstance(model, (str, os.PathLike)) else model
        self._pretrained, parcel = None, None
        if isinstance(model, sources.Checkpoint):
            model.fetch_weights()
            self._pretrained = model.source
        else:
            parcel = sources.pack(model, options)
        origin = parcel.address if parcel else model.source
        # Random weights stand in for a checkpoint, so without a seed they are the same in every run.
        weights_seed = 0 if options.random_weights and seed is None else self.seed
        plan = dict(tp_plan) if tp_plan else None
        self._dump = Dump.open(options.debug_dump_path, vars(options) | {"seed": self.seed})
        source = m.Source(origin, options.dtype, plan, weights_seed)
        self._fleet = Fleet(source, options, starter, self.seed, self._dump)
        self._fleet.bar = CaptureBar() if options.progress else None
        if self._pretrained and options.spare and options.executor == "spawn":
            kernels = "triton" if gpus(options) else "orchestrator_workers.kernels.cpu"
            self._fleet.spare_imports = (
                type(model.skeleton).__module__,
                "orchestrator_workers.models.pretrained",
                kernels,
            )
        self.thread, self._scaler = FleetThread(self._fleet), Scaler(self._fleet)
        self._close = weakref.finalize(self, _close, self.thread, parcel)
        self._steps: weakref.WeakKeyDictionary[Step, None] = weakref.WeakKeyDictionary()
        self.describe_generation: Callable[[], tuple[StepReport, GenerationReport]] | None = None
        try:
            self.thread.run(self._fleet.start)
            # Registered now, it runs before multiprocessing's own handler, whose kills would look like failures.
            atexit.register(self._close)
        except BaseException:
            self.close()
            raise

    def capture(
        self,
        example: Any,
        *,
        method: str = "forward",
        batch: Sequence[int] | None = None,
        dynamic: Dynamic | None = None,
        mode: str = "auto",
        compile: bool = False,
        strict: bool = False,
        **more: Any,
    ) -> Step:
        """Capture one method on every rank. `example` is a tuple of arguments or a dict of keyword arguments."""
        names = next(iter(self.thread.run(lambda: self._fleet.ask(m.Describe(method))).values()))
        host = RemoteHost(self.thread, self)
        more.update(method=method, batch=batch, dynamic=dynamic, mode=mode, compile=compile, strict=strict)
        step = Step(host, names, example, **more)
        # A step that nobody holds any more gives its graphs back.
        weakref.finalize(host, self.thread.forget, host.programs).atexit = False
        self._steps[step] = None
        return step

    def reset(self) -> None:
        """Drop every graph on every rank. Steps stay usable, and capture again on their next call."""
        self.thread.run(self._fleet.reset)

    def update_weights(self, state_dict_or_path: Any) -> None:
        """Replace some or all of the weights on every rank, or on none. The graphs are kept."""
        tensors = weights.read(state_dict_or_path, self._pretrained)
        parcel = wire.Parcel(tensors)
        self.thread.run(lambda: self._fleet.update_weights(parcel, frozenset(tensors)))

    def sleep(self) -> None:
        """Give back the graphs, the KV cache and the weights' device memory, until `wake`."""
        self.thread.run(self._fleet.sleep)

    def wake(self) -> None:
        self.thread.run(self._fleet.wake)

    def apply(self, function: Callable[[Any], Any]) -> dict[str, Any]:
        """`function(module)` from every rank, by rank name. It is for reading: a change to the module is an error."""
        command = m.Apply(pack(function, "The function"))
        return {name: wire.loads(data) for name, data in self.thread.run(lambda: self._fleet.ask(command)).items()}

    def add_replica(self) -> int:
        """Start one more replica while the others serve. It takes requests once it holds their weights and graphs."""
        return self._rescale(self._scaler.add)

    def remove_replica(self, replica: int | None = None) -> int:
        """End a replica once it has answered its requests. By default, one that is down, or else the last."""
        return self._rescale(lambda: self._scaler.remove(replica))

    def _rescale(self, change: Callable[[], Coroutine[Any, Any, int]]) -> int:
        async def counted() -> int:
            index = await change()
            self.options = replace(self.options, dp=len(self.replicas))
            return index

        return self.thread.run(counted)

    @property
    def replicas(self) -> list[int]:
        """Their numbers, as `step.on` takes them."""
        return self._scaler.members

    @property
    def pids(self) -> dict[str, int]:
        return {name: pid for replica in self._fleet.live for name, pid in replica.pids.items()}

    def debug_dump_folder(self, rank: str) -> Path | None:
        """The folder of one rank's debug dump, by the rank's name, or None when dumps are off."""
        known = [one.name for replica in self._fleet.replicas for one in replica.ranks]
        if rank not in known:
            raise UsageError(f"There is no rank {rank!r}. The ranks are {', '.join(known)}.")
        return self._dump.folder(rank) if self._dump else None

    def report(self) -> Report:
        ranks = []
        for name, (process, usage) in self.thread.run(self._fleet.measure).items():
            held = [(shape, mode) for _, modes in sorted(usage.graphs.items()) for shape, mode in sorted(modes.items())]
            graphs, buckets = sum(mode != "eager" for _, mode in held), [f"{spell(s)}: {mode}" for s, mode in held]
            figures = usage.capture_s, usage.memory_bytes, usage.weight_bytes
            ranks.append(RankReport(name, process.pid, usage.device, graphs, buckets, *figures, process.place.address))
        steps = [StepReport(step.method, step.buckets, dict(step.misses)) for step in list(self._steps)]
        decoder, generation = self.describe_generation() if self.describe_generation else (None, None)
        failures = list(map(str, list(self._fleet.router.failures)))
        return Report(ranks, [decoder, *steps] if decoder else steps, generation, failures)

    def close(self) -> None:
        """End the ranks. Calls still in flight fail."""
        atexit.unregister(self._close)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close(thread: FleetThread, parcel: wire.Parcel | None) -> None:
    thread.close()
    if parcel:
        parcel.close()
