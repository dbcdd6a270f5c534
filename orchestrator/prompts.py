"""Reads a file of prompts: .txt, .jsonl or .csv."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

MOST_BYTES = 1 << 30
_COLUMNS = ("prompt", "messages", "question", "text")
"""Where the prompt is in a row; the first that is present counts."""
_SEPARATORS = ",;\t|"


def read_prompts(path: Path) -> list[tuple[int, Any]]:
    """Each prompt and the line that it ends on. Empty lines and rows are skipped."""
    readers = {".txt": _lines, ".jsonl": _json_lines, ".csv": _table, ".tsv": _table}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: prompts must be in a .txt, .jsonl or .csv file.")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is larger than {MOST_BYTES >> 30} GiB. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        return readers[path.suffix.lower()](text)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _lines(text: str) -> list[tuple[int, Any]]:
    # Not `splitlines`, which also splits at characters that may be inside a prompt.
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_lines(text: str) -> list[tuple[int, Any]]:
    prompts = []
    for number, line in _lines(text):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"line {number} is not JSON ({getattr(error, 'msg', 'it is nested too deeply')})."
            ) from error
        if isinstance(row, dict):
            row = next((row[key] for key in _COLUMNS if key in row), None)
        if not isinstance(row, (str, list)):
            raise UsageError(f'line {number} holds no prompt. Write it as {{"prompt": "..."}}.')
        prompts.append((number, row))
    return prompts


def _table(text: str) -> list[tuple[int, Any]]:
    """The separator is the one with which the header has a column named "prompt", and every row fits the header."""
    if not text.strip(f"{_SEPARATORS} \n"):
        return []
    csv.field_size_limit(MOST_BYTES)
    errors: list[UsageError] = []
    for separator in _SEPARATORS:
        try:
            if (prompts := _column(text, separator)) is not None:
                return prompts
        except UsageError as error:
            errors.append(error)
    raise errors[0] if errors else UsageError('the first row must be a header with a column named "prompt".')


def _column(text: str, separator: str) -> list[tuple[int, Any]] | None:
    """None if the header, split this way, names no prompts."""
    spaced = f"{separator} " in text.lstrip().partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = [cell.strip().lower() for cell in next(rows, [])]
    except csv.Error:
        return None
    name = next((name for name in _COLUMNS if name in header and name != "messages"), None)
    if name is None:
        return None
    if header.count(name) > 1:
        raise UsageError(f'the header has two columns named "{name}".')
    prompts, column = [], header.index(name)
    try:
        for row in rows:
            if "".join(row[len(header) :]).strip():
                raise UsageError(
                    f"line {reader.line_num} has more cells than the header. Quote a prompt that holds {separator!r}."
                )
            if column >= len(row) or not row[column].strip():
                raise UsageError(f'line {reader.line_num} has nothing in the column "{name}".')
            prompts.append((reader.line_num, row[column]))
    except csv.Error as error:
        raise UsageError(f"line {reader.line_num} has a quote out of place ({error}).") from error
    return prompts
