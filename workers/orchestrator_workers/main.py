"""Where a rank's process starts. Nothing here imports torch, so the process is watched while it does."""

import ctypes
import faulthandler
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from .monitor import Monitor
from .protocol.channel import Channel

_PR_SET_PDEATHSIG = 1
STACKS_SIGNAL = signal.SIGUSR1


def main(
    commands: socket.socket,
    control: socket.socket,
    stacks: Connection,
    parent: int,
    environment: Mapping[str, str],
    preload: Sequence[str],
) -> None:
    # The kernel ends this process with its parent, even while native code holds the interpreter lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group; the controller decides.
    for connection in (commands, control, stacks):
        os.set_inheritable(connection.fileno(), False)
    faulthandler.enable(stacks.fileno(), all_threads=False)
    faulthandler.register(STACKS_SIGNAL, stacks.fileno())
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    # Under "spawn", a lock such as tqdm's is a named semaphore, which a rank's abrupt exit would leak. A rank is a
    # daemon and so starts no such process: the method decides nothing else.
    multiprocessing.set_start_method("fork", force=True)
    monitor = Monitor(control)
    code = 1
    try:
        from .worker import Worker

        for name in preload:
            with suppress(ImportError):
                importlib.import_module(name)
        Worker(Channel(commands), monitor).serve()
        code = 0
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        os.write(stacks.fileno(), traceback.format_exc().encode())
    finally:
        # A normal exit would wait for threads and communicators, which a failed peer can hold for good.
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
