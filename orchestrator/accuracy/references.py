"""Stored scores, by model, dtype and path."""

import fcntl
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

from ..config import dtype_name
from ..output import rewrite
from ..prompts import read_file
from .paths import RunPath

FORMAT = 1


class References:
    """One model's scores on one task. `task` is a digest of the questions and of how they are asked."""

    def __init__(self, file: Path, model: str, task: str) -> None:
        self._file, self._task = file, task
        self._model = self._name(Path(), model)
        self._stored = self._read()

    def _name(self, start: Path, model: str) -> str:
        """A folder is named from the file's own, so that the two can move together."""
        folder = start / os.path.expanduser(model)
        return os.path.relpath(folder.resolve(), self._file.parent.resolve()) if folder.is_dir() else model

    def _read(self) -> dict[str, Any]:
        return read_file(self._file, _parse) if self._file.exists() else {"format": FORMAT, "scores": []}

    def _entries(self, path: RunPath) -> dict[str | None, float]:
        found: dict[str | None, float] = {}
        for entry in self._stored["scores"]:
            ours = str(_path_of(entry)) == str(path) and self._name(self._file.parent, entry["model"]) == self._model
            if ours and found.setdefault(entry.get("task"), entry["accuracy"]) != entry["accuracy"]:
                raise UsageError(f"{self._file} holds two scores for {self._model} on {path}. Delete one.")
        return found

    def score(self, path: RunPath) -> float | None:
        """An entry without a task, as one might type it, counts for any task."""
        entries = self._entries(path)
        return entries.get(self._task, entries.get(None))

    def has_another_task(self, path: RunPath) -> bool:
        return bool(self._entries(path).keys() - {self._task, None})

    def record(self, path: RunPath, accuracy: float, n: int, data: str) -> None:
        """It only adds, so that no run can lower a score until it passes."""
        folder = os.open(self._file.resolve().parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Runs of other paths may be recording too.
            self._stored = self._read()
            if self.score(path) is None:
                key = {"model": self._model, "dtype": path.dtype, "path": path.name}
                self._stored["scores"].append(key | {"accuracy": accuracy, "n": n, "data": data, "task": self._task})
                rewrite(self._file, json.dumps(self._stored, indent=2) + "\n")
        finally:
            os.close(folder)


def _path_of(entry: dict[str, Any]) -> RunPath:
    return replace(RunPath.parse(entry["path"], {}), dtype=dtype_name(entry["dtype"]))


def _parse(text: str) -> dict[str, Any]:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not JSON ({error}).") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT or not isinstance(stored.get("scores"), list):
        raise UsageError(f'this release reads references of the form {{"format": {FORMAT}, "scores": [...]}}.')
    for number, entry in enumerate(stored["scores"], 1):
        names = [entry.get(key) for key in ("model", "dtype", "path")] if isinstance(entry, dict) else [None]
        if not all(isinstance(name, str) for name in names) or not isinstance(entry.get("task"), str | None):
            raise UsageError(f'score {number} needs a "model", a "dtype" and a "path", each as text.')
        accuracy = entry.get("accuracy")
        if type(accuracy) not in (int, float) or not 0 <= accuracy <= 100:
            raise UsageError(f'score {number} needs an "accuracy" from 0 to 100, not {accuracy!r}.')
        if 0 < accuracy < 1 and "task" not in entry:  # Read as points, a fraction would let everything pass.
            raise UsageError(f"score {number} is {accuracy}. Write it in points, such as {100 * accuracy:g}.")
        _path_of(entry)
    return stored
