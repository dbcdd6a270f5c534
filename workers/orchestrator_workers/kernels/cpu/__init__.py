"""The fused operators on the CPU. `reference` says what each computes.

`BINDERS[name](out, *args)` gives a call without arguments that computes the operator into `out`. It
fixes addresses, shapes and the number of threads, and reads the tensors' contents anew each time. Different bound calls
may run at once. Positions, sequences, tiles and page numbers are trusted to be in range.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .dense_attention import bind_dense_attention
from .launch import Bound
from .norm import bind_rms_norm
from .paged_attention import bind_attention
from .projection import bind_linear, pack
from .sampling import bind_sample

__all__ = ["BINDERS", "attention", "dense_attention", "linear", "pack", "rms_norm", "sample"]

BINDERS: dict[str, Callable[..., Bound]] = {
    "rms_norm": bind_rms_norm,
    "linear": bind_linear,
    "attention": bind_attention,
    "dense_attention": bind_dense_attention,
    "sample": bind_sample,
}


def _compute(name: str, out: Tensor, *args: Any) -> Tensor:
    BINDERS[name](out, *args)()
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _compute("rms_norm", x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype)), x, weight, eps)


def linear(
    x: Tensor,
    weight: Tensor,
    packed: Tensor | None,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    gate: str | None,
    residual: Tensor | None,
) -> Tensor:
    out = x.new_empty((*x.shape[:-1], len(weight) // (2 if gate else 1)))
    return _compute("linear", out, x, weight, packed, bias, norm, eps, gate, residual)


def attention(q: Tensor, *args: Any) -> Tensor:
    return _compute("attention", q.new_empty(q.shape), q, *args)


def dense_attention(q: Tensor, *args: Any) -> Tensor:
    return _compute("dense_attention", torch.empty_like(q), q, *args)


def sample(logits: Tensor, *settings: Tensor) -> Tensor:
    return _compute("sample", logits.new_empty(len(logits), dtype=torch.int64), logits, *settings)
