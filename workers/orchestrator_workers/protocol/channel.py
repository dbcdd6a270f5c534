"""Messages on a socket pair that only the controller and one rank hold."""

import os
import pickle
import select
import socket
import struct
import time
from typing import Any

HEADER = struct.Struct("<Q")
SPIN_S = 0.0005


def encode(message: object) -> bytes:
    body = pickle.dumps(message, protocol=5)
    return HEADER.pack(len(body)) + body


class Channel:
    """The rank's end. It blocks, and raises EOFError once the controller has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        self._connection.sendall(encode(message))

    def ready(self) -> bool:
        return bool(self._poll.poll(0))

    def wait(self, bell: int | None) -> bool:
        """Until a command is there, or the `bell` pipe has been rung. Returns whether it has been, as that goes first.

        It stays awake a moment: calls come in runs, and waking a blocked process takes longer than a small call.
        """
        either = select.poll()
        for descriptor in (self._connection.fileno(), bell) if bell else (self._connection.fileno(),):
            either.register(descriptor, select.POLLIN)
        deadline = time.perf_counter() + SPIN_S
        while not (ready := either.poll(0 if time.perf_counter() < deadline else None)):
            os.sched_yield()
        # The bell may have been looked at just before it rang, and the socket just after the next command came.
        return ready[-1][0] == bell or (bell, select.POLLIN) in either.poll(0)

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._connection.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
