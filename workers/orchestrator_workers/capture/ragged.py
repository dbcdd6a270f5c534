"""Follows tensors whose shape depends on values. Comparing the shapes of a few runs would miss them by chance."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .. import compat
from .recorder import shape_depends_on_values
from .tape import is_dense, leaves


class Ragged(compat.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._lengths: WeakKeyDictionary[UntypedStorage, set[int]] = WeakKeyDictionary()

    def lengths(self, value: Any) -> set[int]:
        """The sizes in this tensor's shape that came from counting values."""
        return self._lengths.get(value.untyped_storage(), set()).intersection(value.shape) if is_dense(value) else set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [value for value in leaves(args) if isinstance(value, Tensor) and not value.is_nested]
        inherited = set().union(*map(self.lengths, given))
        counts = isinstance(op, compat.OpOverload) and shape_depends_on_values(
            op, args, kwargs or {}, torch.device("cpu")
        )
        fixed = {size for value in given for size in value.shape if size not in self.lengths(value)}
        for value in leaves(result) if counts or inherited else ():
            if is_dense(value) and not op.is_view:
                # A size that a fixed argument has too may be that one, so it is not held against the result.
                self._lengths[value.untyped_storage()] = set(value.shape[:1] if counts else inherited) - fixed - {1}
        return result
