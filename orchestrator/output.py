"""What the commands write: notes to standard error, answers to standard output, and rows to a file."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prompts and answers stay text: a terminal is sent none of their control codes."""
    printable = _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)
    try:
        print(printable.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough, but the output file is still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write to {path}: there is no folder {path.parent}.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"Cannot write to {path}.")


def write(path: Path, mode: str, text: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write to {path}: {error.strerror}.") from error


def rewrite(path: Path, text: str) -> None:
    """Whatever interrupts this, the file has its old text or the new."""
    target = path.resolve()
    new = target.with_name(f"{target.name}.{os.getpid()}")
    write(new, "x", text)
    if target.exists():
        new.chmod(target.stat().st_mode)
    new.replace(target)


class Output:
    """Rows are written as they arrive, so an interrupted run keeps them, and are put in order at the end."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._rows = path, dict[int, str]()
        if path:
            check_writable(path)

    def add(self, index: int, row: dict[str, Any]) -> None:
        if self._path:
            line = json.dumps({"index": index, **row}) + "\n"
            write(self._path, "a" if self._rows else "w", line)
            self._rows[index] = line

    def finish(self) -> None:
        if self._path and not self._rows:
            write(self._path, "w", "")
        elif self._path and self._path.is_file() and list(self._rows) != sorted(self._rows):
            rewrite(self._path, "".join(line for _, line in sorted(self._rows.items())))
