"""Compiles many kernels at once. Triton takes most of a second for each, and much of that is Python."""

import gc
import hashlib
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import triton
from triton.runtime.cache import get_cache_manager, triton_key

from ... import compat

_MOST_S = 30
_NOTE = "built"


def get_ready() -> None:
    """What Triton does once in a process: hash its own files, and build its way to the driver."""
    triton_key()
    triton.runtime.driver.active.get_current_target()


class Builder:
    """Child processes compile into Triton's cache, and leaving the block waits for them.

    A child never touches the device. Whatever becomes of it, the first real launch still compiles what is missing.
    """

    def __init__(self, workers: int) -> None:
        self.started: set[str] = set()
        self._workers, self._children = workers, list[int]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for child in self._children:
            _collect(child)

    @contextmanager
    def in_place_of_launches(self) -> Iterator[None]:
        """Within this, our operators give zeros, and each kernel that the cache lacks is handed to a child."""
        get_ready()
        with triton.knobs.runtime.scope(), _Zeros():
            triton.knobs.runtime.jit_cache_hook = self._hand_over
            yield

    def _hand_over(self, key: str, fn: Any, **_: Any) -> bool:
        """Returns whether to skip the launch. A child returns too, into Triton's usual way of compiling."""
        name = hashlib.sha256(f"{triton_key()}{fn.jit_function.cache_key}{key}".encode()).hexdigest()
        if name in self.started:
            return True
        if not fn.module.startswith(__package__) or (notes := get_cache_manager(name)).get_file(_NOTE):
            return False
        self.started.add(name)
        if len(self._children) >= 2 * self._workers:
            _collect(self._children.pop(0))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About other threads' locks.
            child = os.fork()
        if child:
            self._children.append(child)
            return True

        def finish(key: str, fn: Any, compile: dict[str, Any], **_: Any) -> None:
            kernel = fn.jit_function.device_caches[compile["device"]][0][key]
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            notes.put("", _NOTE)
            os._exit(0)

        gc.disable()  # It would free the parent's tensors and graphs.
        signal.alarm(_MOST_S)
        os.nice(5)
        triton.knobs.runtime.jit_post_compile_hook = finish
        return False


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
