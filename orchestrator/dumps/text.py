"""The inspector's output for a terminal."""

from collections.abc import Iterator
from textwrap import indent

from ..tables import table
from . import wording
from .reader import Json

_WIDEST = 160
_MARKS = {"at fault": "!", "waited": "~", None: ""}
_SPELLED_OUT = ("time", "event", "traceback", "stacks", "name", "format")


def render(overview: Json) -> str:
    parts = [_title(overview), _grid(overview)]
    if "rank" in overview:
        parts += _rank(overview["rank"])
    for bucket in overview.get("bucket", ()):
        parts += _bucket(bucket)
    if overview.get("bucket") == []:
        parts.append("That bucket has no list of operators: its rehearsal never ended, or its file is lost.")
    if "comparison" in overview:
        parts += _comparison(overview)
    parts += _verdict(overview, overview.get("rank", {}).get("name"))
    return wording.printable("\n\n".join(filter(None, parts)))


def _title(overview: Json) -> str:
    title = f"Run {overview['run']} in {overview['path']}: {wording.counted(len(overview['ranks']), 'rank')}"
    others = overview["other_runs"]
    return title + f"\nOther runs there (see --run): {wording.some(others[::-1])}" * bool(others)


def _grid(overview: Json) -> str:
    labels, grid = list(overview["buckets"]), overview["grid"]

    def rows(letters: int | None) -> Iterator[list[str]]:
        for name, role in overview["ranks"].items():
            cells = [(cell["mode"] or "-")[:letters] + _MARKS[cell["role"]] for cell in grid.get(name, {}).values()]
            yield [name, *(cells or ["?"] * len(labels)), role or "ok"]

    legend = "! at fault, ~ only waited, - nothing committed"
    wide = table(["rank", *labels, "state"], rows(None))
    if len(wide.partition("\n")[0]) <= _WIDEST:
        return wide + f"\n{legend}" * any(overview["ranks"].values())
    numbers = [str(number) for number in range(1, len(labels) + 1)]
    narrow = table(["rank", *numbers, "state"], rows(1)).replace(" | ", " ").replace("-+-", "-")
    key = "; ".join(f"#{number} {label}" for number, label in zip(numbers, labels, strict=True))
    return f"{narrow}\nf full, b breakable, e eager, {legend}\n{key}"


def _verdict(overview: Json, in_detail: str | None, title: str = "Verdict") -> Iterator[str]:
    yield f"{title}: {wording.conclusion(overview)}"
    for number, finding in enumerate(overview["findings"], 1):
        lines = [f"{name}: {text}" for name, text in wording.facts(finding)] + _sides(finding["sides"])
        if finding["rank"] == in_detail or finding["kind"] in ("refused", "divergence"):
            lines += [_without_frames(finding)] if finding["rank"] != in_detail else [finding["detail"]]
        start = f"{number}." if finding["problem"] else "Note:"
        yield "\n".join([f"{start} {wording.headline(finding)}", *(indent(line, "   ") for line in lines if line)])


def _without_frames(finding: Json) -> str:
    """The table or the diff that a message ends with."""
    lines = finding["detail"].splitlines()
    return "\n".join(line for line in lines if finding["kind"] == "refused" or line.startswith(("+ ", "- ")))


def _sides(sides: list[Json]) -> list[str]:
    return [
        f"{'-' if side is sides[-1] else '+'} {wording.some(side['ranks'])}: {side['name']}"
        + f"\n      {side['where']}  {side['code']}" * bool(side["where"])
        for side in sides
    ]


def _rank(rank: Json) -> Iterator[str]:
    for section, facts in rank["about"].items():
        if isinstance(facts, dict) and facts:
            yield table([f"{rank['name']}: {section}", ""], [[name, str(value)] for name, value in facts.items()])
    yield table(["phase", "time"], [[name, f"{seconds:.3f} s"] for name, seconds in rank["phases_s"].items()])
    rows = []
    for event in rank["events"]:
        fields = (f"{name}={value}" for name, value in event.items() if name not in _SPELLED_OUT and value != "")
        what = event["name"] if event["event"] == "end" else event["event"]
        rows.append([f"{event['time'] - rank['events'][0]['time']:.3f}", what, " ".join(fields)])
    yield "\n".join(f"{at:>9} s  {what:<14} {fields}" for at, what, fields in rows) + f"\nIts log: {rank['log']}"


def _bucket(bucket: Json) -> Iterator[str]:
    words = [bucket["mode"], f"attempt {bucket['attempt']}", *wording.figures(bucket)]
    yield f"{bucket['label']} on {bucket['rank']}: {', '.join(words)}" + ", cut short" * (not bucket["complete"])
    for kind in ("operators", "collectives"):
        rows = []
        for number, entry in enumerate(bucket[kind], 1):
            site = bucket["sites"][entry["site"]]
            name = entry["name"] + f" (in break {entry.get('in_break')})" * ("in_break" in entry)
            rows.append([str(number), name, entry.get("given", ""), site["module"], site["where"]])
        yield table(["", kind, "given", "module", "line"], rows) if rows else f"No {kind}."
    yield "\n".join(f"Break {number}: {made['name']}" for number, made in enumerate(bucket["breaks"], 1))
    yield "\n".join(f"Not capturable: {one['what']}  {one['where']}" for one in bucket["hazards"])
    yield "\n".join(["Files:", *bucket["files"]])


def _comparison(overview: Json) -> Iterator[str]:
    comparison, other = overview["comparison"], overview["comparison"]["first"]
    yield f"First run: {other['run']} in {other['path']}\nSecond run: {overview['run']} in {overview['path']}"
    rows = [[c["what"], str(c["first"]), str(c["second"]), wording.some(c["ranks"])] for c in comparison["changes"]]
    yield table(["differs", "first run", "second run", "on"], rows) if rows else "Their settings and modes are alike."
    for graph in comparison["graphs"]:
        for one in graph["differences"]:
            title = f"{graph['bucket']} on {wording.some(graph['ranks'])}: {one['kind']} {one['number']} differs"
            yield "\n".join([title, *(indent(line, "   ") for line in _sides(one["sides"]))])
    yield "" if comparison["graphs"] else "Their operators and collectives are alike."
    shared = [label for label in overview["buckets"] if label in other["buckets"]]
    rows = [
        [label, *(", ".join(wording.figures(run["buckets"][label])) for run in (other, overview))] for label in shared
    ]
    yield table(["bucket", "first run", "second run"], rows) if rows else ""
    yield from _verdict(other, None, "The first run")
