"""Finds the first operator or collective at which the recordings of one bucket differ, and the odd side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator_workers.protocol.operators import Key, comparable
from orchestrator_workers.protocol.votes import END

from .reader import Json

_END: Key = (END.signature, "")
_AROUND = 3


@dataclass
class Side:
    """Those that agree with each other at the first difference."""

    ranks: list[str]
    name: str
    where: str
    code: str
    before: list[str]
    after: list[str]


@dataclass
class Difference:
    kind: str
    number: int
    sides: list[Side]
    """The odd one first, and the most usual last."""


def spell_entry(bucket: Json, entry: Json) -> str:
    given = f"({entry['given']})" if "given" in entry else ""
    return f"{entry['name']}{given}  {bucket['sites'][entry['site']]['where'].rpartition('/')[2]}".rstrip()


def first_difference(buckets: Mapping[tuple[str, ...], Json], kind: str, uneven: bool) -> Difference | None:
    """`buckets` has one file for each set of ranks that are alike. A recording that was cut short counts that far."""
    listed = {ranks: comparable(bucket, kind, uneven) for ranks, bucket in buckets.items()}
    keys = {ranks: [key for key, _ in listed[ranks]] + [_END] * buckets[ranks]["complete"] for ranks in buckets}
    for index in range(max(map(len, keys.values()))):
        camps: dict[Key, list[tuple[str, ...]]] = defaultdict(list)
        for ranks, own in keys.items():
            if index < len(own):
                camps[own[index]].append(ranks)
        if len(camps) > 1:
            break
    else:
        return None

    def weigh(key: Key) -> tuple[tuple[object, ...], Side]:
        ranks = camps[key][0]
        bucket, members = buckets[ranks], [name for group in camps[key] for name in group]
        entries: Sequence[Json] = [bucket[kind][place] for _, place in listed[ranks]]
        site = bucket["sites"][entries[index]["site"]] if key != _END else {}
        before, after = (
            [spell_entry(bucket, entry) for entry in part]
            for part in (entries[max(0, index - _AROUND) : index], entries[index + 1 : index + 1 + _AROUND])
        )
        name = key[0] if key == _END else entries[index]["name"]
        # Between camps of one size, the usual side has finished, or does what the others do too at some point, or
        # follows the sharding plan, or is further down the code: it has passed the line at which the other stopped.
        shared = any(key in keys[other] for rival in camps if rival != key for other in camps[rival])
        usual = len(members), key == _END, shared, site.get("by_plan", False), site.get("lines", [])
        return usual, Side(members, name, site.get("where", ""), site.get("code", ""), before, after)

    sides = [side for _, side in sorted(map(weigh, reversed(camps)), key=lambda pair: pair[0])]
    return Difference(kind.removesuffix("s"), index + 1, sides)


def differences(buckets: Mapping[tuple[str, ...], Json], uneven: bool) -> list[Difference]:
    """The first collective, and the first operator if that is on another line."""
    found: list[Difference] = []
    for kind in ("collectives", "operators"):
        one = first_difference(buckets, kind, uneven)
        if one and not any({s.where for s in one.sides} & {known.sides[0].where} for known in found):
            found.append(one)
    return found
