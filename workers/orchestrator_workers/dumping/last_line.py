"""The line of the model that a rank ran last, kept where it outlives the rank: SIGKILL leaves no time for last words.

The process that started the rank owns a page of memory and the spools of its output, and the rank writes to them.
"""

import functools
import linecache
import mmap
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

from ..protocol.errors import is_model_file
from ..protocol.redaction import without_secrets
from .output import SPOOLS, new_spool, pass_on

WORKER_FILE = "/orchestrator_workers/worker.py"
_VARIABLE = "ORCHESTRATOR_LAST_LINE_PAGE"
_PRINTED = "\nIts last output:\n"
_MOST_PRINTED_BYTES = 10_000
_RUNNING, _SEEN = b"R", b"S"
_WORDS = {_RUNNING: "It was running", _SEEN: "It was last seen at"}
_SENTENCE = re.compile(rf"^({'|'.join(_WORDS.values())}) (.+:\d+)$", re.MULTILINE)


class LastLine:
    """The owner's end. The rank must be started with `environment`."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("orchestrator-last-line")
        os.ftruncate(self._descriptor, mmap.PAGESIZE)
        self._spools = {descriptor: new_spool() for descriptor in SPOOLS}
        owned = {_VARIABLE: self._descriptor} | {SPOOLS[target]: spool for target, spool in self._spools.items()}
        self._close = weakref.finalize(self, lambda: list(map(os.close, owned.values())))
        self._close.atexit = False
        self.environment = {name: f"/proc/{os.getpid()}/fd/{descriptor}" for name, descriptor in owned.items()}

    def take(self) -> str:
        """Once the rank has ended: what to add to its last words, or nothing if it kept no dump."""
        if not self._close.alive:
            return ""
        note = os.pread(self._descriptor, mmap.PAGESIZE, 0).partition(b"\0")[0]
        printed = b"".join(pass_on(spool, target) for target, spool in self._spools.items())[-_MOST_PRINTED_BYTES:]
        self._close()
        line = f"\n{_WORDS[note[:1]]} {note[1:].decode(errors='replace')}\n" if note[1:] else ""
        return line + (_PRINTED + printed.decode(errors="replace") if printed else "")


def last_output(last_words: str) -> str:
    """What the rank had no time to pass on."""
    return last_words.partition(_PRINTED)[2]


def parse(last_words: str) -> tuple[str, bool]:
    """The line that `take` gave, and whether the rank ended in that very line."""
    found = _SENTENCE.search(last_words)
    return (found[2], found[1] == _WORDS[_RUNNING]) if found else ("", False)


def code_at(where: str) -> str:
    """The dump is often read where the source is not."""
    file, _, line = where.rpartition(":")
    return without_secrets(linecache.getline(file, int(line)).strip())[:200] if line.isdecimal() else ""


def _is_model(code: CodeType) -> bool:
    """The methods that Python writes for dataclasses and named tuples, ours included, come from "<string>"."""
    generated = code.co_filename == "<string>" and code.co_name.startswith(("__", "<lambda>"))
    return not generated and is_model_file(code.co_filename)


@functools.cache
def _note(file: str, line: int) -> bytes:
    return _RUNNING + f"{file}:{line}".encode(errors="replace")[2 - mmap.PAGESIZE :] + b"\0"


class Tracer:
    """The rank's end."""

    def __init__(self) -> None:
        self._page: Any = bytearray(mmap.PAGESIZE)
        with suppress(KeyError, OSError), open(os.environ[_VARIABLE], "r+b") as file:
            self._page = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        self._exact = False

    @contextmanager
    def following(self, on: bool = True) -> Iterator[None]:
        """Note every line of the model that this thread runs. A debugger that is attached comes first."""
        before = sys.gettrace()
        if before not in (None, self._called):
            yield
            return
        sys.settrace(self._called if on else None)
        outer, self._exact = self._exact, on
        try:
            yield
        finally:
            sys.settrace(before)
            self._exact = outer

    def sample(self, stack: Iterable[tuple[CodeType, int]]) -> None:
        """For the times when following would cost too much. `stack` starts with the innermost frame."""
        found = None
        for code, line in () if self._exact else stack:
            if found and code.co_filename.endswith(WORKER_FILE):  # What started the worker is not the model.
                self._write(_SEEN + found[1:])
                return
            found = found or (_note(code.co_filename, line) if _is_model(code) else None)

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._moved if _is_model(frame.f_code) else None

    def _moved(self, frame: FrameType | None, event: str, argument: Any) -> Any:
        if event == "return" and frame:  # The rest of the caller's line comes next, and has no event of its own.
            frame = frame.f_back
            while frame and frame.f_trace is None:
                frame = frame.f_back
        if frame:
            self._write(_note(frame.f_code.co_filename, frame.f_lineno))
        else:
            self._page[:1] = _SEEN
        return self._moved

    def _write(self, note: bytes) -> None:
        self._page[: len(note)] = note
