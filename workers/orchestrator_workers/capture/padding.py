"""Tests whether a bucket may serve smaller calls, and learns the sizes to cut its results back to."""

import bisect
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..protocol import tree
from .bounds import CheckedIndices
from .branches import Branches
from .breaks import Interruption, handled_by
from .bucket import Bucket, Padding, SizeRule
from .reductions import Reduction
from .runner import Observation, Runner
from .verification import distance

_EVERY_SIZE_S = 0.02
_MOST_SIZES = 64
_Shapes = list[list[tuple[int, ...]]]


class PaddingStudy:
    """Every decision here is one that the replica's ranks share, since each run holds collectives."""

    def __init__(self, runner: Runner, bucket: Bucket, reductions: Sequence[Reduction]) -> None:
        # State mostly starts as zeros, which would hide what padded rows do to it.
        self._runner, self._bucket, self._group = replace(runner, state_offset=0.25), bucket, runner.group
        self._axes, self._top = runner.program.axes, dict(bucket.shape)
        self._values = runner.program.probe(bucket.shape, permute=False)
        self._known: dict[tuple[int, ...], _Shapes | None] = {}
        self._fastest_s = math.inf
        self._reductions, self._branches = reductions, Branches(self._top)
        self._rows = next((axis.name for axis in self._axes if axis.axis == 0), None)
        # Cutting a call short can leave its indices pointing past the end, which a GPU would not survive.
        indexed = any(value.dtype in (torch.int32, torch.int64) for value in self._values)
        self._careful = CheckedIndices if indexed and runner.device.type == "cuda" else nullcontext

    def paddable(self) -> frozenset[str]:
        """The dimensions that pad safely, alone and together. The bucket is left with their rules."""
        self._eager({}, self._branches)
        top = self._shapes({})
        if top is None:
            return frozenset()
        shapes = [shape for part in top for shape in part]
        accepted = Padding(shapes, list(map(len, top)))
        for name, size in self._top.items():
            below = [dict(other)[name] for other in self._runner.program.buckets if dict(other)[name] < size]
            sizes = range(max(below, default=0) + 1, size)
            rows = name == self._rows
            if sizes and not self._group.everyone(not any(r.could_show_padding(size, rows) for r in self._reductions)):
                continue
            # Eager may refuse the smallest sizes, and then so must we.
            if sizes and self._shapes({name: sizes[0]}) is None:
                sizes = sizes[bisect.bisect(sizes, False, key=lambda n: self._shapes({name: n}) is not None) :]
            rules = self._fit(name, sizes) if sizes else {}
            if rules is None or not self._group.everyone(not rules.keys() & accepted.rules.keys()):
                continue
            least = accepted.least | {name: sizes[0] if sizes else size}
            self._bucket.pad_by(Padding(shapes, accepted.counts, accepted.rules | rules, least))
            samples = [{name: n} for n in _spread(sizes)] + ([least] if sizes and len(least) > 1 else [])
            if sizes and not (self._could_show(name) and all(map(self._survives, samples))):
                continue
            # Python may branch on any one size. Where runs cost little, none is left to chance.
            rest = [n for n in sizes if {name: n} not in samples]
            if not self._group.everyone(len(rest) * self._fastest_s < _EVERY_SIZE_S and len(rest) <= _MOST_SIZES):
                rest = self._of_any_rank(self._branches.edges(name, sizes) & set(rest))
            if len(rest) <= _MOST_SIZES and all(self._survives({name: n}, poisoned=False) for n in rest):
                accepted = self._bucket.padding
        self._bucket.pad_by(accepted)
        return frozenset(accepted.least)

    def independent_rows(self) -> tuple[str, tuple[int, ...]] | None:
        """The dimension along which a call may be cut into several, and its axis in each result."""
        name, program = self._rows, self._runner.program
        if name is None or not self._group.everyone(not self._bucket.stateful and not self._bucket.written_inputs):
            return None
        size = self._top[name]
        program.mixes_rows |= any(reduction.mixes_rows(size) for reduction in self._reductions)
        if not self._group.everyone(not program.mixes_rows):
            return None
        # Two buckets' worth of different rows in one eager call, against one replay for each.
        halves = [self._values, program.probe(self._bucket.shape)]
        along = {axis.tensor: axis.axis for axis in self._axes if axis.name == name}
        halves[1] = [
            value.flip(along[i]) * (-1 if value.is_floating_point() and value.min() < 0 else 1)
            if i in along and value.dtype != torch.bool
            else halves[0][i]
            for i, value in enumerate(halves[1])
        ]
        # Integer rows may all be alike, as a batch's time steps are. A row of padding differs, and is known to be safe.
        marked = not all(self._values[i].is_floating_point() for i in along)
        marked = marked and self._bucket.padding.least.get(name, size) < size
        for mark in (axis for axis in self._axes if marked and axis.name == name):
            halves[1][mark.tensor] = halves[1][mark.tensor].clone()
            halves[1][mark.tensor].narrow(mark.axis, 0, 1).fill_(mark.pad or 0)
        joined = [
            torch.cat(pair, along[i]) if i in along else pair[0] for i, pair in enumerate(zip(*halves, strict=True))
        ]
        # A comparison that also follows the doubled size is about the rows, and not about an axis that is as long.
        suspects, doubled = self._branches.beyond(name, size), Branches({name: 2 * size})
        watched = not self._group.everyone(not suspects)
        with self._careful():
            expected = self._group.attempt(lambda: self._run(joined, doubled if watched else None))
        alike = self._group.everyone(not suspects & doubled.beyond(name, size))
        if expected is None or not alike or not self._could_show(name):
            return None
        parts = self._group.attempt(lambda: [self._replayed(half, 0) for half in halves])
        if parts is None:
            return None
        axes = [
            [axis for axis in range(part.ndim) if (part.shape[axis], whole.shape[axis]) == (size, 2 * size)]
            for part, whole in zip(parts[0].results, expected.results, strict=False)
            if part.ndim == whole.ndim
        ]
        if not self._group.everyone(len(axes) == len(expected.results) and all(len(found) == 1 for found in axes)):
            return None
        results = [
            torch.cat(pair, axis) for *pair, (axis,) in zip(parts[0].results, parts[1].results, axes, strict=True)
        ]
        for result, whole, (axis,) in zip(results, expected.results, axes, strict=True) if marked else ():
            if result.shape == whole.shape:  # What a row of padding gives is of no account.
                result.narrow(axis, size, 1).copy_(whole.narrow(axis, size, 1))
        agrees, _ = self._runner.compare(Observation(parts[0].spec, results, []), expected, joined)
        program.mixes_rows |= not agrees
        return (name, tuple(axis for (axis,) in axes)) if agrees else None

    def _of_any_rank(self, sizes: set[int]) -> list[int]:
        shared: list[int] = []
        while len(shared) <= _MOST_SIZES and (size := self._group.least(min(sizes, default=math.inf))) < math.inf:
            shared.append(int(size))
            sizes = sizes - {size}
        return shared

    def _run(self, values: Sequence[Tensor], branches: Branches | None) -> Observation:
        program = self._runner.program
        modules = program.modules.values()
        code = [program.root, *modules, *(value for module in modules for value in vars(module).values())]
        return self._runner.eager(values, branches.watching(code) if branches else None)

    def _could_show(self, name: str) -> bool:
        """Real values that all equal the padding would pass any test."""
        axes = [axis for axis in self._axes if axis.name == name]
        return any((self._values[axis.tensor] != (axis.pad or 0)).any() for axis in axes)

    def _cut(self, real: Mapping[str, int]) -> list[Tensor]:
        values = list(self._values)
        for axis in self._axes:
            values[axis.tensor] = values[axis.tensor].narrow(axis.axis, 0, real.get(axis.name, self._top[axis.name]))
        return [value.contiguous() for value in values]

    def _eager(self, real: Mapping[str, int], branches: Branches | None = None) -> Observation | None:
        breaks: _Shapes = []

        def run() -> Observation:
            with _noting_breaks(breaks), self._careful():
                return self._run(self._cut(real), branches)

        seen = self._group.attempt(run)
        if seen is None and branches:  # The model may insist on plain integers.
            return self._eager(real)
        self._fastest_s = min(self._fastest_s, seen.seconds if seen else math.inf)
        self._known[self._key(real)] = [_shapes_in(seen.results), *breaks] if seen else None
        return seen

    def _key(self, real: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(real.get(name, size) for name, size in self._top.items())

    def _shapes(self, real: Mapping[str, int]) -> _Shapes | None:
        if self._key(real) not in self._known:
            self._eager(real)
        return self._known[self._key(real)]

    def _fit(self, name: str, sizes: range) -> dict[tuple[int, int], SizeRule] | None:
        top = self._top[name]

        def axes_at(size: int) -> dict[tuple[int, int], int]:
            shapes = (shape for part in self._shapes({name: size}) or () for shape in part)
            return {(tensor, axis): length for tensor, shape in enumerate(shapes) for axis, length in enumerate(shape)}

        def edge(key: tuple[int, int], start: int) -> int:
            """The smallest size at which the axis is still as long as at `start`."""

            def same(size: int) -> bool:
                return self._group.everyone(axes_at(size).get(key) == axes_at(start).get(key))

            if start == sizes[0] or not same(start - 1):
                return start
            return sizes[0] + bisect.bisect(range(sizes[0], start), False, key=same)

        full, smallest = axes_at(top), axes_at(sizes[0])
        moving = [key for key in full if smallest.get(key) != full[key]]
        if not self._group.everyone(full.keys() == smallest.keys() and self._group.least(len(moving)) == len(moving)):
            return None
        rules = {}
        for key in moving:
            first = edge(key, top)
            period = first - edge(key, first - 1)
            rules[key] = SizeRule(name, first, period, full[key] - axes_at(first - 1).get(key, 0))
        return rules

    def _survives(self, real: Mapping[str, int], poisoned: bool = True) -> bool:
        """Whether the real rows come out as in eager, whatever the padding of floats holds."""
        expected, values = self._eager(real), self._cut(real)
        predicted = [list(map(tuple, part)) for part in self._bucket.padding.real_shapes({**self._top, **real})]
        if not self._group.everyone(predicted == self._known[self._key(real)]) or expected is None:
            return False
        floats = [self._values[a.tensor] for a in self._axes if a.name in real and a.pad is None]
        # Large, but not so large that the model's own arithmetic overflows.
        large = min((torch.finfo(v.dtype).max ** 0.5 / 4 for v in floats if v.is_floating_point()), default=0)
        if poisoned and self._careful is CheckedIndices and not self._takes_padded(values):
            return False
        poisons = [0, min(large, 1e4), -min(large, 1e4)] if large and poisoned else [0]
        runs = self._group.attempt(lambda: [self._replayed(values, poison) for poison in poisons])
        if runs is None:
            return False
        if not all(self._runner.compare(run, expected, values)[0] for run in runs):
            # Integer rows are only ever permuted, so the test for splitting cannot see a statistic of them.
            self._runner.program.mixes_rows |= real.keys() == {self._rows}
            return False
        # The same kernels on the same real values give the same bits. That shows a leak too small for any tolerance,
        # unless the step does not even repeat itself.
        if self._group.everyone(all(distance(run.tensors, runs[0].tensors) == 0 for run in runs[1:])):
            return True
        return not self._group.everyone(distance(self._replayed(values, 0).tensors, runs[0].tensors) == 0)

    def _takes_padded(self, values: Sequence[Tensor]) -> bool:
        """A length of zero, less one, is a bad index. Eager can be asked about that safely, and a replay cannot."""
        self._bucket.fill(values)
        with self._careful():
            return self._group.attempt(lambda: self._runner.eager(self._bucket.inputs)) is not None

    def _replayed(self, values: Sequence[Tensor], poison: float) -> Observation:
        bucket = self._bucket
        return self._runner.observe(lambda inputs: tree.unflatten(bucket.spec, bucket.call(inputs, poison)), values)


def own_padding(runner: Runner) -> Padding:
    """For a client that pads for itself: the axes of its breaks' tensors that are a multiple of its one dimension."""
    ((name, size),) = runner.shape

    def parts_at(size: int) -> _Shapes:
        parts: _Shapes = [[]]
        other = replace(runner, shape=((name, size),))
        with _noting_breaks(parts):
            other.observe(other.call, runner.program.example(other.shape))
        return parts

    if size == 1:
        return Padding()
    parts = parts_at(size)
    shapes, smaller = ([shape for part in found for shape in part] for found in (parts, parts_at(size - 1)))
    rules = {
        (tensor, axis): SizeRule(name, size, 1, length - less)
        for tensor, pair in enumerate(zip(shapes, smaller, strict=True))
        for axis, (length, less) in enumerate(zip(*pair, strict=True))
        if length and length == (length - less) * size
    }
    return Padding(shapes, list(map(len, parts)), rules)


def _noting_breaks(parts: _Shapes) -> AbstractContextManager[None]:
    def interrupt(call: Interruption) -> Any:
        parts.append(_shapes_in((call.args, call.kwargs)))
        result = call.run()
        parts.append(_shapes_in(None if call.discarded else result))
        return result

    return handled_by(interrupt)


def _shapes_in(value: Any) -> list[tuple[int, ...]]:
    return [tuple(map(int, tensor.shape)) for tensor in tree.flatten(value)[1]]


def _spread(sizes: range) -> list[int]:
    return sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]}) if sizes else []
