"""Collectives among the ranks of one host, through anonymous shared memory."""

import ctypes
import functools
import mmap
import os
import time
from typing import Any

import torch
from torch import Tensor

from ..protocol.errors import PeerFailed

_SLOT_BYTES = 1 << 20
_LINE_BYTES = 128
_SPIN_S = 0.002

REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}

_libc = ctypes.CDLL(None)
# These two never block, so they keep the interpreter lock, which makes them cheaper.
_post, _try_wait = ctypes.PyDLL(None).sem_post, ctypes.PyDLL(None).sem_trywait


def _header_bytes(size: int) -> int:
    return (1 + 2 * size) * _LINE_BYTES


def _semaphores(memory: mmap.mmap, size: int) -> list[list[ctypes.c_void_p]]:
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return [[ctypes.c_void_p(base + (1 + side * size + i) * _LINE_BYTES) for i in range(size)] for side in (0, 1)]


def create(size: int) -> int:
    """A descriptor of the memory for `size` ranks. It does not count against /dev/shm."""
    descriptor = os.memfd_create("orchestrator-collectives")
    os.posix_fallocate(descriptor, 0, _header_bytes(size) + 2 * size * _SLOT_BYTES)
    with mmap.mmap(descriptor, 0) as memory:
        for side in _semaphores(memory, size):
            for semaphore in side:
                _libc.sem_init(semaphore, 1, 0)
    return descriptor


class SharedMemoryLink:
    """In each round every rank fills its slot, tells the others, waits for them and reads all the slots.

    Rounds alternate between two sides, so a rank that is one round ahead overwrites nothing still being read.
    The semaphores also order the memory, which plain flags would not do on Arm.
    """

    def __init__(self, path: str, rank: int, size: int) -> None:
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._rank, self._size, self._side = rank, size, 0
        self._semaphores = _semaphores(self._memory, size)
        self._peers = [[s for i, s in enumerate(side) if i != rank] for side in self._semaphores]
        slots = torch.frombuffer(self._memory, dtype=torch.uint8, offset=_header_bytes(size)).view(2, size, -1)

        @functools.lru_cache(maxsize=256)
        def views(side: int, dtype: torch.dtype, shape: torch.Size) -> tuple[Tensor, tuple[Tensor, ...]]:
            stacked = slots[side].view(dtype)[:, : shape.numel()].view(size, *shape)
            return stacked, stacked.unbind()

        self._views = views

    @property
    def aborted(self) -> bool:
        return bool(self._memory[0])

    def abort(self) -> None:
        """Fail this round and all later ones on every rank. Any thread may call it."""
        self._memory[0] = 1
        for side in self._semaphores:
            for semaphore in side:
                _post(semaphore)

    def all_reduce(self, x: Tensor, op: str) -> None:
        if x.nbytes > _SLOT_BYTES:
            for part in x.view(-1).split(_SLOT_BYTES // x.itemsize):
                self.all_reduce(part, op)
            return
        stacked, slots = self._round(x)
        if op == "sum" and self._size == 2:
            torch.add(slots[0], slots[1], out=x)
        else:
            REDUCTIONS[op](stacked, 0, out=x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        if x.nbytes <= _SLOT_BYTES:
            out.copy_(self._round(x)[0])
            return
        length = _SLOT_BYTES // x.itemsize
        for part, target in zip(x.view(-1).split(length), out.view(self._size, -1).split(length, 1), strict=True):
            self.all_gather(part, target)

    def _round(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        side = self._side = 1 - self._side
        views = self._views(side, x.dtype, x.shape)
        views[1][self._rank].copy_(x)
        for peer in self._peers[side]:
            _post(peer)
        own = self._semaphores[side][self._rank]
        for _ in self._peers[side]:
            if _try_wait(own):
                self._wait_for_peers(own)
        if self._memory[0]:
            raise PeerFailed("another rank of this replica failed")
        return views

    def _wait_for_peers(self, semaphore: ctypes.c_void_p) -> None:
        """No deadline here: the controller watches every rank, and aborts the link when one is dead or stuck."""
        deadline = time.perf_counter() + _SPIN_S
        while not self.aborted:
            if time.perf_counter() < deadline:
                os.sched_yield()
                if not _try_wait(semaphore):
                    return
            elif not _libc.sem_wait(semaphore):
                return
