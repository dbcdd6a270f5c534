"""What the controller needs of an executor."""

import socket
from collections.abc import Mapping, Sequence
from typing import Protocol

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


class Process(Protocol):
    pid: int
    place: Place
    commands: socket.socket
    control: socket.socket

    def alive(self) -> bool: ...

    async def stacks(self) -> str:
        """Where its threads are now. This must work while native code holds the interpreter lock."""

    async def end(self, grace_s: float = 0) -> str:
        """Kill it unless it exits by itself in time, and say how it ended, then what it said last."""


class Executor(Protocol):
    async def start(self, rank: Rank) -> Process: ...

    def keep_spare(self, modules: Sequence[str]) -> None:
        """Have one idle process ready with these modules imported, for the next `start`."""

    async def close(self) -> None: ...
