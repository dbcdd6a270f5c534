"""Compiles many kernels at once. Triton takes most of a second for each, and much of that is Python."""

import gc
import hashlib
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager, triton_key

from ... import compat

_MOST_S = 30
_NOTE = "built"


def get_ready() -> None:
    """What Triton does once in a process: hash its own files, and build its way to the driver."""
    triton_key()
    triton.runtime.driver.active.get_current_target()


@contextmanager
def only_building(workers: int) -> Iterator[set[str]]:
    """Within this, our operators give zeros, and child processes compile the kernels that Triton's cache lacks.

    It gives the names of those kernels.
    A child never touches the device. Whatever becomes of it, the first real launch still compiles what is missing.
    """
    children, started = list[int](), set[str]()

    def compile_in_a_child(key: str, fn: Any, **_: Any) -> bool:
        """Returns whether to skip the launch."""
        if not fn.module.startswith(__package__):
            return False
        name = hashlib.sha256(f"{triton_key()}{fn.jit_function.cache_key}{key}".encode()).hexdigest()
        if name in started:
            return True
        if (notes := get_cache_manager(name)).get_file(_NOTE):
            return False
        started.add(name)
        if len(children) >= workers:
            _collect(children.pop(0))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About other threads' locks.
            child = os.fork()
        if child:
            children.append(child)
            return True

        def finish(key: str, fn: Any, compile: dict[str, Any], **_: Any) -> None:
            kernel = fn.jit_function.device_caches[compile["device"]][0][key]
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            notes.put("", _NOTE)
            os._exit(0)

        gc.disable()  # It would free the parent's tensors and graphs.
        signal.alarm(_MOST_S)
        triton.knobs.runtime.jit_post_compile_hook = finish
        return False

    get_ready()
    with triton.knobs.runtime.scope(), _Zeros():
        triton.knobs.runtime.jit_cache_hook = compile_in_a_child
        try:
            yield started
        finally:
            for child in children:
                _collect(child)


class _Zeros(compat.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parent = os.getpid()
        try:
            result = op(*args, **(kwargs or {}))
        finally:
            if os.getpid() != parent:  # The compiler has failed, and a child must never go on with the model's code.
                os._exit(1)
        return result.zero_() if op.namespace == "orchestrator" else result


def _collect(child: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(child, 0)
