"""What a rank tells the controller for its debug dump. Only the controller writes, so no file system is shared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ABOUT = "rank.json"
"""The document that describes the rank itself."""


@dataclass(frozen=True)
class StartDump:
    """The command after which a rank sends records."""


@dataclass(frozen=True)
class Event:
    kind: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Document:
    """Fields of a JSON file, in addition to those that it has."""

    name: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Text:
    name: str
    text: str


@dataclass(frozen=True)
class Output:
    """Whole lines that the rank printed."""

    text: str


Record = Event | Document | Text | Output
