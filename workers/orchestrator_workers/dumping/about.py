"""What a dump says about a rank's machine and model."""

import os
import platform
from typing import Any

import psutil
import torch
from torch import nn

from .. import releases
from ..protocol.redaction import plain_settings

_SETTINGS = ("CUDA_", "CUBLAS_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_", "TRITON_", "OMP_", "MKL_", "NUMBA_")
"""Of the environment, only variables that begin so are written."""


def process(device: torch.device) -> dict[str, Any]:
    versions = releases.in_use() | {"python": platform.python_version(), "triton": releases.installed("triton")}
    hardware: dict[str, Any] = {"name": str(device), "host": platform.node(), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware |= {"model": card.name, "capability": f"{card.major}.{card.minor}", "memory_bytes": card.total_memory}
        versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    else:
        hardware |= {"model": platform.machine(), "memory_bytes": psutil.virtual_memory().total}
    environment = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)}
    return {"versions": versions, "device": hardware, "environment": plain_settings(environment)}


def model(module: Any) -> dict[str, Any]:
    named = [*module.named_parameters(), *module.named_buffers()] if isinstance(module, nn.Module) else []
    plain = [(name, t) for name, t in named if not nn.parameter.is_lazy(t) and not t.is_nested]
    return {"model": type(module).__name__, "shards": {name: describe(tensor) for name, tensor in plain}}


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def memory_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss
