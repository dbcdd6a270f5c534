"""The caller's end of a replica's mailbox. A call through it wakes no other thread of this process."""

import os
import pickle
import select
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol import tree, wire
from orchestrator_workers.protocol.channel import SPIN_S
from orchestrator_workers.protocol.mailbox import ASK, HALF_BYTES, LETTER, MOST_LABELS, REPLY, Memory, forms_of
from orchestrator_workers.protocol.votes import Shape

_PATIENCE_MS = 20
"""After this the fleet takes the wait over, with its watchdog and its failover."""


class Mailbox:
    """It serves one group of ranks, and one call at a time: the one whose thread holds `in_use`."""

    def __init__(self, ranks: int) -> None:
        opened = [descriptor := os.memfd_create("orchestrator-mailbox")]
        weakref.finalize(self, _close, opened).atexit = False  # Another thread may still be calling then.
        for _ in range(ranks + 1):
            opened += os.pipe()
        pipes = list(zip(opened[1::2], opened[2::2], strict=True))
        os.ftruncate(descriptor, 2 * HALF_BYTES)
        memory, replies, *bells = (f"/proc/{os.getpid()}/fd/{fd}" for fd in (descriptor, *(pipe[0] for pipe in pipes)))
        self.address, self.in_use = m.OpenMailbox(memory, tuple(bells), replies), threading.Lock()
        self._memory, self._replies, self._bells = Memory(descriptor), pipes[0][0], [pipe[1] for pipe in pipes[1:]]
        self._poll = select.poll()
        self._poll.register(self._replies, select.POLLIN)
        self._letters: dict[Hashable, tuple[bytes, list[Tensor] | None]] = {}
        self._results: dict[bytes, tuple[tree.Spec, Any]] = {}
        self._key: Hashable = None
        self._heard = b""
        self._armed: list[int] = []
        self._ringing = threading.Lock()

    def write(self, program: int, bucket: Shape, tensors: Sequence[Tensor]) -> bool:
        """Put a call in and arm the bells, unless it is too large or has been found to need the socket."""
        places: dict[int, int] = {}
        firsts = tuple([places.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)])
        key = self._key = program, bucket, forms_of(tensors), firsts
        if (letter := self._letters.get(key)) is None:
            if len(self._letters) >= MOST_LABELS:
                self._letters, self._results = {}, {}
            label = pickle.dumps(key)
            letter = self._letters[key] = label, self._memory.tensors(LETTER, label, key[2])
        label, views = letter
        if views is not None:
            self._memory.set_label(LETTER, label)
            for view, tensor in zip(views, tensors, strict=True):
                view.copy_(tensor.detach() if tensor.requires_grad else tensor)
            self._armed[:] = self._bells
        return views is not None

    def disarm(self) -> None:
        """Before a command is sent. By the time this returns, a call has been rung for every rank or never will be."""
        with self._ringing:
            self._armed.clear()

    def ring(self) -> bool:
        """For ranks found idle since `write`. False if a command has come in between."""
        # Any bytes that they still owed for the last call are in the pipe by now.
        while len(self._heard) < len(self._bells) and self._poll.poll(0):
            os.read(self._replies, len(self._bells))
        self._heard = b""
        # No Python runs while the lock is held, and so no signal handler does. One that raised would leave the ranks
        # half rung, and one that called `close()` would wait for ever for the fleet, which needs the lock.
        lock, bells = self._ringing, map(os.write, self._armed, repeat(b"!"))
        return len(list(chain(map(lock.acquire, (True,)), bells, iter(lock.release, None)))) > 1

    def wait(self) -> bool:
        """Whether the reply is there. If not, the ranks' answers must be collected."""
        poll, ranks, deadline = self._poll.poll, len(self._bells), time.perf_counter() + SPIN_S
        while len(self._heard) < ranks and ASK not in self._heard:
            spinning = time.perf_counter() < deadline
            if poll(0 if spinning else _PATIENCE_MS):
                self._heard += os.read(self._replies, ranks)
            elif spinning:
                os.sched_yield()
            else:
                return False
        return ASK not in self._heard

    def refuse_the_like(self) -> None:
        """The last call's result had to go through the socket, so the next one like it may as well start there."""
        self._letters[self._key] = b"", None

    def result(self) -> Any:
        label = self._memory.label(REPLY)
        if label not in self._results:
            spec, forms = wire.loads(label)
            self._results[label] = spec, self._memory.tensors(REPLY, label, forms)
        spec, views = self._results[label]
        return tree.unflatten(spec, [view.clone() for view in views])


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
