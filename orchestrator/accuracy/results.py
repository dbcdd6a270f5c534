"""Each item's result on each path, in a file that a later run resumes from."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

from ..output import check_writable, write
from ..prompts import json_lines, read_file

FORMAT = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Result:
    path: str
    item: int
    text: str
    answer: str
    """The number found in the text."""
    correct: bool
    tokens: int = 0
    flips: int = 0
    """Tokens that the baseline, fed those before them, would not have chosen."""
    divergence: float = 0
    """KL(baseline || path) in nats, summed over the tokens."""
    rounding_flips: int = 0
    rounding_divergence: float = 0
    """The same two figures for the baseline against itself, rounded in another way."""
    graphs: str = ""


class Results:
    """`run` is all that the results depend on. It is the file's first row, and must be the same to resume."""

    def __init__(self, path: Path | None, run: dict[str, Any]) -> None:
        self._path, self._results = path, dict[tuple[str, int], Result]()
        self._header = json.dumps({"format": FORMAT, "run": run}) + "\n"
        if path:
            check_writable(path)
        if path and path.is_file() and path.stat().st_size:
            read_file(path, lambda text: self._resume(text, run))
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
            self._header = ""

    def _resume(self, text: str, run: dict[str, Any]) -> None:
        rows = json_lines(text.rpartition("\n")[0])  # A killed run can leave half a line.
        _, header = next(rows, (0, None))
        if not isinstance(header, dict) or header.get("format") != FORMAT or not isinstance(header.get("run"), dict):
            raise UsageError(f"it is not a file of results in format {FORMAT}. Choose another --output.")
        if changed := [name for name, value in run.items() if header["run"].get(name) != value]:
            raise UsageError(f"its run differs in {', '.join(changed)}. Delete it, or choose another --output.")
        for line, row in rows:
            kinds: Any = {field.name: float | int if field.type is float else field.type for field in fields(Result)}
            if not isinstance(row, dict) or not all(isinstance(row.get(name), kind) for name, kind in kinds.items()):
                raise UsageError(f"line {line} is not a result. Delete it, and that item runs again.")
            self._results[row["path"], row["item"]] = Result(**{name: row[name] for name in kinds})

    def add(self, result: Result) -> None:
        if self._path:
            write(self._path, "a", self._header + json.dumps(asdict(result)) + "\n")
        self._header, self._results[result.path, result.item] = "", result

    def missing(self, path: str, count: int) -> list[int]:
        return [item for item in range(count) if (path, item) not in self._results]

    def of(self, path: str, count: int) -> list[Result]:
        return [self._results[path, item] for item in range(count)]
