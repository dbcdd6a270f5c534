"""How ranks are packed into bundles and numbered. No Ray and no I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")
Resources = Mapping[str, float]
_SLACK = 1e-6


def capacity(room: Resources, need: Resources) -> int:
    """How many ranks fit. A fraction of a GPU must come from one card."""

    def of(name: str, each: float) -> int:
        cards, rest = divmod(room.get(name, 0) + _SLACK, 1) if name == "GPU" else (0, room.get(name, 0) + _SLACK)
        return int(cards) * math.floor(1 / each + _SLACK) + math.floor(rest / each)

    return min(of(name, each) for name, each in need.items())


def bundles(
    need: Resources, tp: int, dp: int, free: Iterable[Resources], totals: Iterable[Resources]
) -> list[Resources]:
    """One bundle for each replica that a node can hold whole, and one for each rank of the others."""
    whole = {name: round(each * tp, 4) for name, each in need.items()}
    fits = [capacity(room, need) for room in free]
    if capacity(whole, need) < tp or any(amount > 1 and amount % 1 for amount in whole.values()):
        count = 0  # Ray has no such bundle.
    elif sum(fits) >= tp * dp:
        count = min(dp, sum(ranks // tp for ranks in fits))
    else:  # Room must come first. Nodes that join are likely to be like those that are there.
        count = dp if any(capacity(room, need) >= tp for room in totals) else 0
    return [whole] * count + [need] * (tp * (dp - count))


def arrange(places: Iterable[T], node_of: Callable[[T], str], tp: int) -> list[T]:
    """In rank order: first the replicas that one node holds, then the rest, over as few nodes as can be."""
    by_node = defaultdict(list)
    for place in places:
        by_node[node_of(place)].append(place)
    whole = [place for own in by_node.values() for place in own[: len(own) - len(own) % tp]]
    rests = sorted((own[len(own) - len(own) % tp :] for own in by_node.values()), key=len, reverse=True)
    return whole + [place for rest in rests for place in rest]


def spell(resources: Resources, names: Iterable[str]) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in names)
