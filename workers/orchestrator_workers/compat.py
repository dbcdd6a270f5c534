"""Every private torch call, and every difference between the torch versions that we support."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, _create_work_from_future  # type: ignore[attr-defined]
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["AllgatherOptions", "DispatchMode", "OpOverload", "StorageWeakRef"]

MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The frame of this code has the called module as its `self`."""


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saying no saves importing the compiler, which takes a second."""
        return False


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def schema(op: OpOverload) -> Any:
    return op._schema


def storage_key(storage: torch.UntypedStorage) -> int:
    """Unique for as long as a `StorageWeakRef` to the storage exists."""
    return storage._cdata


def revive(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without owning it: the allocator may hand it to someone else."""
    storage = tensor.untyped_storage()
    loan = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(loan, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def forget_cublas_workspaces() -> None:
    """A workspace made during a capture lies in that graph's pool, so no other graph or eager call may reuse it."""
    torch._C._cuda_clearCublasWorkspaces()


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Undo what an invalidated capture leaves in the allocator."""
    with contextlib.suppress(RuntimeError):  # From 2.13 on, torch has done this itself.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    if torch.__version__ < "2.14":  # Later, resetting the graph releases the pool.
        torch._C._cuda_releasePool(device.index, pool)


def finished_work(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._timeout = [kind.create_device(hostname=address)], timeout
    return kind(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def gather_into(backend: Any) -> Any:
    return getattr(backend, "all_gather_single", None) or backend._allgather_base
