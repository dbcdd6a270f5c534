"""How users' values travel: small ones as bytes in a message, models and weights in anonymous shared memory."""

import ctypes
import functools
import io
import marshal
import os
import pickle
import pkgutil
import sys
import types
import weakref
from typing import Any

import cloudpickle
import torch

from .messages import ParcelAddress


@functools.cache
def _send_by_value_unless_importable(module_name: str) -> None:
    """A module that was loaded from a path, and not by name, cannot be imported again inside a rank."""
    top = module_name.partition(".")[0]
    if module_name == "__main__" or module_name not in sys.modules:
        return
    if not any(finder.find_spec(top, None) for finder in sys.meta_path):
        cloudpickle.register_pickle_by_value(sys.modules[module_name])


class _CodePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which our messages cite.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, (type, types.FunctionType)) and isinstance(value.__module__, str):
            _send_by_value_unless_importable(value.__module__)
        return super().reducer_override(value)


class _ValuePickler(_CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
            dense = value.cpu().resolve_conj().resolve_neg().contiguous()
            memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
            memory.owner = dense
            return _tensor, (pickle.PickleBuffer(memory), dense.dtype, tuple(dense.shape))
        return super().reducer_override(value)


class _AnswerPickler(_ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        # A class of the user's script came here by value. Sent back so, it would overwrite the original's methods.
        if isinstance(value, type) and value.__module__ == "__main__" and "<locals>" not in value.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)


def _tensor(memory: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape) if memory else torch.empty(shape, dtype=dtype)


def dumps(value: Any, *, answer: bool = False) -> bytes:
    """A copy of `value` whose tensors arrive on the CPU. An `answer` goes from a rank to the controller."""
    file = io.BytesIO()
    (_AnswerPickler if answer else _ValuePickler)(file, protocol=5).dump(value)
    return file.getvalue()


loads = pickle.loads


def open_parcel(address: ParcelAddress) -> Any:
    """The value, with its tensors mapped copy-on-write: only what a rank touches is read."""
    return torch.load(address.path, map_location="cpu", mmap=True, weights_only=False)


class Parcel:
    """A snapshot of a large value. It has no name in any file system, so it ends with its owner."""

    def __init__(self, value: Any) -> None:
        descriptor = os.memfd_create("orchestrator-parcel")
        self.close = weakref.finalize(self, os.close, descriptor)
        self.address = ParcelAddress(f"/proc/{os.getpid()}/fd/{descriptor}")
        pickler: Any = types.SimpleNamespace(__name__="cloudpickle", Pickler=_CodePickler)
        with open(descriptor, "wb", closefd=False) as file:
            torch.save(value, file, pickle_module=pickler)
