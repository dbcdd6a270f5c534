"""The actor. It starts one rank at a time as its child, and holds its sockets and files. It never imports torch."""

import asyncio
import ctypes
import os
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import ray

from orchestrator_workers.protocol.messages import Place

from ..child import Child, usable_cores
from . import entry
from .depot import Depot

BEAT_S = 2.0
_LOOK_S = 0.5
"""A death mostly shows at once, as a closed socket. Each look takes a core from the rank for a moment."""
CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Site:
    """Where an actor found itself."""

    node: str
    machine: str
    view: tuple[object, ...]
    address: str
    interface: str
    gpus: tuple[str, ...]
    """As the node's own CUDA_VISIBLE_DEVICES names them."""
    has_cuda: bool
    cores: int
    pid: int


def view() -> tuple[object, ...]:
    """Equal for processes of one node that see the same files, process ids and sockets."""
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid", "net")]
    return ray.get_runtime_context().get_node_id(), os.geteuid(), *spaces


def peer_pid(connection: socket.socket) -> int:
    return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def _has_cuda() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


class Supervisor:
    """Every method runs on the actor's one event loop, whose thread lives as long as the actor."""

    def __init__(self) -> None:
        self._children: dict[int, Child] = {}
        self._sockets: dict[int, list[socket.socket]] = {}
        self._handing_over: asyncio.Task[None] | None = None
        self._depot = Depot()
        self._gpus: tuple[str, ...] = ()

    async def locate(self) -> Site:
        context, address = ray.get_runtime_context(), ray.util.get_node_ip_address()
        self._gpus = tuple(context.get_accelerator_ids().get("GPU", ()))
        names = [name for name, own in psutil.net_if_addrs().items() if address in (one.address for one in own)]
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        hardware = self._gpus, bool(self._gpus) and _has_cuda(), usable_cores()
        return Site(context.get_node_id(), machine, view(), address, (*names, "lo")[0], *hardware, os.getpid())

    async def beat(self, known: int) -> int:
        """The id of a child that has died, as soon as there is one that is not `known`, and otherwise `known`."""
        for _ in range(int(BEAT_S / _LOOK_S)):
            for pid, child in self._children.items():
                if pid != known and not child.alive():
                    return pid
            await asyncio.sleep(_LOOK_S)
        return known

    async def start(self, place: Place, home: entry.Home | None) -> tuple[int, bytes]:
        """The child's id. With a `home` the controller is on this host, and also gets where to fetch the sockets."""
        for pid in list(self._children):
            await self._children.pop(pid).end()
        imports, theirs = socket.socketpair()
        with theirs:
            child = Child(place, entry=partial(entry.run, home or theirs, self._gpus))
        self._children[child.pid] = child
        if home is None:
            self._sockets[child.pid] = [child.commands, child.control, imports]
            for connection in self._sockets[child.pid]:
                connection.setblocking(False)
            return child.pid, b""
        imports.close()
        door = socket.socket(socket.AF_UNIX)
        door.bind("")  # The kernel picks a name, outside any file system.
        door.listen()
        door.setblocking(False)
        self._handing_over = asyncio.create_task(_hand_over(door, child, home.pid))
        return child.pid, door.getsockname()

    async def read(self, pid: int, channel: int) -> bytes:
        """All that the rank has said since the last call, or nothing once it has gone."""
        with suppress(OSError, KeyError):
            connection = self._sockets[pid][channel]
            if data := await asyncio.get_running_loop().sock_recv(connection, CHUNK_BYTES):
                return data
        return b""

    async def write(self, pid: int, channel: int, data: bytes) -> None:
        with suppress(OSError, KeyError):
            await asyncio.get_running_loop().sock_sendall(self._sockets[pid][channel], data)

    async def stacks(self, pid: int) -> str:
        return await self._children[pid].stacks() if pid in self._children else ""

    async def end(self, pid: int, grace_s: float) -> str:
        ending = await self._children[pid].end(grace_s) if pid in self._children else "its process has ended"
        for connection in self._sockets.pop(pid, ()):
            # This wakes the reads and writes that still wait, and the socket closes with the last of them.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        return ending

    async def depot(self, method: str, *arguments: object) -> object:
        try:
            return await asyncio.to_thread(getattr(self._depot, method), *arguments)
        except OSError as error:
            return error


async def _hand_over(door: socket.socket, child: Child, controller: int) -> None:
    with door, child.commands, child.control:
        while True:
            visitor, _ = await asyncio.get_running_loop().sock_accept(door)
            with visitor:
                if peer_pid(visitor) == controller:  # Any process of this host may knock.
                    socket.send_fds(visitor, [b"."], [child.commands.fileno(), child.control.fileno()])
                    return
