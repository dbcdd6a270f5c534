"""Reads files of prompts (.txt, .jsonl or .csv), and the lines, JSON lines and tables of any other input file."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from orchestrator_workers.protocol.errors import UsageError

T = TypeVar("T")
MOST_BYTES = 1 << 30
_COLUMNS = ("prompt", "messages", "question", "text")
"""Where the prompt is in a row; the first that is present counts."""
_SEPARATORS = ",;\t|"


def read_prompts(path: Path) -> list[tuple[int, Any]]:
    """Each prompt and the line that it ends on. Empty lines and rows are skipped."""
    readers = {".txt": lines, ".jsonl": _json_prompts, ".csv": _table_prompts, ".tsv": _table_prompts}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: prompts must be in a .txt, .jsonl or .csv file.")
    return read_file(path, readers[path.suffix.lower()])


def read_file(path: Path, parse: Callable[[str], T]) -> T:
    """What `parse` makes of the file's text. Errors name the file."""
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
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def lines(text: str) -> list[tuple[int, Any]]:
    # Not `splitlines`, which also splits at characters that may be inside a prompt.
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def json_lines(text: str) -> Iterator[tuple[int, Any]]:
    for number, line in lines(text):
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"line {number} is not JSON ({getattr(error, 'msg', 'it is nested too deeply')})."
            ) from error


def _json_prompts(text: str) -> list[tuple[int, Any]]:
    prompts = []
    for number, row in json_lines(text):
        if isinstance(row, dict):
            row = next((row[key] for key in _COLUMNS if key in row), None)
        if not isinstance(row, (str, list)):
            raise UsageError(f'line {number} holds no prompt. Write it as {{"prompt": "..."}}.')
        prompts.append((number, row))
    return prompts


def _table_prompts(text: str) -> list[tuple[int, Any]]:
    return [(number, prompt) for number, (prompt,) in table(text, [name for name in _COLUMNS if name != "messages"])]


def table(text: str, *columns: Sequence[str]) -> list[tuple[int, list[str]]]:
    """Each row's cells in the wanted columns, each of which is given by the names that it may have.

    The separator is the one with which the header has those columns, and every row fits the header.
    """
    if not text.strip(f"{_SEPARATORS} \n"):
        return []
    csv.field_size_limit(MOST_BYTES)
    errors: list[UsageError] = []
    for separator in _SEPARATORS:
        try:
            if (rows := _cells(text, separator, columns)) is not None:
                return rows
        except UsageError as error:
            errors.append(error)
    wanted = " and ".join(f'a column named "{names[0]}"' for names in columns)
    raise errors[0] if errors else UsageError(f"the first row must be a header with {wanted}.")


def _cells(text: str, separator: str, columns: Sequence[Sequence[str]]) -> list[tuple[int, list[str]]] | None:
    """None if the header, split this way, lacks a column."""
    spaced = f"{separator} " in text.lstrip().partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = [cell.strip().lower() for cell in next(rows, [])]
    except csv.Error:
        return None
    if not all(set(names) & set(header) for names in columns):
        return None
    places = [next(header.index(name) for name in names if name in header) for names in columns]
    for name in (header[place] for place in places if header.count(header[place]) > 1):
        raise UsageError(f'the header has two columns named "{name}".')
    found = []
    try:
        for row in rows:
            if "".join(row[len(header) :]).strip():
                raise UsageError(
                    f"line {reader.line_num} has more cells than the header. Quote a cell that holds {separator!r}."
                )
            for place in (place for place in places if place >= len(row) or not row[place].strip()):
                raise UsageError(f'line {reader.line_num} has nothing in the column "{header[place]}".')
            found.append((reader.line_num, [row[place] for place in places]))
    except csv.Error as error:
        raise UsageError(f"line {reader.line_num} has a quote out of place ({error}).") from error
    return found
