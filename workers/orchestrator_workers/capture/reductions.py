"""Reads from a recording where rows or positions are mixed. No test shows that for all values of an integer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat
from .tape import Tape, Window

_SUMS = {"sum", "nansum", "count_nonzero", "linalg_vector_norm"}
_GREATEST = {"max", "amax", "argmax", "any", "cummax"}
_MOVED_BY_ZERO = {"min", "amin", "argmin", "aminmax", "all", "prod", "median", "mode", "cummin"}
_AVERAGES = {"mean", "var", "std", "var_mean", "std_mean"}
_ALL = _SUMS | _GREATEST | _MOVED_BY_ZERO | _AVERAGES


class Reduction(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    discrete: bool
    """It reduces integers or booleans."""
    of_floats: bool
    """It depends on floating-point inputs, which the padding test can fill with extremes."""

    def mixes_rows(self, rows: int) -> bool:
        kept = math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)
        # With another axis as long as the first, this may well be the average of an ensemble.
        left_to_test = self.of_floats or self.name in _SUMS or (self.name in _AVERAGES and rows in self.shape[1:])
        if (self.discrete or not left_to_test) and 0 in self.axes and self.shape[0] == rows:
            return True
        return math.prod(self.shape) % rows == 0 and (kept % rows != 0 or len(self.axes) == len(self.shape))

    def could_show_padding(self, size: int, rows: bool) -> bool:
        """Sums and averages are left to the test. The greatest along a sequence is how masks and ids are read."""
        if self.of_floats or self.name in _SUMS | _AVERAGES:
            return False
        if rows:
            return self.mixes_rows(size)
        reduced = [axis in self.axes for axis, length in enumerate(self.shape) if length == size]
        return self.name in _MOVED_BY_ZERO and any(reduced) and (self.discrete or all(reduced))


def reductions(tape: Tape, inputs: Sequence[Tensor], results: Sequence[Tensor] | None) -> list[Reduction]:
    """Those that lie between `inputs` and `results`. Without `results`, all that follow from `inputs`."""
    every = {tape.number(tensor) for tensor in inputs}
    floats = {tape.number(tensor) for tensor in inputs if tensor.is_floating_point()}
    found = {}
    for index, op in enumerate(tape.ops):
        function: Any = op.function
        name = function.overloadpacket.__name__ if isinstance(function, compat.OpOverload) else ""
        if name in _ALL and isinstance(source := op.args[0], Window):
            names = [argument.name for argument in compat.schema(function).arguments]
            given = dict(zip(names, op.args, strict=False)) | op.kwargs
            dim, rank = given.get("dim"), len(source.shape)
            if source.storage in every and rank and "other" not in given:
                axes = tuple(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank)))
                discrete = not source.dtype.is_floating_point
                found[index] = Reduction(name, source.shape, axes, discrete, source.storage in floats)
        for derived in (every, floats):
            if op.reads & derived:
                derived |= op.writes
    if results is None or not found:
        return list(found.values())
    needed, used = {tape.number(tensor) for tensor in results}, []
    for index, op in reversed(list(enumerate(tape.ops))):
        if op.writes & needed:
            needed |= op.reads
            used += [found[index]] if index in found else []
    return used
