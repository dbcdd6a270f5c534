"""Copies what a rank prints, logs and warns of to its dump."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ..patching import override


@contextmanager
def copied_to(send: Callable[[str], None]) -> Iterator[None]:
    """Log handlers hold on to the streams, so it is their `write` that is replaced."""
    owner, parts = (os.getpid(), threading.get_ident()), deque[str]()

    def flush() -> None:
        if text := "".join(parts.popleft() for _ in range(len(parts))):
            send(text)

    def write(original: Callable[[str], int], text: str) -> int:
        count = original(text)
        parts.append(text)
        # Only one thread may use the socket. What the others print goes with its next line.
        if text.endswith("\n") and (os.getpid(), threading.get_ident()) == owner:
            flush()
        return count

    with ExitStack() as stack:
        stack.callback(flush)
        for stream in filter(None, {sys.stdout, sys.stderr}):
            stack.enter_context(override(stream, "write", partial(write, stream.write)))
        yield
