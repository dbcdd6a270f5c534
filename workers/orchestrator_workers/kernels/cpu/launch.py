"""Compile a kernel, and bind it to its arguments as one foreign call that runs on torch's own OpenMP threads.

A second pool would spin against torch's whenever the two alternate, as they do in every step.
"""

import ctypes
import hashlib
import struct
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from .language import BFLOAT16, FLOAT16, INT, OPTIONS, WORD, PointerType, primitive
from .target import FEATURES

Bound = Callable[[], object]

_PARALLEL_WORK = 1 << 16
"""Elements touched below which waking the other threads costs more than it saves."""

_ELEMENTS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_NUMBERS = {int: types.int64, float: types.float64}
_compiling = threading.Lock()


@cache
def _openmp() -> ctypes.CDLL | None:
    """The runtime that torch loaded. LLVM's and Intel's export GNU's entry points too."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


@primitive(types.int64)
def _ask(b: ir.IRBuilder, function: ir.Value) -> ir.Value:
    return b.sext(b.call(b.inttoptr(function, ir.FunctionType(WORD, []).as_pointer()), []), INT)


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


@cache
def _compile(kernel: Callable[..., None], job_class: Any, kinds: tuple) -> Any:
    def entry(frame: Any) -> None:
        # The runtime's addresses differ between processes, so cached code must not hold them.
        thread_number, team_size, job = frame[0]
        thread, threads = (_ask(thread_number), _ask(team_size)) if team_size else (0, 1)
        kernel(job, thread, threads)

    # Numba names cache files after the function. It notices changes to this file only, and processes that add different
    # signatures under one name at once can overwrite each other's code. So each variant has a name of its own.
    digest = hashlib.sha256(_sources() + repr((kinds, sorted(FEATURES))).encode()).hexdigest()
    entry.__qualname__ = f"{kernel.__name__}_{digest[:16]}"
    fields = [_NUMBERS.get(kind) or PointerType(_ELEMENTS[kind]) for kind in kinds]
    frame = types.Tuple((types.int64, types.int64, types.NamedTuple(fields, job_class)))
    build = partial(numba.cfunc, types.void(types.CPointer(frame)), **OPTIONS)
    try:
        return build(cache=True)(entry)
    except (OSError, RuntimeError):  # No cache folder can be written.
        return build(cache=False)(entry)


def require_sizes(**expected: tuple[Tensor | None, int]) -> None:
    """Kernels neither broadcast nor check bounds, so each tensor given must hold exactly this many elements."""
    for name, (tensor, size) in expected.items():
        if tensor is not None and tensor.numel() != size:
            raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}, but this call needs {size} elements")


def bind(kernel: Callable[..., None], job: Any, work: int) -> Bound:
    """A call of `kernel(job, thread, threads)` on every thread, without the GIL.

    `job` is a named tuple of ints, floats and contiguous tensors. An empty tensor is a null pointer. So is None, with
    the type of `job.out`, so that optional arguments cost no compilation. `work` is roughly the elements touched.
    """
    kinds: list[Any] = []
    values, held = [], []
    for name, value in zip(job._fields, job, strict=True):
        if isinstance(value, Tensor):
            if not (value.is_cpu and value.is_contiguous() and value.dtype in _ELEMENTS):
                raise ValueError(
                    f"{kernel.__name__} needs `{name}` as a contiguous CPU tensor of floats or indices, but it is "
                    f"{value.dtype} on {value.device} with shape {tuple(value.shape)} and strides {value.stride()}"
                )
            kinds.append(value.dtype)
            values.append(value.data_ptr() if value.numel() else 0)
            held.append(value.untyped_storage())
        else:
            kinds.append(job.out.dtype if value is None else type(value))
            values.append(0 if value is None else value)
    with _compiling:
        function = _compile(kernel, job.__class__, tuple(kinds))

    # All threads or one: GNU's runtime ends the threads that a smaller team leaves out, and must start them again.
    threads = torch.get_num_threads()
    openmp = _openmp() if threads > 1 and work >= _PARALLEL_WORK else None
    queries = (openmp.omp_get_thread_num, openmp.omp_get_num_threads) if openmp else (None, None)
    layout = "qq" + "".join("d" if kind is float else "q" for kind in kinds)
    addresses = [ctypes.cast(query, ctypes.c_void_p).value or 0 for query in queries]  # type: ignore[arg-type]
    frame: Any = ctypes.create_string_buffer(struct.pack(layout, *addresses, *values))
    frame.held = held
    if openmp is None:
        return partial(ctypes.CFUNCTYPE(None, ctypes.c_char_p)(function.address), frame)
    return partial(openmp.GOMP_parallel, ctypes.c_void_p(function.address), frame, threads, 0)
