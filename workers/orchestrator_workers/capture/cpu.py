"""The CPU back end: a tape becomes a list of calls on fixed buffers, which runs none of the model's Python."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import compat
from ..kernels import ops
from ..parallel.collectives import IMPLEMENTATIONS
from ..protocol.errors import OrchestratorError
from .recorder import Recorder
from .tape import Op, Tape, Window, convert, leaves

aten = torch.ops.aten
_ALIGNMENT = 64
_COPIES = (aten._to_copy.default, aten.clone.default)


class Diverged(OrchestratorError):
    """A replay met something that differs from what was captured, and stopped before using it."""


class CpuPool:
    """Memory for intermediate values. Graphs that never run at once share it; the largest is captured first."""

    def __init__(self) -> None:
        self._memory = UntypedStorage(0)

    def take(self, size: int) -> UntypedStorage:
        if size > self._memory.nbytes():
            self._memory = UntypedStorage(size)
        return self._memory


class CpuSegment:
    def __init__(self, tape: Tape, pool: CpuPool) -> None:
        survivors = tape.survivors()
        folded = _constants(tape, set(survivors))
        live = [op for op in tape.ops if not (op.writes and op.writes <= folded)]
        offsets, size = _lay_out(live, {n: tape.sizes[n] for n in tape.sizes.keys() - survivors.keys() - folded})
        homes = tape.existing | survivors | {number: UntypedStorage(tape.sizes[number]) for number in folded}
        arena = pool.take(size)
        self.memory_bytes = size + sum(tape.sizes[number] for number in survivors)

        @functools.cache
        def tensor(window: Window) -> Tensor:
            start = offsets.get(window.storage, 0) // window.dtype.itemsize + window.offset
            home = homes.get(window.storage, arena)
            return torch.empty(0, dtype=window.dtype).set_(home, start, window.shape, window.strides)  # type: ignore[call-overload]

        self._calls: list[Callable[[], Any]] = []
        for op in tape.ops:
            if call := _bind(op, tensor):
                call() if op.writes and op.writes <= folded else self._calls.append(call)

    def replay(self) -> None:
        if torch.is_autocast_enabled("cpu"):  # The tape holds the casts already.
            with torch.autocast("cpu", enabled=False):
                return self.replay()
        for call in self._calls:
            call()

    def reset(self) -> None:
        self._calls = []


class CpuCapture:
    def __init__(self, recorder: Recorder, pool: CpuPool | None) -> None:
        self._recorder, self._pool = recorder, pool or CpuPool()

    def begin(self) -> None:
        self._recorder.tape = Tape()

    def end(self, before_launch: Callable[[], None]) -> list[Any]:
        """Recording ran the operators, so there is nothing to launch."""
        return [CpuSegment(self._recorder.tape, self._pool)] if self._recorder.tape.ops else []

    def abandon(self) -> None:
        pass

    def hold(self, tensor: Tensor) -> Tensor:
        return tensor.detach()


def _constants(tape: Tape, survivors: set[int]) -> set[int]:
    """Storages that are written once, from nothing that can change."""
    writes: dict[int, int] = {}
    for op in tape.ops:
        for number in op.writes:
            writes[number] = writes.get(number, 0) + 1
    folded: set[int] = set()
    for op in tape.ops:
        once = all(writes[number] == 1 and number in tape.sizes for number in op.writes)
        if op.pure and once and op.reads <= folded and not op.writes & survivors:
            folded |= op.writes
    return folded


def _lay_out(live: list[Op], sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    """An offset for each storage, reusing the room of those that no later operator needs."""
    last_use = {number: index for index, op in enumerate(live) for number in op.reads | op.writes}
    offsets: dict[int, int] = {}
    taken: list[tuple[int, int, int]] = []
    for index, op in enumerate(live):
        for number in sorted(n for n in op.writes if n in sizes and n not in offsets):
            size, start = -(-sizes[number] // _ALIGNMENT) * _ALIGNMENT, 0
            taken = sorted(block for block in taken if block[2] >= index)
            for begin, end, _ in taken:
                if begin - start >= size:
                    break
                start = max(start, end)
            offsets[number] = start
            taken.append((start, start + size, last_use[number]))
    return offsets, max((offsets[number] + sizes[number] for number in offsets), default=0)


def _bind(op: Op, tensor: Callable[[Window], Tensor]) -> Callable[[], Any] | None:
    function: Any = op.function
    args, kwargs = convert(op.args, Window, tensor), convert(op.kwargs, Window, tensor)
    outs = [window and tensor(window) for window in op.results]
    if binder := ops.cpu_binder(function):
        return binder(*outs, *args)
    if function in _COPIES:
        return partial(outs[0].copy_, args[0])  # type: ignore[union-attr]
    if op.pure and "empty" in function.__name__:
        return None
    call = partial(IMPLEMENTATIONS.get(function) or getattr(function, "op", function), *args, **kwargs)
    if not any(op.results):
        return call
    variant = _out_variant(function) if all(op.results) and isinstance(function, compat.OpOverload) else None
    if variant and len(variant[1]) == len(outs):
        return partial(variant[0].op, *args, **kwargs, **dict(zip(variant[1], outs, strict=True)))
    return partial(_copy_results, call, outs, str(function))


def _copy_results(call: Callable[[], Any], outs: list[Tensor | None], name: str) -> None:
    for out, result in zip(outs, leaves(call()), strict=True):
        if out is not None:
            if out.shape != result.shape:
                raise Diverged(f"{name} gave shape {list(result.shape)}, but was captured with {list(out.shape)}")
            out.copy_(result)


@functools.cache
def _out_variant(op: compat.OpOverload) -> tuple[compat.OpOverload, list[str]] | None:
    """The overload that takes the same arguments, and writes its results where it is told."""

    def inputs(overload: compat.OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in compat.schema(overload).arguments if not a.is_out]

    if op.namespace != "aten" or any(str(result.type) != "Tensor" for result in compat.schema(op).returns):
        return None
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [argument.name for argument in compat.schema(other).arguments if argument.is_out]
        if outs and torch.Tag.generated not in other.tags and inputs(other) == inputs(op):
            return other, outs
    return None
