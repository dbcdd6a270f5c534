"""One rank's process, as a child of this one. Both executors start it so. Nothing here imports torch."""

import asyncio
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator_workers.dumping.last_line import LastLine
from orchestrator_workers.main import STACKS_SIGNAL, main
from orchestrator_workers.protocol.messages import Place

from .base import ENVIRONMENT

_starting = threading.Lock()
_SOCKET_BYTES = 4 << 20


def usable_cores() -> int:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    with suppress(OSError, ValueError):  # A container's quota; "max" means none.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


class _ScriptWithoutAFile(types.ModuleType):
    """Stands in for `__main__` while a child starts, so that the child finds no script to run again.

    Other threads that look something up in `__main__` meanwhile still find it.
    """

    def __init__(self, script: types.ModuleType) -> None:
        super().__init__("__main__")
        self._script = script

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":
            raise AttributeError(name)
        return getattr(self._script, name)


class Child:
    local = True

    def __init__(self, place: Place, preload: Sequence[str] = (), entry: Callable[..., None] = main) -> None:
        """Call it from a thread that outlives the rank: the kernel kills the child when this thread ends."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(2)), strict=True)
        self.commands, self.control = ours
        # A pipe, because a stack dump is hundreds of tiny writes, which would fill a socket and block the rank.
        self._stacks, stacks = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._stacks.fileno(), False)
        for connection in (ours[0], theirs[0]):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(place.threads))
        quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
        self._last_line = LastLine()
        environment = {**ENVIRONMENT, **threads, **quiet, **self._last_line.environment}
        arguments = (*theirs, stacks, os.getpid(), environment, tuple(preload))
        self._process = multiprocessing.get_context("spawn").Process(target=entry, args=arguments, daemon=True)
        with _starting:
            script = sys.modules["__main__"]
            sys.modules["__main__"] = _ScriptWithoutAFile(script)
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = script
                for end in (*theirs, stacks):
                    end.close()
        self.pid, self.place = self._process.pid or 0, place
        self._ending: str | None = None

    def alive(self) -> bool:
        try:
            return self._ending is None and not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # Other code in this process has collected it.
            return False

    async def provide(self, command: Any) -> Any:
        return command

    async def stacks(self) -> str:
        if self.alive():
            os.kill(self.pid, STACKS_SIGNAL)
            os.kill(self.pid, signal.SIGCONT)  # A stopped process handles no signal.
            await asyncio.sleep(0.2)
        return self._last_words()

    async def end(self, grace_s: float = 0) -> str:
        deadline = time.monotonic() + grace_s
        while self.alive() and time.monotonic() < deadline + 60:
            if time.monotonic() >= deadline:
                self._process.kill()
            await asyncio.sleep(0.002)
        if self._ending is None:
            code = self._process.exitcode
            how = f"exited with code {code}" if code is not None and code >= 0 else "was killed"
            how += f" by {signal.Signals(-code).name}" if code is not None and code < 0 else ""
            self._ending = f"its process {how}\n{self._last_words()}{self._last_line.take()}"
            self._stacks.close()
            if code is not None:
                self._process.close()
        return self._ending

    async def discard(self) -> None:
        """End a process that was never connected."""
        await self.end()
        self.commands.close()
        self.control.close()

    def _last_words(self) -> str:
        with suppress(OSError):
            return os.read(self._stacks.fileno(), 1 << 20).decode(errors="replace")
        return ""
