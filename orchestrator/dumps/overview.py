"""A run as plain data. `--json` prints it, and the text and the page are drawn from it."""

import re
from collections import defaultdict
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

from .layout import FORMAT, LOG
from .reader import BucketKey, Json, RankDump, Run
from .verdict import findings

_FOLDERS = re.compile(r"\(/.*/")
"""In a break's name. Nodes may keep the code in different ones."""


def overview(run: Run) -> Json:
    found, labels = findings(run), run.buckets
    roles: dict[tuple[str, BucketKey | None], str] = {}
    for role in ("waited", "ranks"):
        for one in (one for one in found if one.problem):
            places = ((name, key) for name in getattr(one, role) for key in (None, *one.buckets))
            roles |= dict.fromkeys(places, "waited" if role == "waited" else "at fault")
    grid = {
        rank.name: {
            label: {"mode": rank.modes.get(key), "role": roles.get((rank.name, key))} for key, label in labels.items()
        }
        for rank in run.ranks
    }
    verdict = [
        {"rank": one.ranks[0], **asdict(one), "buckets": [labels.get(key, key[1]) for key in one.buckets]}
        for one in found
    ]
    return {
        "format": FORMAT,
        "path": str(run.root),
        "run": run.name,
        "other_runs": run.others,
        "ok": not any(one.problem for one in found),
        "findings": verdict,
        "ranks": {rank.name: roles.get((rank.name, None)) for rank in run.ranks}
        | dict.fromkeys(run.missing, "missing"),
        "buckets": _buckets(run),
        "grid": grid,
    }


def _buckets(run: Run) -> Json:
    """The latest attempt at each. Ranks whose segments are alike share a layout."""
    rehearsed = {rank.name: rank.by_bucket("rehearsed") for rank in run.ranks}
    verified = {rank.name: rank.by_bucket("verified") for rank in run.ranks}
    result = {}
    for key, label in run.buckets.items():
        layouts: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        figures = []
        for name, events in rehearsed.items():
            if event := events.get(key):
                breaks = tuple((_FOLDERS.sub("(", made["name"]), made["operators_before"]) for made in event["breaks"])
                layouts[event["mode"], event["collectives"], event["captured_operators"], breaks].append(name)
                figures += [one] if (one := verified[name].get(key)) and one["attempt"] == event["attempt"] else []
        result[label] = {
            name: max((one[name] for one in figures if one[name] is not None), default=None)
            for name in ("error", "memory_bytes", "replay_s", "eager_s")
        } | {"layouts": [_layout(ranks, *layout) for layout, ranks in layouts.items()]}
    return result


def _layout(ranks: list[str], mode: str, collectives: int, operators: int, breaks: list[tuple[str, int]]) -> Json:
    edges = [0, *(before for _, before in breaks), operators]
    segments = [stop - start for start, stop in pairwise(edges)]
    return {
        "ranks": ranks,
        "mode": mode,
        "collectives": collectives,
        "segments": segments,
        "breaks": [name for name, _ in breaks],
    }


def rank_detail(rank: RankDump) -> Json:
    phases: dict[str, float] = defaultdict(float)
    for event in rank.of_kind("end"):
        if "bucket" not in event:
            phases[event["name"]] += event["took_s"]
    events = [event for event in rank.events if event["event"] not in ("begin", "end") or "bucket" not in event]
    shown = [e for e in events if e["event"] not in ("begin", "rehearsed", "verified", "file")]
    return {"name": rank.name, "about": rank.about, "phases_s": phases, "events": shown, "log": str(rank.files[LOG])}


def bucket_detail(run: Run, wanted: str, rank: RankDump | None) -> list[Json]:
    """Each bucket that `wanted` names, as `rank` last rehearsed it, or else the first rank that did."""
    numbered = list(enumerate(run.buckets.items(), 1))
    words = wanted.replace(" ", "")
    chosen = [
        (key, label)
        for number, (key, label) in numbered
        if words in (label.replace(" ", ""), key[1].replace(" ", ""), f"#{number}")
        or words == ",".join(part.partition("=")[2] for part in key[1].split(", "))
    ]
    if not chosen:
        raise UsageError(f"The run has no bucket {wanted!r}. Its buckets are: {'; '.join(run.buckets.values())}.")
    details = []
    for key, label in chosen:
        for one in [rank] if rank else run.ranks:
            if (event := one.by_bucket("rehearsed").get(key)) and (document := one.document(event["file"])):
                kept = (e["file"] for e in one.of_kind("file") if (e["program"], e["bucket"]) == key)
                files = [str(one.files[name]) for name in (event["file"], *kept)]
                details.append({**document, "label": label, "rank": one.name, "files": files})
                break
    return details
