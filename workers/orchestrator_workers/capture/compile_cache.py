"""Protects torch's compile cache from truncated files, which it would load, or crash on.

The cache's own key already covers the traced code, shapes, types, device and library versions. Split points and
sharding change the traced code, so they can never meet an old entry.
"""

import functools
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import compat

_LEDGER = "orchestrator-sizes"
"""Holds an empty file for each entry, with the entry's size in its name, so the ledger cannot be truncated itself."""


def _entries(root: Path) -> Iterator[tuple[Path, str, os.stat_result]]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in (_LEDGER, "locks")]
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):  # Another process is at work here too.
                yield path, hashlib.sha256(os.fsencode(path.relative_to(root))).hexdigest()[:32], path.stat()


@functools.cache
def _remove_truncated(root: Path) -> None:
    """Only a file that has shrunk counts: one that was still being written when it was noted can only have grown."""
    notes = {note.name.partition("-")[0]: note for note in sorted((root / _LEDGER).glob("*-*"))}
    for path, key, status in list(_entries(root)):
        if key in notes and status.st_size < int(notes[key].name.partition("-")[2]):
            if "triton" in path.relative_to(root).parts:  # A kernel's files are only found all together.
                shutil.rmtree(path.parent, ignore_errors=True)
            for stale in (path, *(root / _LEDGER).glob(f"{key}-*")):
                stale.unlink(missing_ok=True)


@contextmanager
def checked_cache() -> Iterator[None]:
    root, start = Path(compat.compile_cache_folder()), time.time()
    (root / _LEDGER).mkdir(exist_ok=True)
    _remove_truncated(root)
    yield
    for _, key, status in _entries(root):
        if status.st_mtime >= start - 1:
            (root / _LEDGER / f"{key}-{status.st_size:020}").touch()
