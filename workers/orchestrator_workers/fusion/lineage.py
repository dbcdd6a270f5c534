"""Tells whether two pieces of code do the same arithmetic on the same tensors, however they are written."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import compat
from ..capture.breaks import Interruption, handled_by
from ..capture.recorder import HOST_READS
from ..capture.tape import convert, leaves, written_by

aten = torch.ops.aten
_SAME_VALUES = (aten._to_copy.default, aten.clone.default)
_EITHER_ORDER = (aten.add.Tensor, aten.mul.Tensor)


def is_layout(op: Any) -> bool:
    """Whether the operator only arranges values, without rounding them."""
    return op.is_view or op in (aten._unsafe_view.default, aten.clone.default)


class Lineage(compat.DispatchMode):
    """Numbers each result by the operator and the operands that made it. Casts, copies and layouts do not count.

    Comparing numbers alone would miss a clamp that the test values never reach, or a scale that starts at a late
    position. Comparing lineage alone would miss another layout, which verification against eager then catches.
    """

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, int] = {}
        self._numbers: dict[str, int] = {}
        self._references: list[compat.StorageWeakRef] = []
        self.escapes = 0
        """How often values have reached Python, or a break has run. What follows may then differ on other values."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        def interrupt(call: Interruption) -> Any:
            self.escapes += 1
            return call.run()

        with self, _Escapes(self), handled_by(interrupt):
            yield

    def of(self, tensor: Tensor) -> tuple[int, int, int]:
        storage = tensor.untyped_storage()
        if (key := compat.storage_key(storage)) not in self._origins:
            self._set(tensor, f"input {key}")
        return self._origins[key], int(tensor.storage_offset()), tensor.numel()

    def _set(self, tensor: Tensor, origin: str | int) -> None:
        storage = tensor.untyped_storage()
        self._references.append(compat.StorageWeakRef(storage))
        number = origin if isinstance(origin, int) else self._numbers.setdefault(origin, len(self._numbers))
        self._origins[compat.storage_key(storage)] = number

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op is torch.ops.orchestrator.attention.default:
            # Writing the same keys twice changes nothing, so the cache keeps its number, and need not be touched.
            result, written = args[0].new_zeros(args[0].shape), []
        else:
            result, written = op(*args, **kwargs), written_by(op, args, kwargs)
        self.escapes += torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        operands = convert(list(args), Tensor, self.of)
        recipe = (
            f"{op}{sorted(map(str, operands)) if op in _EITHER_ORDER else operands}{convert(kwargs, Tensor, self.of)}"
        )
        copied = op in _SAME_VALUES and result.is_floating_point() and operands[0][1] == 0
        for index, tensor in enumerate([*leaves(result), *written]):
            if isinstance(tensor, Tensor):
                self._set(tensor, operands[0][0] if copied else f"{recipe}{index}")
        return result


class _Escapes(TorchFunctionMode):
    def __init__(self, lineage: Lineage) -> None:
        super().__init__()
        self._lineage = lineage

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._lineage.escapes += function in HOST_READS
        return function(*args, **(kwargs or {}))
