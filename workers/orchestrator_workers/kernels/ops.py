"""Declares the kernels, and what they write, as torch operators. Otherwise no recording would see them."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_SCHEMAS = {
    "rms_norm": "(Tensor x, Tensor weight, float eps)",
    "linear": (
        "(Tensor x, Tensor weight, Tensor? packed, Tensor? bias, Tensor? norm, float eps, str? gate, Tensor? residual)"
    ),
    "attention": (
        "(Tensor q, Tensor k, Tensor v, Tensor(a!) cache, Tensor positions, Tensor sequences, Tensor page_table, "
        "Tensor? tiles, float scale, int window, float softcap, Tensor? cos, Tensor? sin, Tensor? q_norm, "
        "Tensor? k_norm, float eps)"
    ),
    "dense_attention": "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale)",
    "encoder_layer": (
        "(Tensor x, Tensor? mask, Tensor[] weights, Tensor[] biases, int heads, float[] eps, float? masked_score)"
    ),
    "sample": "(Tensor logits, Tensor temperature, Tensor top_k, Tensor top_p, Tensor seeds, Tensor positions)",
}


@cache
def _kernels(device_type: str) -> Any:
    """Imported on first use: a CPU rank has no need of Triton, nor a GPU rank of Numba."""
    return importlib.import_module(f"{__package__}.{device_type}")


def _run(name: str, first: Tensor, *rest: Any) -> Tensor:
    return getattr(_kernels(first.device.type), name)(first, *rest)


_library = torch.library.Library("orchestrator", "FRAGMENT")
for _name, _schema in _SCHEMAS.items():
    _library.define(f"{_name}{_schema} -> Tensor")
    _library.impl(_name, partial(_run, _name), "CompositeExplicitAutograd")

rms_norm = torch.ops.orchestrator.rms_norm.default
linear = torch.ops.orchestrator.linear.default
attention = torch.ops.orchestrator.attention.default
dense_attention = torch.ops.orchestrator.dense_attention.default
encoder_layer = torch.ops.orchestrator.encoder_layer.default
sample = torch.ops.orchestrator.sample.default
_NAMES = {getattr(torch.ops.orchestrator, name).default: name for name in _SCHEMAS}

torch.library.register_fake(attention, lambda q, *_: q.new_empty(q.shape), lib=_library)


def pack(weight: Tensor, gated: bool) -> Tensor | None:
    return _kernels(weight.device.type).pack(weight, gated)


def gpu_builder() -> Any:
    return _kernels("cuda.building")


def cpu_binder(op: Any) -> Callable[..., Callable[[], Any]] | None:
    """A way past the dispatcher for a replay: `binder(out, *args)` is the call that computes `op` into `out`."""
    return _kernels("cpu").BINDERS[_NAMES[op]] if op in _NAMES else None
