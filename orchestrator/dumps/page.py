"""A run as one HTML page. It has no script and loads nothing, and every text goes through `_tag`'s escaping."""

import html
from bisect import bisect_right
from collections.abc import Callable, Iterable
from importlib import resources

from . import wording
from .reader import Json, RankDump, Run

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_PHASES = ("rehearse", "warm up", "capture", "verify", "commit", "roll back")
_LONGEST_PAUSE = 0.01
"""As a share of the time in which some rank was at work."""


class _Html(str):
    """Markup that we made. Any other string is text."""


def _escape(text: object) -> str:
    return text if isinstance(text, _Html) else html.escape(wording.printable(str(text)))


def _tag(name: str, *children: object, **attributes: str) -> _Html:
    """`name` may end in classes, as in "div.one.two"."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(word.replace(" ", "-") for word in classes)}
    spelled = "".join(f' {key}="{_escape(value)}"' for key, value in attributes.items() if value)
    return _Html(f"<{name}{spelled}>{''.join(map(_escape, children))}</{name}>")


def _section(title: str, *children: object) -> _Html:
    return _tag("section", _tag("h2", title), *children, id=title.split()[0].lower())


def _table(head: Iterable[object], rows: Iterable[Iterable[_Html]], kind: str = "") -> _Html:
    lines = [_tag("tr", *(_tag("th", title) for title in head)), *(_tag("tr", *row) for row in rows)]
    return _tag("div.scroll", _tag(f"table.{kind}", *lines))


def page(run: Run, overview: Json) -> str:
    verdict = wording.conclusion(overview)
    sections = [
        _section("Verdict", *map(_finding, overview["findings"])) if overview["findings"] else "",
        _section("Comparison", *_comparison(overview["comparison"])) if "comparison" in overview else "",
        _section("Ranks", _grid(overview)),
        _section("Timeline", *_timeline(run)),
        _section("Buckets", _buckets(overview)),
    ]
    style = _Html(resources.files(__package__).joinpath("page.css").read_text())
    head = _Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    )
    sizes = (wording.counted(len(overview[f"{noun}s"]), noun) for noun in ("rank", "bucket"))
    header = _tag(
        "header",
        _tag("h1", "Debug dump ", _tag("span.badge.good" if overview["ok"] else "span.badge.bad", verdict)),
        _tag("p.quiet", ", ".join([f"Run {run.name}", *sizes])),
    )
    top = _tag("head", head, _tag("title", f"{verdict}: {run.name}"), _tag("style", style))
    return f"<!doctype html>\n{_tag('html', top, _tag('body', header, *sections), lang='en')}\n"


def _finding(finding: Json) -> _Html:
    facts = (_tag(tag, text) for pair in wording.facts(finding) for tag, text in zip(("dt", "dd"), pair, strict=True))
    detail = _tag("details", _tag("summary", "Traceback and stacks"), _tag("pre", finding["detail"]))
    return _tag(
        "article.problem" if finding["problem"] else "article",
        _tag("h3", wording.headline(finding)),
        _tag("dl", *facts),
        _diff(finding["sides"]),
        detail if finding["detail"] else "",
    )


def _diff(sides: list[Json]) -> _Html:
    def column(side: Json) -> _Html:
        here = "\n".join(filter(None, (side["name"], side["where"], side["code"])))
        return _tag(
            "div",
            _tag("h4", wording.some(side["ranks"])),
            *(_tag("pre.quiet", line) for line in side["before"]),
            _tag("pre.usual" if side is sides[-1] else "pre.odd", here),
            *(_tag("pre.quiet", line) for line in side["after"]),
        )

    return _tag("div.diff", *map(column, sides)) if sides else _Html()


def _comparison(comparison: Json) -> Iterable[_Html]:
    first = comparison["first"]
    yield _tag("p", f"The first run is {first['run']} ({wording.conclusion(first)}), and this one is the second.")
    cells = ((c["what"], c["first"], c["second"], wording.some(c["ranks"])) for c in comparison["changes"])
    yield _table(("differs", "first run", "second run", "on"), ([_tag("td", cell) for cell in row] for row in cells))
    for graph in comparison["graphs"]:
        for one in graph["differences"]:
            title = f"{graph['bucket']} on {wording.some(graph['ranks'])}: {one['kind']} {one['number']} differs"
            yield _tag("article", _tag("h3", title), _diff(one["sides"]))


def _grid(overview: Json) -> _Html:
    def row(name: str, role: str | None) -> Iterable[_Html]:
        yield _tag("th", name)
        yield _tag(f"td.{role or 'ok'}", role or "ok")
        for label, cell in overview["grid"].get(name, {}).items():
            mark = {"at fault": " !", "waited": " ~"}.get(cell["role"], "")
            yield _tag(f"td.{cell['role'] or cell['mode'] or 'none'}", (cell["mode"] or "-") + mark, title=label)

    return _table(("", "state", *overview["buckets"]), (row(*pair) for pair in overview["ranks"].items()), "grid")


def _scale(run: Run) -> Callable[[float], float]:
    """From a time to a percentage of the width. Pauses are cut short, or a day of serving would hide every capture."""
    spans = sorted((span.start, span.end) for rank in run.ranks for span in rank.spans if not span.depth)
    busy: list[list[float]] = []
    for start, end in spans:
        if busy and start <= busy[-1][1]:
            busy[-1][1] = max(busy[-1][1], end)
        else:
            busy.append([start, end])
    pause_s = _LONGEST_PAUSE * sum(end - start for start, end in busy)
    starts, offsets, lengths = [start for start, _ in busy], [0.0], []
    for (start, end), following in zip(busy, [*starts[1:], float("inf")], strict=False):
        lengths.append(min(following, end + pause_s) - start)
        offsets.append(offsets[-1] + lengths[-1])

    def place(time: float) -> float:
        at = bisect_right(starts, time) - 1
        return 0 if at < 0 else 100 * (offsets[at] + min(time - starts[at], lengths[at])) / (offsets[-1] or 1)

    return place


def _timeline(run: Run) -> list[_Html]:
    place = _scale(run)

    def lane(rank: RankDump) -> _Html:
        parts = []
        for span in (span for span in rank.spans if span.depth == 0 or "bucket" in span.context):
            name, left = span.context["name"], place(span.start)
            kind = "bucket" if span.depth else name if name in _PHASES else "other"
            title = ", ".join([*(f"{k} {v}" for k, v in span.context.items()), f"{span.end - span.start:.3f} s"])
            width = place(span.end) - left
            style, label = f"left:{left:.3f}%;width:{width:.3f}%", name * (not span.depth and width > 0.7 * len(name))
            parts.append(_tag(f"i.{kind}", label, style=style, title=title.removeprefix("name ")))
        for event in rank.of_kind("fault", "died", "stuck"):
            kind = "b.waited" if event.get("waited") else "b"
            parts.append(_tag(kind, style=f"left:{place(event['time']):.3f}%", title=event["summary"]))
        return _tag("div.lane", _tag("span", rank.name), _tag("div", *parts))

    keys = [_tag("span", _tag(f"i.{name}"), name) for name in (*_PHASES, "other")]
    keys += [_tag("span", _tag("b"), "failure"), _tag("span", _tag("b.waited"), "stopped waiting")]
    return [*map(lane, run.ranks), _tag("p.legend.quiet", *keys, "Pauses are shortened. Point at a bar for its time.")]


def _buckets(overview: Json) -> _Html:
    def layout(one: Json, several: bool) -> _Html:
        parts = []
        for count, name in zip(one["segments"], [*one["breaks"], None], strict=True):
            parts.append(
                _tag("span.eager" if one["mode"] == "eager" else "span.full", wording.counted(count, "operator"))
            )
            parts += [_tag("span.breakable", f"break: {name}")] if name else []
        notes = [wording.counted(one["collectives"], "collective"), *[wording.some(one["ranks"])] * several]
        return _tag("div.segments", *parts, _tag("small.quiet", " on ".join(notes)))

    rows = (
        (
            _tag("th", label),
            _tag("td", *(layout(one, len(bucket["layouts"]) > 1) for one in bucket["layouts"])),
            _tag("td.quiet", ", ".join(wording.figures(bucket))),
        )
        for label, bucket in overview["buckets"].items()
    )
    return _table(("", "segments and breaks", "worst of the ranks"), rows, "buckets")
