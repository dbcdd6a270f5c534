"""Stands in for torch's attention on the CPU, in the calls that our kernel covers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels import ops

_MOST_ELEMENTS = 1 << 17
"""In one head's keys. The kernel keeps them, and the values, on its stack."""


class DenseAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _attention(*args, **(kwargs or {})) if function is F.scaled_dot_product_attention else None
        return function(*args, **(kwargs or {})) if result is None else result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **others: Any,
) -> Tensor | None:
    if dropout_p or is_causal or any(others.values()) or torch.is_autocast_enabled("cpu"):
        return None
    if not all(_has_rows(x) and x.dtype == torch.float32 for x in (query, key, value)) or key.shape != value.shape:
        return None
    (*outer, queries, width), keys = query.shape, key.shape[2]
    if key.shape != (*outer, keys, width) or keys * max(width, 32) > _MOST_ELEMENTS:
        return None
    if attn_mask is not None:
        full = (*outer, queries, keys)
        if not _has_rows(attn_mask) or attn_mask.dtype not in (torch.bool, torch.float32) or attn_mask.shape[3] != keys:
            return None
        if any(size not in (1, whole) for size, whole in zip(attn_mask.shape, full, strict=True)):
            return None
        if attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    return ops.dense_attention(query, key, value, attn_mask, width**-0.5 if scale is None else scale)


def _has_rows(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and not x.is_nested and x.ndim == 4 and x.numel() > 0 and x.stride(3) == 1
