"""Tells the controller whether this rank is getting further, and takes its order to stop waiting. No torch."""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .protocol.channel import Channel
from .protocol.messages import Abort, Pong


class Monitor:
    """Answers the control socket from a thread of its own, since the main thread may be busy or blocked."""

    def __init__(self, control: socket.socket) -> None:
        self.on_abort: Callable[[int], None] = lambda number: None
        self.on_stack: Callable[[Any], None] = lambda stack: None
        self._channel, self._main = Channel(control), threading.get_ident()
        self._places: set[int] = set()
        threading.Thread(target=self._serve, name="orchestrator-monitor", daemon=True).start()

    def advance(self) -> None:
        """A piece of work has ended, so any place in the code is new again."""
        self._places = set()

    def _serve(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._channel.receive()
                self.on_abort(message.number) if isinstance(message, Abort) else self._channel.send(self._pong())
        os._exit(1)

    def _pong(self) -> Pong:
        """Slow work keeps reaching stacks that it has not been in before. A wait or an endless loop does not."""
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._current_frames()[self._main])]
        self.on_stack(stack)
        places, place = self._places, hash(tuple((id(code), line) for code, line in stack))
        moved = place not in places
        places.add(place)
        return Pong(moved, waiting=any(code.co_name == "_wait_for_peers" for code, _ in stack))
