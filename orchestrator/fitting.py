"""Which bucket, or buckets, serve a call of a given size."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.messages import Axis
from orchestrator_workers.protocol.votes import Findings, Shape

from .config import whole_number

MOST_BUCKETS = 1024
TOO_LARGE = "it is beyond the largest bucket"
UNSAFE_TO_PAD = "padding it would change the result"
_PIECE_S = 0.0005
"""What one more piece of a split call is taken to cost. It also keeps noise in small timings from deciding anything."""


@dataclass(frozen=True)
class Dim:
    """A dimension that varies between calls, and the sizes to capture. `pad` fills what a smaller call leaves empty."""

    name: str
    sizes: Sequence[int]
    pad: float | None = None

    def __post_init__(self) -> None:
        sizes = list(itertools.islice(self.sizes, MOST_BUCKETS + 1)) if isinstance(self.sizes, Iterable) else []
        if not sizes:
            raise UsageError(f"The dimension {self.name!r} needs a list of sizes, such as [1, 8], not {self.sizes!r}.")
        if self.pad is not None and not isinstance(self.pad, Real):
            raise UsageError(f"The padding of {self.name!r} must be a number, not {self.pad!r}.")
        object.__setattr__(self, "sizes", tuple(sorted({whole_number(f"A size of {self.name!r}", n) for n in sizes})))


def buckets_of(dims: Iterable[Dim]) -> tuple[Shape, ...]:
    sizes: dict[str, Sequence[int]] = {}
    for dim in dims:
        if sizes.setdefault(dim.name, dim.sizes) != dim.sizes:
            raise UsageError(f"The dimension {dim.name!r} is given with two different lists of sizes.")
    if math.prod(map(len, sizes.values())) > MOST_BUCKETS:
        raise UsageError(f"These sizes make more than {MOST_BUCKETS} buckets, which is the most that a step may have.")
    return tuple(tuple(zip(sizes, choice, strict=True)) for choice in itertools.product(*sizes.values()))


def sizes_of(
    shapes: Sequence[Sequence[int]], example: Sequence[Sequence[int]], axes: Sequence[Axis]
) -> dict[str, int] | None:
    """The size of each named dimension, or None if the shapes differ from the example's in any other way."""
    expected, sizes = [list(shape) for shape in example], dict[str, int]()
    if list(map(len, shapes)) != list(map(len, example)):
        return None
    for axis in axes:
        expected[axis.tensor][axis.axis] = sizes.setdefault(axis.name, shapes[axis.tensor][axis.axis])
    return sizes if expected == [list(shape) for shape in shapes] else None


@dataclass(frozen=True)
class Fit:
    pieces: tuple[tuple[Shape, int], ...] = ()
    """The bucket of each piece, and how many rows it takes."""
    rows: tuple[str, tuple[int, ...]] | None = None
    """For several pieces: the dimension that they divide, and its axis in each result."""
    miss: str | None = None
    wasteful: bool = False
    """A graph of the exact shape would be clearly faster."""


def fit(sizes: Mapping[str, int], buckets: Mapping[Shape, Findings]) -> Fit:
    if 0 in sizes.values():
        return Fit(miss="it is empty")
    whole = _nearest(sizes, buckets)
    options = [] if isinstance(whole, str) else [(buckets[whole].replay_s, Fit(((whole, 0),)))]
    for rows in {found.rows for found in buckets.values() if found.rows}:
        splittable = {shape: found for shape, found in buckets.items() if found.rows == rows}
        if pieces := _split(sizes, rows[0], buckets, splittable):
            seconds = sum(buckets[shape].replay_s + _PIECE_S for shape, _ in pieces)
            options.append((seconds, Fit(tuple(pieces), rows)))
    if not options:
        return Fit(miss=str(whole))
    seconds, best = min(options, key=lambda option: option[0])
    if isinstance(whole, str):
        return best
    share = math.prod(sizes[name] / size for name, size in whole if name in sizes)
    least = min(found.replay_s for found in buckets.values())
    ideal = max(buckets[whole].replay_s * share, least if len(buckets) > 1 else 0)
    return Fit(best.pieces, best.rows, wasteful=seconds > 1.25 * ideal + 10 * _PIECE_S)


def _nearest(sizes: Mapping[str, int], buckets: Mapping[Shape, Findings]) -> Shape | str:
    """The smallest bucket that holds the call, or why there is none."""
    holding = [shape for shape in buckets if all(sizes.get(name, size) <= size for name, size in shape)]
    if not holding:
        return TOO_LARGE
    shape = min(holding, key=lambda shape: math.prod(size for _, size in shape))
    found = buckets[shape]
    fits = not found.segments or all(sizes.get(name, size) == size or name in found.paddable for name, size in shape)
    return shape if fits else UNSAFE_TO_PAD


def _split(
    sizes: Mapping[str, int], name: str, buckets: Mapping[Shape, Findings], splittable: Mapping[Shape, Findings]
) -> list[tuple[Shape, int]] | None:
    """Whole buckets from the largest down, until padding the rest is cheaper than dividing it further."""

    def piece(rows: int) -> Shape | None:
        shape = _nearest({**sizes, name: rows}, buckets)
        return shape if not isinstance(shape, str) and shape in splittable else None

    def cost(pieces: list[tuple[Shape, int]]) -> float:
        return sum(buckets[shape].replay_s + _PIECE_S for shape, _ in pieces)

    options, taken, left = [], list[tuple[Shape, int]](), sizes[name]
    for size in sorted({dict(shape)[name] for shape in splittable}, reverse=True):
        if size <= left and (shape := piece(size)):
            taken = taken + [(shape, size)] * (left // size)
            left %= size
            if not left or (rest := piece(left)):
                options.append([*taken, (rest, left)] if left and rest else taken)
    return min((pieces for pieces in options if len(pieces) > 1), key=cost, default=None)
