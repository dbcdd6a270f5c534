"""Runs first in a rank's process under Ray, so that it finds the user's code as a child of the controller would."""

import json
import os
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from orchestrator_workers.main import main

_OURS = ("orchestrator", "orchestrator_workers")


@dataclass(frozen=True)
class Home:
    """What a rank on the controller's own host takes over from it."""

    pid: int
    path: list[str]
    folder: str


class _Finder:
    """Asks the controller for each top-level module first, so an older copy on this node never stands in for it."""

    def __init__(self, controller: socket.socket) -> None:
        controller.setblocking(True)
        controller.set_inheritable(False)
        self._file, self._lock, self._pid = controller.makefile("rw", encoding="utf-8"), threading.Lock(), os.getpid()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.isidentifier() or name in sys.stdlib_module_names or name in _OURS or os.getpid() != self._pid:
            return None
        with self._lock:
            print(name, file=self._file, flush=True)
            folders = json.loads(self._file.readline() or "[]")
        if isinstance(folders, str):
            raise ImportError(folders, name=name)
        spec = PathFinder.find_spec(name, folders)
        if spec and spec.origin is None:  # A namespace package would look for its parts on sys.path again.
            spec.submodule_search_locations = [os.path.join(folder, name) for folder in folders]
        return spec


def run(code: Home | socket.socket, gpus: Sequence[str], *arguments: Any) -> None:
    if gpus:  # Ray can be told to leave the variable alone.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if isinstance(code, Home):
        sys.path[:] = dict.fromkeys([*code.path, *sys.path])
        with suppress(OSError):
            os.chdir(code.folder)
    else:
        sys.meta_path.insert(0, _Finder(code))
    main(*arguments)
