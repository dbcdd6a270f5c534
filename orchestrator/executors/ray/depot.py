"""A supervisor's copies of the controller's files. They are deleted when it ends, however it ends."""

import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

# Ray kills an actor and its children outright, so the one who cleans up must be no child of it.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


class File(NamedTuple):
    name: str
    size: int
    changed_ns: int


def listing(root: str, names: Iterable[str]) -> tuple[File, ...]:
    stats = {name: os.stat(Path(root, name)) for name in names}
    return tuple(File(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())


def holds(root: str, files: tuple[File, ...]) -> bool:
    try:
        return listing(root, (file.name for file in files)) == files
    except OSError:
        return False


class Depot:
    def __init__(self) -> None:
        self._folder: str | None = None
        self._lock = threading.Lock()

    holds = staticmethod(holds)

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

    def link(self, folder: str, other: str) -> None:
        """Share the copy that another supervisor on this node has."""
        shutil.copytree(other, folder, copy_function=os.link, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])

    def delete(self, folder: str) -> None:
        shutil.rmtree(Path(folder).parent, ignore_errors=True)
