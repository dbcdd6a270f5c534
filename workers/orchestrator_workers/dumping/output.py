"""Copies what a rank prints, logs and warns of to its dump, including what native code writes.

Standard output and error each go to a spool, from which the rank passes them on. A pipe would block native code that
holds the interpreter lock, and would lose what a crashing rank says last.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TextIO

from ..patching import override

SPOOLS = {1: "ORCHESTRATOR_STDOUT_SPOOL", 2: "ORCHESTRATOR_STDERR_SPOOL"}
"""For each descriptor, the variable that holds its spool's path."""
_HEADER_BYTES = 8
"""They count the bytes that have been passed on."""


def new_spool() -> int:
    spool = os.memfd_create("orchestrator-output")
    os.ftruncate(spool, _HEADER_BYTES)
    return spool


def pass_on(spool: int, target: int) -> bytes:
    """Write what is new in the spool to `target`, and return it."""
    done = int.from_bytes(os.pread(spool, _HEADER_BYTES, 0))
    data = rest = os.pread(spool, os.fstat(spool).st_size - _HEADER_BYTES - done, _HEADER_BYTES + done)
    os.pwrite(spool, (done + len(data)).to_bytes(_HEADER_BYTES), 0)
    with suppress(OSError):  # The dump still gets it.
        while rest:
            rest = rest[os.write(target, rest) :]
    return data


@contextmanager
def copied_to(send: Callable[[str], None]) -> Iterator[None]:
    """Native output is passed on with Python's next, or at the end."""
    streams = [stream for stream in {sys.stdout, sys.stderr} if stream]
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()  # What a call left in the buffer may be a request.
    owner, lock = (os.getpid(), threading.get_ident()), threading.RLock()
    targets, unsent = dict[int, int](), defaultdict[int, bytearray](bytearray)

    def pump(last: bool = False) -> None:
        with lock:
            for spool, target in targets.items():
                (text := unsent[spool]).extend(pass_on(spool, target))
                # Only one thread may use the socket. What the others print goes with its next line.
                if threading.get_ident() == owner[1] and text and (last or text.endswith(b"\n")):
                    send(unsent.pop(spool).decode(errors="replace"))
            if last:
                targets.clear()

    def write(stream: TextIO, original: Callable[[str], int], text: str) -> int:
        count = original(text)
        if os.getpid() == owner[0]:
            stream.flush()
            pump()
        return count

    with ExitStack() as files, ExitStack() as redirected:
        for descriptor, variable in SPOOLS.items():
            with suppress(KeyError, OSError):  # Without a spool, or without the stream, there is nothing to copy.
                spool = files.enter_context(open(os.environ[variable], "r+b", buffering=0))
                target = files.enter_context(open(os.dup(descriptor), "wb", buffering=0))
                targets[spool.fileno()] = target.fileno()
                redirected.callback(os.dup2, target.fileno(), descriptor)
                with open(spool.name, "ab") as appending:
                    os.dup2(appending.fileno(), descriptor)
        files.callback(pump, last=True)
        for stream in streams:
            # Log handlers hold on to the streams, so it is their `write` that is replaced.
            redirected.enter_context(override(stream, "write", partial(write, stream, stream.write)))
        yield
