"""The decode loop. On a GPU it launches each step before it reads the one before, so the device never waits."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..capture.engine import Engine
from ..capture.serving import replay_or_run
from ..protocol import wire
from ..protocol.messages import Generate, Progress, Tokens
from ..protocol.votes import Shape
from .inputs import Fields
from .program import DecoderProgram
from .scheduler import Batch

_REPORT_EVERY_S = 0.05


class _Slot:
    """Host memory for one step in flight. There are two, as the host is at most one step ahead."""

    def __init__(self, program: DecoderProgram) -> None:
        pinned = program.device.type == "cuda"
        memory = torch.empty(
            max(layout.size for layout in program.layouts.values()), dtype=torch.int64, pin_memory=pinned
        )
        self.inputs: dict[Shape, tuple[Tensor, Any, Fields]] = {
            shape: (own := memory[: layout.size], own.numpy(), layout.fields(own.numpy(), "float32"))
            for shape, layout in program.layouts.items()
        }
        self.drawn = torch.empty(len(program.latest), dtype=torch.int64, pin_memory=pinned)
        self.drawn_on_device = compat.borrow(self.drawn, program.device) if pinned else self.drawn
        self.done = torch.cuda.Event() if pinned else None


@dataclass
class _Launched:
    batch: Batch
    slot: _Slot
    logits: dict[int, Tensor]
    """By row, for the requests that asked for them."""


class DecodeLoop:
    def __init__(self, engine: Engine, key: int, program: DecoderProgram) -> None:
        self._engine, self._key, self._program = engine, key, program
        self._slots = [_Slot(program), _Slot(program)]
        self.clear()

    def clear(self) -> None:
        self._scheduler = self._program.scheduler()
        self._launched: _Launched | None = None
        self._progress: dict[int, Progress] = defaultdict(Progress)
        self._steps: Counter[tuple[Shape, bool]] = Counter()
        self._due = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler or self._launched)

    def take(self, command: Generate) -> None:
        for prompt in command.prompts:
            self._scheduler.add(prompt)
        for request in command.cancelled:
            self._scheduler.remove(request)

    def advance(self) -> Tokens | None:
        """Run one step. Returns a report when one is due, which is not at the same step on every rank."""
        batch = self._scheduler.next_batch()
        finished, self._launched = self._launched, self._launch(batch) if batch.chunks else None
        if self._launched and not self._launched.slot.done:  # On the CPU, a launched step has already run.
            finished, self._launched = self._launched, None
        if finished:
            self._read(finished)
        if self.busy and time.monotonic() < self._due:
            return None
        report = Tokens(dict(self._progress), dict(self._steps))
        self._progress.clear()
        self._steps.clear()
        self._due = time.monotonic() + _REPORT_EVERY_S
        return report

    def _launch(self, batch: Batch) -> _Launched:
        program, prefill = self._program, batch.tokens > len(batch.chunks)
        shape, layout = next(
            (shape, layout)
            for shape, layout in program.layouts.items()
            if layout.prefill == prefill and layout.tokens >= batch.tokens
        )
        self._slots.reverse()
        slot = self._slots[0]
        inputs, array, fields = slot.inputs[shape]
        layout.encode(batch, array, fields)
        program.map_pages(batch)
        program.real_size = batch.tokens
        logits, miss = replay_or_run(self._engine, self._key, shape, [inputs])
        self._steps[shape, miss is None] += 1
        # A kernel: a copy would first hand over to the DMA engine.
        torch.mul(program.latest, 1, out=slot.drawn_on_device)
        if slot.done:
            slot.done.record()
        wanted = {chunk.row for chunk in batch.chunks if chunk.sequence.prompt.logits}
        rows = enumerate(fields.drawn_for.tolist()) if wanted else ()
        return _Launched(batch, slot, {row: logits[index].clone() for index, row in rows if row in wanted})

    def _read(self, step: _Launched) -> None:
        self._engine.group.synchronize(step.slot.done)
        drawn = step.slot.drawn.tolist()
        for sequence, row, _, _, samples in step.batch.chunks:
            wanted, reason = self._scheduler.accept(sequence, drawn[row]) if samples else (False, None)
            if wanted:
                progress = self._progress[sequence.prompt.request]
                progress.tokens.append(drawn[row])
                progress.finish_reason = reason
                if row in step.logits:
                    progress.logits.append(wire.dumps(step.logits[row]))
                if reason or sequence.prompt.urgent:
                    self._due = 0
