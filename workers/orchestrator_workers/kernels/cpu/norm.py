"""RMS normalisation."""

import math
from typing import NamedTuple

from torch import Tensor

from .language import Pointer, routine, spread
from .launch import Bound, bind, require_sizes
from .memory import copy, load, store
from .target import LANES
from .vectors import total


class Norm(NamedTuple):
    out: Pointer
    x: Pointer
    weight: Pointer
    rows: int
    width: int
    eps: float


@routine
def normalise(to: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    """Normalise one row, or just copy it if there is no `weight`."""
    if not weight:
        copy(to, x, width)
        return
    squares = spread(0.0)
    for i in range(0, width, LANES):
        values = load(x + i, width - i)
        squares += values * values
    scale = 1 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, LANES):
        store(to + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i)


@routine
def normalise_rows(job: Norm, thread: int, threads: int) -> None:
    for row in range(job.rows * thread // threads, job.rows * (thread + 1) // threads):
        normalise(job.out + row * job.width, job.x + row * job.width, job.weight, job.width, job.eps)


def bind_rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> Bound:
    width = x.shape[-1]
    require_sizes(out=(out, x.numel()), weight=(weight, width))
    job = Norm(out, x, weight, math.prod(x.shape[:-1]), width, float(eps))
    return bind(normalise_rows, job, x.numel())
