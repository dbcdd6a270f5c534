"""Messages on a socket pair that only the controller and one rank hold."""

import os
import pickle
import select
import socket
import struct
import time
from typing import Any

HEADER = struct.Struct("<Q")
_SPIN_S = 0.0005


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

    def linger(self) -> None:
        """Stay awake a moment: calls come in runs, and waking a blocked process takes longer than a small call."""
        deadline = time.perf_counter() + _SPIN_S
        while not self.ready() and time.perf_counter() < deadline:
            os.sched_yield()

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
