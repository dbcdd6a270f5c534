"""Decides whether two results are the same, up to a multiple of eager's own rounding error."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..parallel.group import Group
from .tape import is_dense, leaves

TOLERANCE = 4
"""How many times eager's own rounding error a result may be off."""

_SUMS: tuple[str, ...] = (
    "mm",
    "mv",
    "dot",
    "convolution",
    "attention",
    "softmax",
    "norm",
    "sum",
    "mean",
    "rnn",
    "transformer",
)
_SUMS += ("linear", "matmul", "conv", "lstm", "gru")  # In inference mode these arrive whole.


def _last_place(tensor: Tensor, convolution: bool = False) -> float:
    """How far adding in another order moves a result. Narrow types are summed in float32 and rounded once."""
    tf32 = convolution or torch.get_float32_matmul_precision() != "highest"
    if tf32 and tensor.dtype == torch.float32 and tensor.is_cuda:
        return 2**-10
    return torch.finfo(tensor.dtype).eps * (16 if tensor.dtype.itemsize >= 4 else 1)


def distance(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The error of the worst row, relative to that row's size or, if larger, a typical row's."""
    if len(results) != len(expected):
        return math.inf
    return max(map(_distance, results, expected), default=0.0)


def _distance(result: Tensor, expected: Tensor) -> float:
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if torch.equal(result, expected):
        return 0.0
    if result.is_complex():
        return _distance(torch.view_as_real(result), torch.view_as_real(expected))
    if not result.is_floating_point():
        return math.inf
    # Masks hold huge values, which would hide every other difference.
    ordinary = expected.abs() < torch.finfo(expected.dtype).max / 4
    if not (ordinary | (result == expected) | (result.isnan() & expected.isnan())).all():
        return math.inf
    wide = torch.promote_types(expected.dtype, torch.float32)
    sizes = torch.atleast_1d(expected.to(wide).where(ordinary, 0)).norm(dim=-1)
    errors = torch.atleast_1d((result.to(wide) - expected).where(ordinary, 0)).norm(dim=-1)
    floor = sizes.square().mean().sqrt().clamp(min=torch.finfo(wide).tiny)
    return float((errors / sizes.maximum(floor)).nan_to_num(math.inf, math.inf).max())


class Jitter(compat.DispatchMode):
    """Moves the result of every sum by up to a unit in the last place, as another kernel might."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        first: Any = next(iter(leaves(result)), None)
        if is_dense(first) and any(word in name for word in _SUMS) and first.is_floating_point():
            if first.device not in self._generators:
                self._generators[first.device] = torch.Generator(first.device).manual_seed(0)
            noise = torch.rand(first.shape, generator=self._generators[first.device], device=first.device)
            size = _last_place(first, convolution="convolution" in name or "rnn" in name)
            first.copy_(first + first * noise.sub_(0.5).mul_(2 * size))
        return result


class Judge:
    """Measures the rounding error only when a result is not plainly close, since that takes another eager run."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.tolerance = 0.0

    def accepts(self, error: float, expected: Sequence[Tensor], rerun: Callable[[], Sequence[Tensor]]) -> bool:
        """Every rank of the replica gets the same verdict. `rerun` must give `expected` again."""
        floats = [tensor for tensor in expected if tensor.is_floating_point() or tensor.is_complex()]
        self.tolerance = max(self.tolerance, TOLERANCE * min(map(_last_place, floats), default=0))
        if self._group.everyone(error <= self.tolerance):
            return True
        if not self._group.everyone(math.isfinite(error)):
            return False
        with Jitter():
            jittered = rerun()
        noises = [_distance(one, other) for one, other in zip(jittered, expected, strict=False)]
        noise = max(filter(math.isfinite, noises), default=0)
        self.tolerance = max(self.tolerance, min(TOLERANCE * noise, 0.5))
        return self._group.everyone(error <= self.tolerance)
