"""The orders and votes of a capture transaction."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import zip_longest
from typing import Any

from .errors import Fault

Shape = tuple[tuple[str, int], ...]
"""What names a bucket: the size of each of its dimensions."""


def spell(shape: Shape) -> str:
    return ", ".join(f"{name}={size}" for name, size in shape) or "the example's shape"


class Phase(StrEnum):
    REHEARSE = "rehearse"
    WARM_UP = "warm up"
    CAPTURE = "capture"
    VERIFY = "verify"
    COMMIT = "commit"
    ROLL_BACK = "roll back"


@dataclass(frozen=True)
class Plan:
    """How every rank is to run one bucket."""

    mode: str
    """"full", "breakable" or "eager"."""
    optimised: bool = False
    """With the program's fusions and compiled pieces."""
    breaks: frozenset[str] = frozenset()
    """The modules that run eagerly between segments."""


@dataclass(frozen=True)
class Order:
    program: int
    attempt: int
    phase: Phase
    plans: Mapping[Shape, Plan]


@dataclass(frozen=True)
class Objection:
    """One rank's "no" to one bucket."""

    fault: Fault
    breaks: frozenset[str] = frozenset()
    """Modules that would get round the fault by running eagerly."""
    certain: bool = False
    """It follows from the model's code, so the same plan would meet it again."""
    mismatch: bool = False
    """The replica's ranks called different collectives. Seeing every replica, the controller may blame another."""
    marked: bool = False
    """Nothing is wrong: the model marks breaks of its own, and the plan was a full graph."""


@dataclass(frozen=True)
class Collective:
    signature: str
    where: str = field(default="", compare=False)
    by_plan: bool = field(default=False, compare=False, kw_only=True)
    """Sharding added it, and not the model's own code."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _collective, (self.signature, self.where, self.by_plan)


@functools.lru_cache(maxsize=1 << 16)
def _collective(signature: str, where: str, by_plan: bool) -> Collective:
    """Ranks report the same calls. A copy for each would keep the controller's garbage collector busy."""
    return Collective(signature, where, by_plan=by_plan)


END = Collective("the end of the step")
BREAK = "the break "
"""Ranks announce a break like a collective: with this, and then its name."""
BREAK_DIFFERS = "a break differs"


@dataclass(frozen=True)
class Findings:
    """What a rank learnt about one bucket."""

    stateful: bool = False
    reads: frozenset[int] | None = None
    """Which of the model's tensors it uses, by their place among them. None when no recording shows that."""
    writes: frozenset[int] | None = None
    breaks: tuple[str, ...] = ()
    segments: int = 0
    error: float = 0.0
    """The replay's error against eager, relative to the size of the result."""
    replay_s: float = 0.0
    eager_s: float = 0.0
    memory_bytes: int = 0
    paddable: frozenset[str] = frozenset()
    """Dimensions in which a smaller call may be padded up to this bucket."""
    rows: tuple[str, tuple[int, ...]] | None = None
    """A dimension whose rows are independent, and its axis in each result tensor."""


@dataclass(frozen=True)
class Vote:
    rank: str
    attempt: int
    phase: Phase
    objections: Mapping[Shape, Objection] = field(default_factory=dict)
    collectives: Mapping[Shape, tuple[Collective, ...]] = field(default_factory=dict)
    findings: Mapping[Shape, Findings] = field(default_factory=dict)
    unhealthy: Fault | None = None
    """Set when the rank cannot be trusted after a rollback."""
    broken: Fault | None = None
    """Set when its group must be formed again."""


def compare(calls: Mapping[str, Sequence[Collective]]) -> Fault | None:
    """The first place where the ranks' collectives differ, blamed on the odd one out."""
    for number, row in enumerate(zip_longest(*calls.values(), fillvalue=END), 1):
        counts = Counter(row)
        if len(counts) > 1:
            made = dict(zip(calls, row, strict=True))
            # Between equal camps, a rank at a break is likeliest at fault, and one that has finished least. A new call
            # is likelier at fault than one that all have made before, or than one of the sharding plan's.
            earlier = next(iter(calls.values()))[: number - 1]
            weights = {
                c: (counts[c], not c.signature.startswith(BREAK), c == END, c in earlier, c.by_plan) for c in counts
            }
            odd = min(reversed(made), key=lambda rank: weights[made[rank]])
            usual = next(call for call, _ in counts.most_common() if call != made[odd])
            lines = [
                f"{'-' if call == usual else '+'} {rank}: {call.signature}  {call.where}".rstrip()
                for rank, call in made.items()
            ]
            at_break = any(call.signature.startswith(BREAK) for call in (made[odd], usual))
            what = BREAK_DIFFERS if at_break else f"collective {number} differs"
            summary = f"{what} between ranks: {made[odd].signature} against {usual.signature}"
            return Fault(odd, summary, made[odd].where, "\n".join(lines))
    return None
