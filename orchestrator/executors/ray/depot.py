"""A supervisor's copies of the controller's files. They are deleted when it ends, however it ends."""

import os
import shutil
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_SMALL = 1 << 20
# Ray kills an actor and its children outright, so the one who cleans up must be no child of it.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


class File(NamedTuple):
    name: str
    size: int
    version: int
    """A checksum of a small file, and the time of a large one's last change."""


def listing(root: str, names: Iterable[str]) -> tuple[File, ...]:
    def describe(name: str) -> File:
        stat = (path := Path(root, name)).stat()
        return File(name, stat.st_size, zlib.crc32(path.read_bytes()) if stat.st_size <= _SMALL else stat.st_mtime_ns)

    return tuple(map(describe, names))


class Depot:
    def __init__(self) -> None:
        self._folder: str | None = None
        self._lock = threading.Lock()

    def holds(self, root: str, files: tuple[File, ...]) -> bool:
        try:
            return listing(root, (file.name for file in files)) == files
        except OSError:
            return False

    def make(self, name: str) -> str:
        """A new, empty folder of this name."""
        with self._lock:
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="orchestrator-")
                ending, self._held_open = os.pipe()
                command, quiet = ["sh", "-c", _CLEAN_UP, self._folder], subprocess.DEVNULL
                subprocess.run(command, stdin=ending, stdout=quiet, stderr=quiet, start_new_session=True)
                os.close(ending)
        folder = Path(tempfile.mkdtemp(dir=self._folder), name or "files")
        folder.mkdir()
        return str(folder)

    def write(self, folder: str, pieces: Sequence[tuple[str, int, bytes]]) -> None:
        for name, offset, data in pieces:
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(offset)
                file.write(data)

    def link(self, folder: str, other: str, names: Sequence[str]) -> bool:
        """Share the copy that another supervisor on this node has, unless that one has just ended."""
        try:
            for name in names:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                os.link(Path(other, name), Path(folder, name))
        except OSError:
            return False
        return True

    def delete(self, folder: str) -> None:
        shutil.rmtree(Path(folder).parent, ignore_errors=True)
