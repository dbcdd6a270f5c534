"""Checks indices on the host. The engine makes inputs of its own, and on a GPU one bad index ends the whole process."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import compat

_ALONG_AN_AXIS = ("gather", "index_select", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce")


def check_indices(op: Any, args: Any) -> None:
    """Raises `IndexError` where the operator would trip a device-side assertion."""
    for index, least, size in _indices(op.overloadpacket.__name__.rstrip("_"), args) if op.namespace == "aten" else ():
        if not index.is_floating_point() and not ((index >= least) & (index < size)).all():
            raise IndexError(f"an index of {op.overloadpacket.__name__} is out of range for size {size}")


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int, int]]:
    if name == "embedding":
        yield args[1], 0, len(args[0])
    elif name in _ALONG_AN_AXIS and args[0].ndim:
        yield args[2], 0, args[0].shape[args[1]]
    elif name in ("index", "index_put"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and axis < args[0].ndim:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1


class CheckedIndices(compat.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_indices(op, args)
        return op(*args, **(kwargs or {}))
