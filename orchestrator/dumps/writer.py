"""Writes one run's dump. Whatever the disk does, it neither raises nor holds up the caller."""

import json
import os
import queue
import secrets
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from orchestrator_workers.protocol.errors import DumpWarning, UsageError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.records import ABOUT, Document, Event, Output, Record, Text
from orchestrator_workers.protocol.redaction import plain_settings

from .layout import EVENTS, FORMAT, LOG, Files, rank_folder

VARIABLE = "ORCHESTRATOR_DEBUG_DUMP_PATH"
_MOST_WAITING = 200_000
_CLOSE_S = 20
_TIME = "%Y-%m-%dT%H:%M:%S.%fZ"


def chosen_path(option: Any) -> Path | None:
    if option is not None and not (isinstance(option, (str, os.PathLike)) and "\0" not in str(option) and option):
        raise UsageError(f"debug_dump_path must be the path of a folder, not {option!r}.")
    variable = os.environ.get(VARIABLE)
    if variable and option is not None:
        warnings.warn(f"{VARIABLE}={variable} overrides debug_dump_path={option}.", DumpWarning, stacklevel=4)
    path = variable or option
    return None if path is None else Path(os.path.expanduser(path)).absolute()


class Dump:
    @classmethod
    def open(cls, option: Any, settings: Mapping[str, Any], background: bool = True) -> Self | None:
        """None when dumps are off. Without `background`, the caller's thread writes, and nothing needs closing."""
        root = chosen_path(option)
        return None if root is None else cls(root, settings, background)

    def __init__(self, root: Path, settings: Mapping[str, Any], background: bool) -> None:
        now = datetime.now(UTC)
        self.root, self.run = root, f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"
        self._about = {"run": self.run, "started": f"{now:{_TIME}}", "settings": plain_settings(settings)}
        self._epoch_s = time.time() - time.monotonic()  # The wall clock may jump, and the order of events must not.
        self._warned = False
        self._lost: dict[str, int] = {}
        """By rank, the records lost since the last note of that."""
        self._waiting: queue.SimpleQueue[tuple[str, float, Record] | None] = queue.SimpleQueue()
        self._thread = (
            threading.Thread(target=self._drain, name="orchestrator-dump", daemon=True) if background else None
        )
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._warn(error.strerror)
        if self._thread:
            self._thread.start()

    def folder(self, rank: str) -> Path:
        return rank_folder(self.root, rank)

    def now(self) -> float:
        return self._epoch_s + time.monotonic()

    def started(self, rank: Rank, pid: int) -> None:
        """A process has taken this rank's place, for the first time or as a replacement."""
        grid = {"rank": rank.name, "tp_rank": rank.tp_rank, "dp_rank": rank.dp_rank, "tp": rank.tp, "dp": rank.dp}
        self.write(rank.name, Document(ABOUT, self._about | grid))
        self.write(rank.name, Event("started", {"format": FORMAT, "pid": pid}))

    def write(self, rank: str, record: Record, at: float | None = None) -> None:
        entry = rank, at or self.now(), record
        if self._thread is None:
            self._store(*entry)
        elif self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(entry)
        else:
            self._lose(rank, "the disk does not keep up")

    def close(self) -> None:
        if self._thread:
            self._waiting.put(None)
            self._thread.join(_CLOSE_S)

    def _drain(self) -> None:
        while entry := self._waiting.get():
            self._store(*entry)

    def _store(self, rank: str, at: float, record: Record) -> None:
        files = Files(self.folder(rank), self.run)
        try:
            if lost := self._lost.get(rank):
                # The last write may have stopped in the middle of a line.
                _append(files[EVENTS], "\n" + _line(at, Event("lost", {"records": lost})))
                del self._lost[rank]
            match record:
                case Event():
                    _append(files[EVENTS], _line(at, record))
                    _append(files[LOG], _stamped(at, _spell(record)))
                case Output(text):
                    _append(files[LOG], _stamped(at, text))
                case Text(name, text):
                    _replace(files[name], text)
                case Document(name, fields):
                    known = json.loads(files[name].read_bytes()) if files[name].exists() else {"format": FORMAT}
                    _replace(files[name], json.dumps(known | dict(fields), indent=1 if name == ABOUT else None) + "\n")
        except (OSError, ValueError, TypeError) as error:
            self._lose(rank, getattr(error, "strerror", None) or str(error))

    def _lose(self, rank: str, why: str) -> None:
        self._lost[rank] = self._lost.get(rank, 0) + 1
        self._warn(why)

    def _warn(self, why: str | None) -> None:
        if not self._warned:
            self._warned = True
            text = f"The debug dump in {self.root} cannot be written: {why}. The ranks carry on, and the dump has gaps."
            with suppress(DumpWarning):  # Not even a filter that makes errors of warnings may stop the ranks.
                warnings.warn(text, DumpWarning, stacklevel=2)


def _line(at: float, event: Event) -> str:
    return json.dumps({"time": round(at, 6), "event": event.kind, **event.fields}) + "\n"


def _spell(event: Event) -> str:
    long = {name: value for name, value in event.fields.items() if name in ("traceback", "stacks")}
    short = (f"{name}={value}" for name, value in event.fields.items() if name not in long and value not in ("", None))
    return "\n".join([" ".join([f"[{event.kind}]", *short]), *filter(None, long.values())])


def _stamped(at: float, text: str) -> str:
    return f"{datetime.fromtimestamp(at, UTC):{_TIME}} {text.rstrip()}\n"


def _put(path: Path, mode: str, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


def _append(path: Path, text: str) -> None:
    _put(path, "a", text)


def _replace(path: Path, text: str) -> None:
    """A reader finds the old text or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        _put(partial, "w", text)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
