"""What differs between two runs."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from .divergence import differences
from .reader import Json, RankDump, Run

_FACTS = ("model", "fingerprint", "versions", "device", "settings", "environment", "shards")
_ALWAYS_NEW = ("settings.debug_dump_path",)


def _facts(rank: RankDump) -> Json:
    facts: Json = {}
    for section in _FACTS:
        value = rank.about.get(section, {})
        facts |= {f"{section}.{k}": item for k, item in value.items()} if isinstance(value, dict) else {section: value}
    return facts


def _changes(first: Run, second: Run, one: RankDump, other: RankDump) -> Iterator[tuple[str, Any, Any]]:
    facts = _facts(one), _facts(other)
    for name in facts[0] | facts[1]:
        if name not in _ALWAYS_NEW:
            yield name, facts[0].get(name), facts[1].get(name)
    for key, label in (first.buckets | second.buckets).items():
        yield f"mode of {label}", one.modes.get(key), other.modes.get(key)


def compare(first: Run, second: Run) -> Json:
    """Ranks are paired by their place in the grid, and buckets by program and shape."""
    theirs = {(rank.replica, rank.tp_rank): rank for rank in second.ranks}
    pairs = [(rank, theirs[place]) for rank in first.ranks if (place := (rank.replica, rank.tp_rank)) in theirs]
    changes: dict[str, Json] = {}
    diverged: dict[object, Json] = {}
    if (counts := (len(first.ranks), len(second.ranks)))[0] != counts[1]:
        changes["ranks"] = {"what": "ranks", "first": counts[0], "second": counts[1], "ranks": []}
    for one, other in pairs:
        for what, before, after in _changes(first, second, one, other):
            if before != after:
                row = {"what": what, "first": before, "second": after, "ranks": []}
                changes.setdefault(repr((what, before, after)), row)["ranks"].append(one.name)
        later = other.by_bucket("rehearsed")
        for key, event in one.by_bucket("rehearsed").items():
            if key not in later or event["digests"] == later[key]["digests"]:
                continue
            if (known := (key, *event["digests"], *later[key]["digests"])) not in diverged:
                files = one.document(event["file"]), other.document(later[key]["file"])
                found = _operators(files, uneven=one.about.get("shards") != other.about.get("shards"))
                diverged[known] = {"bucket": first.buckets[key], "ranks": [], "differences": found}
            diverged[known]["ranks"].append(one.name)
    return {"changes": list(changes.values()), "graphs": [one for one in diverged.values() if one["differences"]]}


def _operators(files: tuple[Json | None, Json | None], uneven: bool) -> list[Json]:
    """The source may have been edited between the runs, so a line counts by its text and not by its number."""
    named: dict[tuple[str, ...], Json] = {}
    for name, file in zip(("first run", "second run"), files, strict=True):
        if file is None:
            return []
        named[name,] = file | {"sites": [site | {"same_as": site["code"]} for site in file["sites"]]}
    return [asdict(one) for one in differences(named, uneven)]
