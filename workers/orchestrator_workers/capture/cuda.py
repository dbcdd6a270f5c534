"""The CUDA back end: a segment is a CUDA graph."""

import ctypes
import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..dumping import journal
from ..patching import override
from .cpu import CpuPool, CpuSegment
from .recorder import Recorder, Uncapturable
from .tape import Tape

forbid_syncs = False
"""Make an operator that would wait for the device raise, before it invalidates the capture.

The switch is one for the whole process, so only a rank sets it: in the user's process it would hit other threads.
"""

_invalidated: list[torch.cuda.CUDAGraph] = []
"""torch's pinned-memory allocator goes on asking a graph whose capture was invalidated, so it must never be freed."""


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaPool:
    """A handle dies with its last graph or with a failed capture, and must then never be used again."""

    def __init__(self, handle: Any = None) -> None:
        self.handle = handle or torch.cuda.graph_pool_handle()
        self.graphs: Counter[Any] = Counter()
        """By handle, since graphs outlive a renewal."""

    def renew(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()


class CudaSegment:
    def __init__(self, graph: torch.cuda.CUDAGraph, pool: CudaPool, tape: Tape, memory_bytes: int) -> None:
        self.graph, self.replay, self.memory_bytes = graph, compat.launcher(graph), memory_bytes
        self._handle = pool.handle
        self._pool: CudaPool | None = pool
        self._in_use = list(tape.existing.values())
        pool.graphs[pool.handle] += 1

    def reset(self) -> None:
        pool, self._pool, self._in_use = self._pool, None, []
        if pool:
            pool.graphs -= Counter([self._handle])
            if self._handle == pool.handle and not pool.graphs[self._handle]:
                pool.renew()
            self.graph.reset()


class CudaCapture:
    """Calls `capture_begin` and `capture_end` itself: torch's context manager leaves its stream current on failure."""

    def __init__(
        self, recorder: Recorder, pool: CudaPool | None, device: torch.device, stream: torch.cuda.Stream | None
    ) -> None:
        self._recorder, self._pool, self._device = recorder, pool or CudaPool(), device
        self._outer = torch.cuda.current_stream(device)
        self._origin = stream or _capture_stream(device)
        self._current = self._origin
        self._forks: set[torch.cuda.Stream] = set()
        self._ended_events: set[torch.cuda.Event] = set()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pooled: set[int] = set()
        self._tapes: list[Tape] = []
        self._open = ExitStack()
        self._journal = journal.current()
        recorder.before_op = self._before_op

    def begin(self) -> None:
        self._recorder.tape = Tape()
        self._reserved = torch.cuda.memory_reserved(self._device)
        self._only_host_work = True
        compat.forget_cublas_workspaces()
        self._open.callback(torch.cuda.set_stream, self._outer)
        self._origin.wait_stream(self._outer)
        torch.cuda.set_stream(self._origin)
        graph = torch.cuda.CUDAGraph(keep_graph=self._journal is not None)
        try:
            graph.capture_begin(pool=self._pool.handle, capture_error_mode="thread_local")
        except RuntimeError:
            self._repair(graph)
            raise
        self._graph = graph
        for fork in self._forks:  # A break joined them; the model still thinks of them as forked.
            fork.wait_stream(self._origin)
        torch.cuda.set_stream(self._current)
        self._watch_events()
        if forbid_syncs:
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            self._open.callback(torch.cuda.set_sync_debug_mode, "default")

    def end(self, before_launch: Callable[[], None]) -> list[Any]:
        tape = self._recorder.tape
        graph = self._finish()
        only_host_work = self._only_host_work and all(s.device.type == "cpu" for s in tape.existing.values())
        # Intermediates of earlier segments are in the pool, which stays mapped; holding them would only waste it.
        tape.existing = {n: s for n, s in tape.existing.items() if compat.storage_key(s) not in self._pooled}
        self._pooled |= set(map(compat.storage_key, tape.survivors().values()))
        self._tapes.append(tape)
        segment = CudaSegment(graph, self._pool, tape, torch.cuda.memory_reserved(self._device) - self._reserved)
        try:
            if self._journal:
                self._journal.keep("dot", _as_dot(graph))
                graph.instantiate()
            before_launch()
            segment.replay()
        except BaseException:
            segment.reset()
            raise
        return [segment, CpuSegment(tape, CpuPool())] if tape.ops and only_host_work else [segment]

    def abandon(self) -> None:
        """An open capture must be ended even though it is unwanted, or the stream stays unusable."""
        if self._graph is not None:
            with suppress(RuntimeError):
                segment = CudaSegment(self._finish(), self._pool, Tape(), 0)
                segment.reset()
        self._open.close()

    def hold(self, tensor: Tensor) -> Tensor:
        pooled = tensor.is_cuda and compat.storage_key(tensor.untyped_storage()) in self._pooled
        return compat.borrow(tensor) if pooled else tensor.detach()

    def _finish(self) -> torch.cuda.CUDAGraph:
        graph, self._graph = self._graph, None
        assert graph is not None
        self._current = torch.cuda.current_stream(self._device)
        try:
            with suppress(RuntimeError):  # The capture is already invalid, and ending it says so.
                self._forks = {fork for fork in self._forks if _is_capturing(fork)}
                for fork in self._forks:
                    self._origin.wait_stream(fork)
            torch.cuda.set_stream(self._origin)
            with warnings.catch_warnings(action="ignore"):  # An empty segment is no mistake.
                graph.capture_end()
        except RuntimeError:
            self._repair(graph)
            raise
        finally:
            self._open.close()
            compat.forget_cublas_workspaces()
        return graph

    def _repair(self, graph: torch.cuda.CUDAGraph) -> None:
        """After CUDA itself has refused a capture."""
        handle = self._pool.handle
        self._pool.renew()
        _invalidated.append(graph)
        self._open.close()
        compat.abandon_pool(self._device, handle)
        graph.reset()
        prove_healthy(self._device)

    def _watch_events(self) -> None:
        """Waiting for an event is how a stream joins a capture. An event of an ended segment has already happened."""
        record, wait, recorded = torch.cuda.Event.record, torch.cuda.Event.wait, set()

        def watched_record(event: torch.cuda.Event, stream: Any = None) -> None:
            if _is_capturing(stream or torch.cuda.current_stream()):
                recorded.add(event)
            self._ended_events.discard(event)
            record(event, stream)

        def watched_wait(event: torch.cuda.Event, stream: Any = None) -> None:
            stream = stream or torch.cuda.current_stream()
            if event in self._ended_events:
                if not _is_capturing(stream):
                    stream.wait_stream(self._origin)
                return
            if event in recorded and stream != self._origin:
                self._forks.add(stream)
            wait(event, stream)

        self._open.enter_context(override(torch.cuda.Event, "record", watched_record))
        self._open.enter_context(override(torch.cuda.Event, "wait", watched_wait))
        self._open.callback(self._ended_events.update, recorded)

    def _before_op(self, op: Any, arguments: list[Any], written: list[Tensor]) -> None:
        on_device = any(getattr(a, "is_cuda", False) or getattr(a, "type", None) == "cuda" for a in arguments)
        if self._recorder.listening and on_device:
            self._only_host_work = False
            if not torch.cuda.is_current_stream_capturing():
                raise Uncapturable("work is put on a stream that never waited for the captured one")
            if (stream := torch.cuda.current_stream()) != self._origin:
                self._forks.add(stream)


def _as_dot(graph: torch.cuda.CUDAGraph) -> str:
    """From the driver, because torch's `debug_dump` differs in each version. Without flags it prints no arguments."""
    with open(os.memfd_create("orchestrator-dot"), errors="replace") as file:  # A full disk must not fail a capture.
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        error = ctypes.CDLL("libcuda.so.1").cuGraphDebugDotPrint(handle, f"/proc/self/fd/{file.fileno()}".encode(), 0)
        return f"// The driver could not draw this graph: error {error}\n" if error else file.read()


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def prove_healthy(device: torch.device) -> None:
    """Raises unless the device can capture, replay and draw. This also frees a generator that a bad capture held."""
    generator = torch.cuda.default_generators[device.index]
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_capture_stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        count.add_(1)
        graph.capture_end()
    graph.replay()
    state = generator.get_state()
    torch.rand(1, device=device)
    generator.set_state(state)
    replays = count.item()
    graph.reset()
    if replays != 1:
        raise RuntimeError("a trivial graph replays wrongly")
