"""Reads questions whose answers are numbers, and finds the number in a model's reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

from ..prompts import json_lines, lines, read_file, table

TEMPLATE = '{question}\n\nSolve this step by step. End with a line of the form "Answer: <number>".'
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:(?:(?!0)\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_MARKED = re.compile(
    rf"(?:^#### (?=\S+ *$)|\\boxed|\banswer\W{{0,3}}(?::|is\b))[^\w]{{0,12}}?({_NUMBER})", re.IGNORECASE | re.MULTILINE
)
_SUMMARY = re.compile(r"\W*(?:(?:grand|sub)[ -]?)?(?:totals?|sum|average|mean|count)\W*", re.IGNORECASE)
_LABEL = re.compile(r"[^\d?]{1,16}")
_COLUMNS = ("question", "answer")
_Row = tuple[int, Any, Any]


@dataclass(frozen=True)
class Question:
    line: int
    text: str
    answer: Decimal


def read_questions(path: Path) -> list[Question]:
    readers = {".jsonl": _gsm8k, ".tsv": _mgsm, ".csv": _with_header}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: questions must be in a .jsonl, .tsv or .csv file.")
    questions = read_file(path, lambda text: _questions(readers[path.suffix.lower()](text)))
    if not questions:
        raise UsageError(f"{path} holds no questions.")
    return questions


def final_number(reply: str) -> Decimal | None:
    """The last number that is marked as the answer, or else the last number."""
    for written, plain in (("\N{MINUS SIGN}", "-"), ("{,}", ","), (",\\!", ","), ("\\$", "$")):
        reply = reply.replace(written, plain)
    found = _MARKED.findall(reply) or re.findall(_NUMBER, reply)
    return _value(found[-1]) if found else None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def _questions(rows: Iterator[_Row]) -> list[Question]:
    questions, total = [_question(*row) for row in rows], Decimal()
    for place, one in enumerate(questions):
        # In any language, a spreadsheet's total is a short label beside the sum of the rows above it.
        sums_up = 1 < place == len(questions) - 1 and one.answer == total and _LABEL.fullmatch(one.text)
        if sums_up or _SUMMARY.fullmatch(one.text):
            raise UsageError(f"line {one.line}, {one.text!r}, looks like a total and not like a question. Delete it.")
        total += one.answer
    return questions


def _question(line: int, text: Any, answer: Any) -> Question:
    if not isinstance(text, str) or not text.strip() or answer is None:
        raise UsageError(f'line {line} needs a "question" and an "answer".')
    number = str(answer).rpartition("####")[2].strip().replace("\N{MINUS SIGN}", "-")
    if isinstance(answer, str) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", number):
        raise UsageError(
            f"the answer on line {line}, {number}, is ambiguous. Write {number.replace('.', '')} or {number}0."
        )
    if not re.fullmatch(rf"{_NUMBER}(?:[eE][-+]?\d\d?)?", number):
        raise UsageError(f"the answer on line {line} is {number!r:.60}. Write it as a number, such as 1,234.5.")
    return Question(line, text.strip(), _value(number))


def _gsm8k(text: str) -> Iterator[_Row]:
    for line, row in json_lines(text):
        cells = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
        yield line, cells.get("question"), cells.get("answer")


def _with_header(text: str) -> Iterator[_Row]:
    return ((line, question, answer) for line, (question, answer) in table(text, *zip(_COLUMNS)))


def _mgsm(text: str) -> Iterator[_Row]:
    """It has no header, and its quotation marks are text. A spreadsheet that saves it adds quotes of its own."""
    rows = [(line, [_unquoted(cell.strip()) for cell in row.split("\t") if cell.strip()]) for line, row in lines(text)]
    if rows and "question" in map(str.lower, rows[0][1]):
        yield from _with_header(text)
        return
    for line, cells in rows:
        if len(cells) != 2:
            raise UsageError(f"line {line} must be a question, one tab and the answer.")
        yield line, cells[0], cells[1]


def _unquoted(cell: str) -> str:
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if quoted else cell
