"""Reads a dump. What is damaged or missing is noted, and the rest is still read."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.records import ABOUT

from .layout import EVENTS, FORMAT, Files, rank_folder, runs_in

Json = dict[str, Any]
BucketKey = tuple[int, str]
"""A program's number, and one of its shapes in words."""

_RANK = re.compile(r"rank_(\d{1,6})(?:_dp_(\d{1,6}))?")
_MOST_RANKS = 1024
_CONTEXT = ("name", "program", "attempt", "bucket")
_ENDINGS = ("died", "stuck", "stopped")


@dataclass
class Span:
    context: Json
    depth: int
    start: float
    end: float
    finished: bool = False


def _place(name: str) -> tuple[int, int]:
    found = _RANK.fullmatch(name)
    return (int(found[2] or 0), int(found[1])) if found else (0, 0)


def _parse(data: bytes, path: Path) -> Json | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict) and value.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UsageError(f"{path} has format {value['format']!r}, and this release reads up to {FORMAT}. Upgrade it.")
    return value if isinstance(value, dict) else None


class RankDump:
    def __init__(self, files: Files) -> None:
        self.files, self.name = files, files.folder.name
        self.replica, self.tp_rank = _place(self.name)
        self.damage: list[str] = []
        self.about = self.document(ABOUT) or {}
        self.events = list(self._read_events())
        self.spans: list[Span] = []
        self.open_spans = self._pair_spans()
        """What it was doing when its record ends."""

    def document(self, name: str) -> Json | None:
        data = self._read(name)
        found = None if data is None else _parse(data, self.files[name])
        if data is not None and found is None:
            self.damage.append(f"{self.files[name].name} is torn")
        return found

    def of_kind(self, *kinds: str) -> list[Json]:
        return [event for event in self.events if event["event"] in kinds]

    def by_bucket(self, kind: str) -> dict[BucketKey, Json]:
        """The latest event of this kind."""
        return {(event["program"], event["bucket"]): event for event in self.of_kind(kind)}

    @cached_property
    def modes(self) -> dict[BucketKey, str]:
        """What it last committed."""
        return {(e["program"], bucket): mode for e in self.of_kind("committed") for bucket, mode in e["modes"].items()}

    def _read(self, name: str) -> bytes | None:
        try:
            return self.files[name].read_bytes()
        except OSError as error:
            self.damage.append(f"{self.files[name].name} cannot be read: {error.strerror}")
            return None

    def _read_events(self) -> Iterator[Json]:
        path, data, torn = self.files[EVENTS], self._read(EVENTS), []
        lines = (data or b"").splitlines()
        if data is not None and not data.strip():
            self.damage.append(f"{path.name} is empty")
        for number, line in enumerate(lines, 1):
            event = _parse(line, path)
            if event and isinstance(event.get("time"), (int, float)) and isinstance(event.get("event"), str):
                if event["event"] == "lost":
                    self.damage.append(f"{event.get('records')} records could not be written")
                yield event
            elif line.strip():
                torn.append(number)
        if torn:
            which = "the last line" if torn == [len(lines)] else f"line {torn[0]}"
            self.damage.append(f"{which} of {path.name} is torn" + f", and {len(torn) - 1} more" * (len(torn) > 1))

    def _pair_spans(self) -> list[Span]:
        """An ending also gets the context of what it cut short."""
        stack: list[Span] = []
        for event in self.events:
            kind, time = event["event"], event["time"]
            for span in stack:
                span.end = max(span.end, time)
            if kind == "begin":
                stack.append(Span({key: event[key] for key in _CONTEXT if key in event}, len(stack), time, time))
                self.spans.append(stack[-1])
            elif kind == "end" and stack:
                stack.pop().finished = True
            elif kind in _ENDINGS or kind == "started":
                event.update(stack[-1].context if stack and kind in _ENDINGS else {})
                stack = []
        return stack


@dataclass
class Run:
    root: Path
    name: str
    ranks: list[RankDump]
    others: list[str] = field(default_factory=list)
    """The other runs under the same path, oldest first."""

    @cached_property
    def missing(self) -> list[str]:
        """Ranks that the others say were there."""
        grids = {(r.about.get("tp", 1), r.about.get("dp", 1), r.replica) for r in self.ranks}
        # A replica that was added later says nothing of the others: some may have been removed before it.
        first_dp = min(dp for _, dp, _ in grids)
        expected = {
            (j, i): Rank(i, j, tp, dp).name
            for tp, dp, own in sorted(grids, reverse=True)
            if tp * dp <= _MOST_RANKS
            for j in {own, *range(first_dp)}
            for i in range(tp)
        }
        present = {(rank.replica, rank.tp_rank) for rank in self.ranks}
        return [name for place, name in sorted(expected.items()) if place not in present]

    @cached_property
    def buckets(self) -> dict[BucketKey, str]:
        """With a label for each, by program and then by size."""
        methods = {e["program"]: e["method"] for rank in self.ranks for e in rank.of_kind("defined")}
        keys = {
            (s.context["program"], s.context["bucket"]) for r in self.ranks for s in r.spans if "bucket" in s.context
        }
        several = len({program for program, _ in keys}) > 1
        return {
            (program, bucket): f"{methods.get(program, 'program')}#{program} {bucket}" if several else bucket
            for program, bucket in sorted(keys, key=lambda key: (key[0], list(map(int, re.findall(r"=(\d+)", key[1])))))
        }

    def rank(self, name: str) -> RankDump:
        for rank in self.ranks:
            if rank.name == name:
                return rank
        raise UsageError(f"The run has no {name!r}. Its ranks are {', '.join(rank.name for rank in self.ranks)}.")


def _runs(root: Path) -> dict[str, list[str]]:
    """The ranks of each run, oldest run first."""
    try:
        names = sorted((path.name for path in root.iterdir() if _RANK.fullmatch(path.name)), key=_place)
    except OSError as error:
        raise UsageError(f"{root} cannot be read: {error.strerror}.") from error
    ranks: dict[str, list[str]] = {}
    for name in names:
        for run in runs_in(rank_folder(root, name)):
            ranks.setdefault(run, []).append(name)
    if not ranks:
        hint = f" Give its parent, with --rank {root.name}." if _RANK.fullmatch(root.name) else ""
        if inside := sorted({str(folder.parent) for folder in root.glob("*/rank_*")}):
            hint = f" Give one of: {' '.join(inside)}"
        raise UsageError(f"{root} holds no debug dump: it has no rank_* folder with a run in it.{hint}")
    return dict(sorted(ranks.items()))


def read(root: Path, which: str | None = None) -> Run:
    """`which` is a run's name, or its place: 1 for the first, and -1, the default, for the latest."""
    runs, which = _runs(root), which or "-1"
    places = {str(n): name for place, name in enumerate(runs) for n in (place + 1, place - len(runs))}
    if (name := places.get(which, which)) not in runs:
        raise UsageError(f"{root} has no run {which!r}. Its runs are {', '.join(runs)}.")
    ranks = [RankDump(Files(rank_folder(root, rank), name)) for rank in runs[name]]
    return Run(root, name, ranks, [other for other in runs if other != name])
