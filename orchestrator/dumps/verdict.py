"""Decides from a run's dump what went wrong, and which rank it began on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .divergence import Side, differences
from .reader import BucketKey, Json, RankDump, Run

_Attempt = tuple[int, int, str]
"""A program, an attempt and a bucket."""


@dataclass
class Finding:
    kind: str
    ranks: list[str]
    """Those at fault, starting with the one that failed first."""
    summary: str
    time: float | None = None
    where: str = ""
    code: str = ""
    exact: bool = True
    """Otherwise `where` is only the last line of the model at which the rank was seen."""
    phase: str = ""
    buckets: list[BucketKey] = field(default_factory=list)
    attempts: list[int] = field(default_factory=list)
    waited: list[str] = field(default_factory=list)
    sides: list[Side] = field(default_factory=list)
    detail: str = ""
    problem: bool = True
    """Otherwise it is only worth knowing."""


def findings(run: Run) -> list[Finding]:
    """Problems first, in the order in which they happened."""
    diverged = list(_divergences(run))
    happened = _merged(sorted([*_failures(run, diverged), *diverged], key=lambda finding: finding.time or 0))
    return sorted([*happened, *_gaps(run)], key=lambda finding: not finding.problem)


def _about(event: Json, kind: str, ranks: list[str], summary: str) -> Finding:
    return Finding(
        kind,
        ranks,
        summary,
        event.get("time"),
        event.get("where", ""),
        event.get("code", ""),
        event.get("exact", True),
        event.get("name", ""),
        [(event["program"], event["bucket"])] if "bucket" in event else [],
        [event["attempt"]] if "attempt" in event else [],
        detail="\n\n".join(filter(None, (event.get("traceback"), event.get("stacks")))),
    )


def _divergences(run: Run) -> Iterator[Finding]:
    rehearsals: dict[_Attempt, dict[RankDump, Json]] = defaultdict(dict)
    objected: dict[_Attempt, float] = defaultdict(float)
    for rank in run.ranks:
        for event in rank.of_kind("rehearsed", "fault"):
            if "bucket" in event:
                key = event["program"], event["attempt"], event["bucket"]
                objected[key] = max(objected[key], event["time"])
                if event["event"] == "rehearsed":
                    rehearsals[key][rank] = event
    shards = [rank.about["shards"] for rank in run.ranks if "shards" in rank.about]
    uneven = any(one != shards[0] for one in shards)
    for key, events in rehearsals.items():
        alike: dict[object, list[RankDump]] = defaultdict(list)
        for rank, event in events.items():
            digests = event["digests"]
            alike[event["complete"], digests[0], digests[2 if uneven else 1]].append(rank)
        if len(alike) == 1:
            continue
        files = {
            tuple(rank.name for rank in ranks): file
            for ranks in alike.values()
            if (file := next(filter(None, (rank.document(events[rank]["file"]) for rank in ranks)), None))
        }
        for one in differences(files, uneven) if files else ():
            odd, usual = one.sides[0], one.sides[-1]
            other = "one like it on another line" if odd.name == usual.name else usual.name
            summary = f"{one.kind} {one.number} differs: {odd.name} against {other}"
            # A failure in the same rehearsal says more, and so comes first.
            context = {
                **next(iter(events.values())),
                "time": objected[key] + 1e-6,
                "where": odd.where,
                "code": odd.code,
            }
            finding = _about(context, "divergence", list(odd.ranks), summary)
            finding.sides = one.sides
            yield finding


def _failure(rank: RankDump, event: Json) -> Finding:
    summary = event["summary"]
    if event["event"] == "stuck":
        return _about(event, "stalled", [rank.name], summary)
    if event["event"] == "died":
        return _about(event, "killed" if "SIGKILL" in summary else "died", [rank.name], summary)
    if event.get("certain"):
        finding = _about(event | {"stacks": "", "traceback": ""}, "uncapturable", [rank.name], summary)
        asked = (e for e in rank.of_kind("rehearsed") if (e["program"], e["bucket"]) == finding.buckets[0])
        ended = rank.modes.get(finding.buckets[0])
        # With mode="breakable", finding the breaks is what was asked for.
        finding.problem = not (next(asked, {}).get("mode") == ended == "breakable")
        return finding
    kind = "divergence" if event.get("mismatch") else "refused" if event.get("name") == "launch" else "exception"
    return _about(event, kind, [rank.name], summary)


def _failures(run: Run, diverged: list[Finding]) -> list[Finding]:
    # An eager attempt may have no recording, and then another attempt at the bucket explains it.
    explained = {(n, *one.buckets): one for one in reversed(diverged) for n in (*one.attempts, None)}
    found, waiting = [], []
    causes: dict[tuple[int, int | None], list[Finding]] = defaultdict(list)
    for rank in run.ranks:
        for event in rank.of_kind("fault", "died", "stuck"):
            finding, key = _failure(rank, event), (rank.replica, event.get("attempt"))
            # The ranks stop at a mismatch, and guess whose it is. The recordings of all ranks tell better.
            keys = [(n, *finding.buckets) for n in (*finding.attempts, None) if event.get("mismatch")]
            known = next(filter(None, map(explained.get, keys)), None)
            if known or event.get("waited"):
                waiting.append((key, finding))
            else:
                found.append(finding)
            if not event.get("waited"):
                causes[key].append(known or finding)
    for key, waiter in waiting:
        if near := causes.get(key) or causes.get((key[0], None)):
            cause = min(
                near, key=lambda one: (one.buckets != waiter.buckets, abs((one.time or 0) - (waiter.time or 0)))
            )
            cause.waited += [name for name in waiter.ranks if name not in cause.ranks]
    return found


def _merged(ordered: list[Finding]) -> list[Finding]:
    """The same thing at the same line is one finding, however many ranks, buckets and attempts met it."""
    merged: dict[object, Finding] = {}
    for one in ordered:
        # A divergence's words hold the bucket's shapes.
        what = tuple(side.where.rpartition("/")[2] for side in one.sides) or one.summary
        first = merged.setdefault((one.kind, one.where.rpartition("/")[2], what, one.problem), one)
        for name in ("ranks", "buckets", "attempts", "waited"):
            setattr(first, name, list(dict.fromkeys(getattr(first, name) + getattr(one, name))))
    for one in merged.values():
        one.waited = [name for name in one.waited if name not in one.ranks]
    return list(merged.values())


def _gaps(run: Run) -> Iterator[Finding]:
    unfinished = [(rank.open_spans[-1], rank) for rank in run.ranks if rank.open_spans]
    if unfinished:
        unfinished.sort(key=lambda pair: pair[0].end)
        span = unfinished[0][0]
        summary = "the record stops in the middle of work: the run is still going, or its controller was killed"
        yield _about(span.context | {"time": span.end}, "unfinished", [rank.name for _, rank in unfinished], summary)
    for name in run.missing:
        yield Finding("missing", [name], "it has no dump in this run")
    for rank in run.ranks:
        for damage in dict.fromkeys(rank.damage):
            yield Finding("damaged", [rank.name], damage)
