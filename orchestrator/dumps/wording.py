"""The sentences and figures that the text and the page share."""

from collections.abc import Sequence

from .reader import Json

_MOST_NAMES = 8
_VERBS = {
    "divergence": "diverged",
    "exception": "failed first",
    "uncapturable": "did what a graph cannot repeat",
    "killed": "died",
    "died": "died",
    "stalled": "stalled",
    "refused": "was refused",
    "missing": "is missing",
    "damaged": "has a damaged dump",
    "unfinished": "did not finish",
}


def some(names: Sequence[object], separator: str = ", ") -> str:
    more = len(names) - _MOST_NAMES
    return separator.join(map(str, names[:_MOST_NAMES])) + f" and {more} more" * (more > 0)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def headline(finding: Json) -> str:
    return f"{finding['rank']} {_VERBS[finding['kind']]}: {finding['summary']}"


def facts(finding: Json) -> list[tuple[str, str]]:
    attempts = finding["attempts"] and f"attempt{'s' * (len(finding['attempts']) > 1)} {some(finding['attempts'])}"
    rows = [
        ("at" if finding["exact"] else "last seen at", finding["where"]),
        ("code", finding["code"]),
        ("during", "; ".join(filter(None, (finding["phase"], some(finding["buckets"], "; "), attempts)))),
        ("likewise", some(finding["ranks"][1:])),
        ("only waited", some(finding["waited"])),
    ]
    return [(name, text) for name, text in rows if text]


def conclusion(overview: Json) -> str:
    problems = sum(finding["problem"] for finding in overview["findings"])
    return counted(problems, "problem") if problems else "all is well: no divergence and no failure"


def figures(bucket: Json) -> list[str]:
    spelled = (
        ("error", lambda error: f"error {error:.1e}"),
        ("memory_bytes", lambda size: f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"),
        ("replay_s", lambda seconds: f"replay {seconds * 1e3:.3f} ms"),
        ("eager_s", lambda seconds: f"eager {seconds * 1e3:.3f} ms"),
    )
    return [spell(bucket[name]) for name, spell in spelled if bucket.get(name) is not None]


def printable(text: str) -> str:
    """A model's message must not steer the terminal."""
    return "\n".join(
        line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        for line in text.split("\n")
    )
