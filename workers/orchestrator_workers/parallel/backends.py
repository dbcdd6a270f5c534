"""Collectives through torch's back ends: gloo between hosts, NCCL between GPUs."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..protocol.errors import PeerFailed

OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "product": dist.ReduceOp.PRODUCT,
}

_NO_DEADLINE = timedelta(days=7)
"""The controller tells slow from stuck. A back end's own deadline would only end healthy slow work."""


def _reduce_options(op: str) -> Any:
    options = dist.AllreduceOptions()
    options.reduceOp = OPERATIONS[op]  # type: ignore[assignment]
    return options


class GlooLink:
    """gloo cannot abort an operation, so we stop waiting for it and drop the group, which disconnects the peers."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        self._group = compat.gloo_group(dist.PrefixStore("gloo", store), rank, size, address, _NO_DEADLINE)
        self._woken = threading.Event()
        self.aborted = False

    def abort(self) -> None:
        self.aborted = True
        self._woken.set()
        # The destructor waits for operations that are still pending, so it runs on a thread of its own.
        last_reference, self._group = [self._group], None
        threading.Thread(target=last_reference.clear, name="gloo-close", daemon=True).start()

    def all_reduce(self, x: Tensor, op: str) -> None:
        # An abandoned operation can still write later, so it never gets the caller's memory.
        total = x.clone()
        self._wait_for_peers(lambda group: group.allreduce([total], _reduce_options(op)))
        x.copy_(total)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        gathered = torch.empty_like(out)
        rows = list(gathered.view(len(out), -1).view(torch.uint8))
        self._wait_for_peers(lambda group: group.allgather([rows], [x.view(-1).view(torch.uint8)]))
        out.copy_(gathered)

    def _wait_for_peers(self, start: Any) -> None:
        woken = self._woken = threading.Event()
        try:
            if not self.aborted:
                future = start(self._group).get_future()
                future.add_done_callback(lambda _: woken.set())
                woken.wait()
            if not self.aborted:
                future.wait()
                return
        except (RuntimeError, AttributeError) as error:
            self.abort()
            raise PeerFailed(f"the link to the other ranks broke: {error}") from error
        raise PeerFailed("another rank of this replica failed")


class NcclLink:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self._group = compat.nccl_group(dist.PrefixStore("nccl", store), rank, size, _NO_DEADLINE)
        # Aborting frees the kernels at once, but returns only when every graph that holds one has been destroyed.
        self._aborting = threading.Thread(target=self._group.abort, name="nccl-abort", daemon=True)
        self._once = threading.Lock()
        self._device = device

    def connect(self) -> None:
        self.all_reduce(torch.ones(1, device=self._device), "sum")
        torch.cuda.synchronize()

    def abort(self) -> None:
        if self._once.acquire(blocking=False):
            self._aborting.start()

    def close(self, timeout_s: float) -> None:
        """Call it after the graphs are released."""
        self.abort()
        self._aborting.join(timeout_s)
        if self._aborting.is_alive():
            raise TimeoutError(f"NCCL did not let go of its communicator in {timeout_s:g} s")

    def all_reduce(self, x: Tensor, op: str) -> None:
        self._on_current_stream(self._group.allreduce, [x], _reduce_options(op))

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._on_current_stream(compat.gather_into(self._group), out.view(-1), x.view(-1), compat.AllgatherOptions())

    @staticmethod
    def _on_current_stream(operation: Any, *arguments: Any) -> None:
        arguments[-1].asyncOp = False
        operation(*arguments)
