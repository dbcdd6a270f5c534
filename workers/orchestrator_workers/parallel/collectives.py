"""Shows the process's `Group` to torch: as operators that a recording sees, and as the default process group."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..protocol.errors import UsageError
from ..protocol.grid import Rank
from .backends import OPERATIONS
from .group import Group

_BACKEND = "orchestrator"
_group: Group | None = None
rank_was_asked = False
"""Whether the model's code has called `current_rank`."""


@dataclass(frozen=True)
class CurrentRank(Rank):
    tp_group: Any = None
    """A `torch.distributed` group of this replica's ranks. It is also the default group."""


def current_rank() -> CurrentRank:
    """Inside a rank: its name, its place in the grid and its tensor-parallel group."""
    global rank_was_asked
    rank_was_asked = True
    return CurrentRank(**asdict(group().rank), tp_group=dist.group.WORLD)


def group() -> Group:
    if _group is None:
        raise UsageError("This process is not a rank: current_rank() works only in code that an Orchestrator runs.")
    return _group


def install(own: Group) -> None:
    global _group
    _group = own
    dist.Backend.register_backend(
        _BACKEND, lambda _, rank, size, __: _ProcessGroup(rank, size), devices=["cpu", "cuda"]
    )
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=own.rank.tp_rank, world_size=own.size)


_library = torch.library.Library("orchestrator", "FRAGMENT")
_library.define("all_reduce(Tensor(a!) x, str op) -> ()")
_library.define("all_gather(Tensor x, str purpose) -> Tensor")
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.orchestrator.all_reduce.default: lambda x, op: group().all_reduce(x, op),
    torch.ops.orchestrator.all_gather.default: lambda x, purpose: group().all_gather(x, purpose),
}
"""A CPU replay calls these directly: the dispatcher would cost more than a small collective does."""
for _operator, _function in IMPLEMENTATIONS.items():
    _library.impl(_operator, _function, "CompositeExplicitAutograd")
torch.library.register_fake("orchestrator::all_reduce", lambda x, op: None, lib=_library)
torch.library.register_fake(
    "orchestrator::all_gather", lambda x, purpose: x.new_empty(group().size, *x.shape), lib=_library
)


def all_reduce(x: Tensor, op: str = "sum") -> Tensor:
    torch.ops.orchestrator.all_reduce(x, op)
    return x


def all_gather(x: Tensor, purpose: str = "all_gather") -> Tensor:
    return torch.ops.orchestrator.all_gather(x, purpose)


class _ProcessGroup(dist.ProcessGroup):
    """`torch.distributed`'s collectives, spelled with our two. Each has finished, or is on the stream, on return."""

    _name = ""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]

    def rank(self) -> int:
        return current_rank().tp_rank

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    group_name = property(getGroupName)  # type: ignore[assignment]
    _set_group_name = setGroupName

    def _reduce(self, x: Tensor, options: Any) -> Tensor:
        op = getattr(options, "reduceOp", dist.ReduceOp.SUM)
        if op == dist.ReduceOp.AVG:
            return all_reduce(x).div_(self.size())
        names = [name for name, known in OPERATIONS.items() if op == known]
        if not names:
            raise UsageError("Ranks can reduce with SUM, AVG, MAX, MIN and PRODUCT, and nothing else.")
        return all_reduce(x, names[0])

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        return compat.finished_work([self._reduce(x, opts) for x in tensors])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for targets, x in zip(outputs, inputs, strict=True):
            for target, part in zip(targets, all_gather(x), strict=True):
                target.copy_(part)
        return compat.finished_work(outputs[0])

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.allgather_into_tensor_coalesced([out], [x])

    def allgather_into_tensor_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        pairs = zip(outputs, inputs, strict=True)
        return compat.finished_work([out.copy_(all_gather(x).view(out.shape)) for out, x in pairs])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        root = opts.rootRank
        return compat.finished_work([x.copy_(all_gather(x, f"broadcast(from {root})")[root]) for x in tensors])

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_tensor_coalesced([out], [x], opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_tensor_coalesced(outputs, [torch.stack(parts) for parts in inputs], opts)

    def reduce_scatter_tensor_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for out, x in zip(outputs, inputs, strict=True):
            out.copy_(self._reduce(x.clone(), opts).reshape(self.size(), *out.shape)[self.rank()])
        return compat.finished_work(outputs)

    def all_to_all_single(self, out: Tensor, x: Tensor, taken: list[int], given: list[int], opts: Any = None) -> Any:  # type: ignore[override]
        if len({*taken, *given}) > 1:
            raise UsageError("Ranks support all_to_all_single with equal splits only.")
        parts = all_gather(x, "all_to_all").view(self.size(), self.size(), -1)
        return compat.finished_work([out.copy_(parts[:, self.rank()].reshape(out.shape))])

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        return compat.finished_work([all_gather(torch.zeros(1, device=group().place.device), "barrier")])

    def _unsupported(self, *arguments: Any, **options: Any) -> Any:
        raise UsageError(
            "Ranks support all_reduce, all_gather, broadcast, reduce_scatter, all_to_all_single and barrier, "
            "but not this collective."
        )

    # The same collectives under the names that other torch versions call.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allreduce_coalesced = allreduce  # type: ignore[assignment]
    all_gather_single_coalesced = allgather_into_tensor_coalesced  # type: ignore[assignment]
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced  # type: ignore[assignment]
    send = recv = reduce = gather = scatter = alltoall = _unsupported  # type: ignore[assignment]
