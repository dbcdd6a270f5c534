"""What the controller needs of an executor."""

import socket
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from orchestrator_workers.protocol.errors import OrchestratorError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import Place

ENVIRONMENT: Mapping[str, str] = {
    # The controller watches the ranks. torch's own watchdogs would kill, or hold up, the healthy peer of a rank that
    # failed. "Blocking wait" is what keeps the watchdog thread from starting; our collectives never call `wait`.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_FR_BUFFER_SIZE": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "NCCL_RAS_ENABLE": "0",  # It listens on a fixed port.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}


class NoRoom(OrchestratorError):
    """There is no place for some ranks now. There may be later."""


class Process(Protocol):
    pid: int
    place: Place
    local: bool
    """It is on the controller's own host: the sockets reach it directly, and each can open the other's /proc paths."""
    commands: socket.socket
    control: socket.socket

    def alive(self) -> bool: ...

    async def provide(self, command: Any) -> Any:
        """The same `Identify`, `Load` or `UpdateWeights`, naming files that this rank can open."""

    async def stacks(self) -> str:
        """Where its threads are now. This must work while native code holds the interpreter lock."""

    async def end(self, grace_s: float = 0) -> str:
        """Kill it unless it exits by itself in time, and say how it ended, then what it said last."""


class Executor(Protocol):
    async def reserve(self, ranks: Sequence[Rank]) -> None:
        """Find places for the ranks of whole replicas, or wait for those that they lost. Raises `NoRoom`."""

    async def release(self, ranks: Sequence[Rank]) -> None:
        """Give up the places of ranks that have ended."""

    async def start(self, rank: Rank) -> Process:
        """Raises `NoRoom`, without a long wait, if the rank's place has gone."""

    def keep_spare(self, modules: Sequence[str]) -> None:
        """Have one idle process ready with these modules imported, for the next `start`."""

    async def close(self) -> None: ...
