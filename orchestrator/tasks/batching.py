"""Sorts texts into batches that fill an encoder's buckets."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Sizes:
    """In tokens, padding included."""

    full: int
    """A batch that keeps the device busy."""
    small: int
    """One that takes little longer than the shortest text alone."""
    up_front: int
    """Longer lengths are captured when a text first needs them."""
    steps: int
    """Lengths from one power of two up to the next. More of them waste less on padding, and take longer to capture."""


CPU = Sizes(full=384, small=16, up_front=256, steps=4)
GPU = Sizes(full=8192, small=512, up_front=512, steps=2)


class Batch(NamedTuple, Generic[T]):
    rows: int
    length: int
    items: Sequence[T]


def bucket_rows(limit: int, sizes: Sizes) -> dict[int, list[int]]:
    """The batch sizes for each length."""
    powers = [2**exponent for exponent in range(4, limit.bit_length())]
    between = {n for power in powers for n in range(power, min(2 * power, limit), max(8, power // sizes.steps))}
    lengths = sorted({*between, limit})
    rows = {length: {max(1, sizes.full // length)} for length in lengths}
    for length in {*powers, limit}:
        rows[length].add(max(1, sizes.small // length))
    return {length: sorted(counts) for length, counts in rows.items()}


class Batcher(Generic[T]):
    """Items wait with those of their own length, so batches can start before the last text has been tokenised."""

    def __init__(self, rows: dict[int, list[int]], sizes: Sizes) -> None:
        self._rows, self._lengths, self._overhead = rows, sorted(rows), sizes.small
        self._waiting: dict[int, list[tuple[int, T]]] = defaultdict(list)

    def add(self, item: T, tokens: int) -> Batch[T] | None:
        """The batch that this item fills, if it fills one."""
        length = self._lengths[bisect.bisect_left(self._lengths, tokens)]
        waiting = self._waiting[length]
        waiting.append((tokens, item))
        if len(waiting) < self._rows[length][-1]:
            return None
        return Batch(len(waiting), length, [item for _, item in self._waiting.pop(length)])

    def rest(self) -> Iterator[Batch[T]]:
        """From the longest item down, each time in the bucket that wastes the smallest share."""
        left = sorted((entry for waiting in self._waiting.values() for entry in waiting), key=lambda entry: -entry[0])
        self._waiting.clear()

        def useful_share(bucket: tuple[int, int]) -> float:
            return sum(tokens for tokens, _ in left[: bucket[0]]) / (bucket[0] * bucket[1] + self._overhead)

        while left:
            holding = [
                (rows, length) for length in self._lengths if length >= left[0][0] for rows in self._rows[length]
            ]
            rows, length = max(holding, key=useful_share)
            yield Batch(rows, length, [item for _, item in left[:rows]])
            del left[:rows]
