"""Plain-text tables."""

from collections.abc import Iterable, Sequence


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    spelled = [" | ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([spelled[0], "-+-".join("-" * width for width in widths), *spelled[1:]])
