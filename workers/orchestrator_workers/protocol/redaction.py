"""Takes secrets, prompts and tensor values out of text that is bound for a dump."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

HIDDEN = "<hidden>"
_LONGEST_TEXT = 100_000
_SECRET_NAME = re.compile(
    r"token(?!s|izer)|secret|passw|credential|auth(?!or(?!iz))|cookie|private|key(?![a-z])", re.IGNORECASE
)
_SECRET = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|AKIA)[A-Za-z0-9-]{12,}[\w-]*"
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|(?<=://)[^/\s@]{1,500}(?=@)"
    r"|(?<=[?&])[\w-]{1,50}=[^\s&'\"]+"
)
_ASSIGNED = re.compile(r"(?i)((?:token|secret|password|api[_-]?key)['\"]?\s?[=:]\s?)('[^']{6,}'|\"[^\"]{6,}\")")
_TENSOR = re.compile(r"\b(tensor|array)\((?:[^()]|\([^()]*\))*+\)?")
_LIST = re.compile(r"[\[(]\s*+-?\d++(?:(?:,\s*+-?\d++){5,}+|(?:\s++-?\d++)++)\s*+[\])]?")
"""Longer than a shape, or printed by NumPy."""
_FRACTION = re.compile(r"(?<![\w.])\d++(?:\.\d*+(?:e[-+]?\d++)?+|e[-+]\d++)(?!\.\d|\w| ?(?:[KMGT]i?B|m?s)\b)")
_NUMBER_OR_QUOTE = re.compile(r"(?<![\w.])\d[\d.]*+(?:e[-+]?\d+)?|(?<!\w)'[^'\n]*'|\"[^\"\n]*\"")
_ROW = re.compile(rf"{HIDDEN}(?:(?:\]*+,\s*+\[*+| )-?{HIDDEN})+")
_WORD = re.compile(r"\w+")


def without_secrets(text: str) -> str:
    """For code, paths and our own words."""
    values = {value for name, value in os.environ.items() if len(value) >= 6 and _SECRET_NAME.search(name)}
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return _ASSIGNED.sub(rf"\1{HIDDEN}", _SECRET.sub(HIDDEN, text))


def without_values(text: str, private_words: Collection[str] = (), serving: bool = False) -> str:
    """For what a model says. While `serving`, any number or quotation may come from a request."""
    text = _TENSOR.sub(rf"\1({HIDDEN})", without_secrets(text[: 2 * _LONGEST_TEXT])[:_LONGEST_TEXT])
    if private_words:
        text = _WORD.sub(lambda word: HIDDEN if word[0].lower() in private_words else word[0], text)
    text = _NUMBER_OR_QUOTE.sub(HIDDEN, text) if serving else _FRACTION.sub(HIDDEN, _LIST.sub(HIDDEN, text))
    return _ROW.sub(HIDDEN, text)


def words_of(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}


def plain_settings(value: Any) -> Any:
    """As JSON can hold them. An object is shown by its type, since its text could hold anything."""
    if isinstance(value, Mapping):
        secret = {name for name, item in value.items() if isinstance(item, str) and _SECRET_NAME.search(str(name))}
        return {str(name): HIDDEN if name in secret else plain_settings(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain_settings(item) for item in value]
    if isinstance(value, (str, os.PathLike)):
        return without_secrets(str(value))
    return value if value is None or isinstance(value, (int, float)) else f"<{type(value).__name__}>"
