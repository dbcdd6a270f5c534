"""The ranks of one replica. Every collective, ours or the model's, passes through the one `Group` of a process.

The object outlives failures: only the links inside it are replaced, so models and CPU graphs may hold on to it.
"""

import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..protocol.errors import OrchestratorError, PeerFailed, source_line
from ..protocol.grid import Rank
from ..protocol.messages import Meeting, Place
from ..protocol.votes import END, Collective, compare
from . import shared_memory
from .backends import GlooLink, NcclLink

T = TypeVar("T")

_FAILED = Collective("a failure")
_ANNOUNCED = "_announced_to_peers"
_ANNOUNCEMENT_BYTES = 512


class CollectivesDiffer(OrchestratorError):
    pass


class Group:
    def __init__(self, rank: Rank, place: Place) -> None:
        self.rank, self.place, self.size = rank, place, rank.tp
        self._host: shared_memory.SharedMemoryLink | GlooLink | None = None
        self._nccl: NcclLink | None = None
        self._store: dist.Store | None = None
        self._descriptor: int | None = None
        self._calls: list[Collective] | None = None
        self._stopped = False
        self.used = False

    @property
    def in_graphs(self) -> bool:
        """Whether graphs hold on to the links, and so must be released before them."""
        return self.size > 1 and self.place.device != "cpu"

    @property
    def one_host(self) -> bool:
        return not isinstance(self._host, GlooLink)

    def parted_in_step(self, error: Exception) -> bool:
        """Whether every rank knows of the failure that raised `error`, so that none is left waiting."""
        return hasattr(error, _ANNOUNCED) and self._host is not None and not self._host.aborted

    def listen(self, one_host: bool) -> Meeting:
        port = 0
        if self.in_graphs or not one_host:
            # Given only an address, the store would listen on every interface.
            listener = socket.create_server((self.place.address, 0))
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                self.place.address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        if not one_host:
            return Meeting(self.place.address, port, None)
        self._descriptor = shared_memory.create(self.size)
        return Meeting(self.place.address, port, f"/proc/{os.getpid()}/fd/{self._descriptor}")

    def join(self, meeting: Meeting, timeout_s: float) -> None:
        own = self.rank.tp_rank
        if meeting.port and self._store is None:
            self._store = dist.TCPStore(meeting.address, meeting.port, timeout=timedelta(seconds=timeout_s))
        if meeting.shared_memory:
            self._host = shared_memory.SharedMemoryLink(meeting.shared_memory, own, self.size)
        elif self._store:
            self._host = GlooLink(self._store, own, self.size, self.place.address)
        if self._store and self.in_graphs:
            self._nccl = NcclLink(self._store, own, self.size, torch.device(self.place.device))

    def connect(self) -> None:
        """Meet on the host first: that wait can be aborted, and NCCL's own start-up cannot."""
        self.least(0)
        if self._nccl:
            self._nccl.connect()

    def abort(self) -> None:
        """Free every rank that waits for a peer. Any thread may call it."""
        # The host's flag goes first: a freed NCCL kernel ends without an error, and only the flag tells of it.
        for link in (self._host, self._nccl):
            if link:
                link.abort()

    def leave(self, timeout_s: float = 10) -> None:
        self.abort()
        nccl, self._host, self._nccl, self._store = self._nccl, None, None, None
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        if nccl:
            nccl.close(timeout_s)

    def ensure_intact(self) -> None:
        """Call it after the device has finished, and before any result is used."""
        if self.size > 1 and (self._host is None or self._host.aborted):
            raise PeerFailed("another rank of this replica failed")

    def synchronize(self, until: torch.cuda.Event | None = None) -> None:
        if self.place.device != "cpu":
            _wait_for_peers(until or torch.cuda.current_stream(self.place.device))
        self.ensure_intact()

    def all_reduce(self, x: Tensor, op: str = "sum") -> None:
        if self._calls is not None:
            self.announce(f"all_reduce({op}) of {_describe(x)}", collective=True)
        if self.size > 1 and x.numel():
            dense = x.contiguous()
            self._link(x).all_reduce(dense, op)
            if dense is not x:
                x.copy_(dense)

    def all_gather(self, x: Tensor, purpose: str = "all_gather") -> Tensor:
        """Every rank's `x`, stacked."""
        if self._calls is not None:
            self.announce(f"{purpose} of {_describe(x)}", collective=True)
        out = x.new_empty(self.size, *x.shape)
        if self.size == 1:
            out.copy_(x)
        elif x.numel():
            self._link(x).all_gather(x.contiguous(), out)
        return out

    def least(self, value: float) -> float:
        """The smallest of the ranks' values. This is how ranks take a decision that they must share."""
        return min(map(float, self._exchange(repr(float(value))))) if self.size > 1 else value

    def everyone(self, agrees: bool) -> bool:
        self.announce("a decision")
        return bool(self.least(agrees))

    @contextmanager
    def checked(self, calls: list[Collective]) -> Iterator[None]:
        """Ranks announce each collective, and then how the block ended, so none enters a collective alone."""
        outer, self._calls, self._stopped = self._calls, calls, False
        try:
            yield
            self.announce(END.signature)
        except Exception as error:
            vars(error)[_ANNOUNCED] = True
            if not self._stopped:
                with suppress(OrchestratorError):
                    self.announce(_FAILED.signature)
            raise
        finally:
            self._calls = outer

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Inside `checked`: the result, or None on every rank if it raised on any."""
        self.announce("an attempt")
        try:
            with self.checked([]):
                return work()
        except Exception:
            self.ensure_intact()
            self._stopped = False
            return None

    def announce(self, signature: str, collective: bool = False) -> None:
        """Inside `checked`, go on only if every rank has reached the same point."""
        if self._calls is None:
            return
        if self._stopped:  # The model swallowed the first error, and the peers have left.
            raise PeerFailed("the ranks of this replica have already parted")
        stack = list(traceback.walk_stack(sys._getframe())) if collective else []
        by_plan = any(frame.f_code.co_filename.endswith("_workers/parallel/shard.py") for frame, _ in stack)
        call = Collective(signature, source_line(stack), by_plan=by_plan)
        count = len(self._calls)
        if collective:
            self._calls.append(call)
        if self.size == 1:
            return
        self._stopped = True
        row = [Collective(*text.split("\n")[:2]) for text in self._exchange(f"{call.signature}\n{call.where}")]
        if _FAILED in row:
            raise PeerFailed("another rank of this replica failed")
        ranks = [Rank(i, self.rank.dp_rank, self.size, self.rank.dp).name for i in range(self.size)]
        earlier = self._calls[:count] if len(set(row)) > 1 else []
        if fault := compare({rank: [*earlier, made] for rank, made in zip(ranks, row, strict=True)}):
            kind = CollectivesDiffer if fault.rank == self.rank.name else PeerFailed
            raise kind(f"{fault.summary}\n{fault.detail}")
        self._stopped = False

    def _exchange(self, text: str) -> list[str]:
        data = bytearray(text.encode()[:_ANNOUNCEMENT_BYTES].ljust(_ANNOUNCEMENT_BYTES))
        received = bytearray(self.size * _ANNOUNCEMENT_BYTES)
        with compat.unrecorded():
            own, out = torch.frombuffer(data, dtype=torch.uint8), torch.frombuffer(received, dtype=torch.uint8)
            self._link(own).all_gather(own, out.view(self.size, -1))
        starts = range(0, len(received), _ANNOUNCEMENT_BYTES)
        return [received[at : at + _ANNOUNCEMENT_BYTES].decode(errors="replace").rstrip(" ") for at in starts]

    def _link(self, x: Tensor) -> shared_memory.SharedMemoryLink | GlooLink | NcclLink:
        link, self.used = self._nccl if x.is_cuda else self._host, True
        if link is None or self._host is None or self._host.aborted:
            raise PeerFailed("another rank of this replica failed")
        return link


def _describe(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)} on {x.device.type}"


def _wait_for_peers(work: torch.cuda.Stream | torch.cuda.Event) -> None:
    """The watchdog knows this name: a rank found here is not the one that holds the others up."""
    work.synchronize()
