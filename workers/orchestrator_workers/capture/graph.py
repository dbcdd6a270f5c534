"""`BreakableGraph`: segments of one back end, with breaks between them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch

from .. import compat
from ..protocol.errors import UsageError
from .breaks import Break, Interruption, Sizes, handled_by
from .cpu import CpuCapture, CpuPool
from .cuda import CudaCapture, CudaPool
from .recorder import HOST_WORK, Hazard, Recorder, refuse

Pool = CpuPool | CudaPool
_pools_by_handle: WeakValueDictionary[Any, CudaPool] = WeakValueDictionary()


def new_pool(device: torch.device) -> Pool:
    return CudaPool() if device.type == "cuda" else CpuPool()


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """A collection can destroy an old graph or unload a kernel, and either invalidates a capture under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class BreakableGraph:
    """A graph whose `@eager_on_graph` functions run eagerly on every replay. Without any, it is a plain graph.

    This is the low-level tool: it verifies nothing and finds no breaks itself. The captured code takes effect once
    during the capture. `device` defaults to the current CUDA device if CUDA is in use, and otherwise to the CPU.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        self._device = None if device is None else torch.device(device)
        self._parts: list[Any] | None = None
        self._pool: Any = None
        self._calls: list[Callable[[], Any]] = []
        self.before_launch: Callable[[], None] | None = None
        """Called before a segment first runs, and after each break of a replay."""

    @property
    def breaks(self) -> list[Break]:
        return [part for part in self._parts or () if isinstance(part, Break)]

    @property
    def memory_bytes(self) -> int:
        sizes = [part.memory_bytes for part in self._parts or () if not isinstance(part, Break)]
        return sum(sizes) if isinstance(self._pool, CudaPool) else max(sizes, default=0)

    def pool(self) -> Any:
        """Pass this to another graph's `capture` to share memory with it. The two must not run at once."""
        return self._pool

    @contextmanager
    def capture(self, stream: torch.cuda.Stream | None = None, pool: Any = None) -> Iterator[None]:
        if self._parts is not None:
            raise UsageError("This graph has been captured already. Call reset() first.")
        device = self._device or torch.device("cuda" if stream or torch.cuda.is_initialized() else "cpu")
        recorder = Recorder(device, _refuse_on_device)
        backend: CpuCapture | CudaCapture
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self._pool = _pools_by_handle.setdefault(pool, CudaPool(pool)) if isinstance(pool, tuple) else pool
            self._pool = self._pool or CudaPool()
            backend = CudaCapture(recorder, self._pool, device, stream)
        else:
            self._pool = pool if isinstance(pool, CpuPool) else CpuPool()
            backend = CpuCapture(recorder, self._pool)
        parts: list[Any] = []
        self._parts, before_launch = parts, self.before_launch or (lambda: None)

        breaks: list[Break] = []

        def end_segment() -> None:
            tape = recorder.tape
            written = {tape.existing[n].data_ptr() for op in tape.ops for n in op.writes if n in tape.existing}
            for made in breaks:
                made.note_writes(written)
                for container in made.containers:
                    container.after_segment()
            parts.extend(backend.end(before_launch))

        def interrupt(call: Interruption) -> Any:
            with recorder.deaf(), compat.unrecorded():
                end_segment()
                try:
                    breaks.append(Break(call, backend.hold))
                    parts.append(breaks[-1])
                finally:
                    for container in (container for made in breaks for container in made.containers):
                        container.before_segment()
                    backend.begin()
            return breaks[-1].result

        with ExitStack() as undo, no_garbage_collection(), torch.no_grad():
            undo.callback(self.reset)
            undo.callback(backend.abandon)
            backend.begin()
            with recorder.running(), handled_by(interrupt):
                yield
            end_segment()
            for made in breaks:
                made.seal()
            self._calls = self._schedule(())
            undo.pop_all()

    def replay(self, real: Sequence[tuple[Sizes, Sizes]] = ()) -> None:
        """`real` is for padded steps: for each break, the shapes of its arguments and results without the padding."""
        if self._parts is None:
            raise UsageError("This graph has not been captured, or has been reset.")
        if torch.is_grad_enabled():
            compat.set_grad_enabled(False)
            try:
                return self.replay(real)
            finally:
                compat.set_grad_enabled(True)
        for call in self._schedule(real) if real else self._calls:
            call()

    def _schedule(self, real: Sequence[tuple[Sizes, Sizes]]) -> list[Callable[[], Any]]:
        sizes, calls = iter(real), []
        for part in self._parts or ():
            calls.append(part.bind(next(sizes, None)) if isinstance(part, Break) else part.replay)
            calls += [self.before_launch] if self.before_launch and isinstance(part, Break) else []
        return calls

    def reset(self) -> None:
        """Release everything, also when releasing one segment raises."""
        parts, self._parts, self._pool = self._parts or [], None, None
        self._calls = []
        with ExitStack() as release:
            for part in parts:
                if not isinstance(part, Break):
                    release.callback(part.reset)


def _refuse_on_device(hazard: Hazard) -> None:
    """As in a plain CUDA graph, values on the host are baked in without complaint."""
    if hazard.what != HOST_WORK:
        refuse(hazard)
