"""Stand-ins for the layers of `torch.nn` that read their masks on the host. These do the same on the device."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def stand_in(module: nn.Module) -> Callable[..., Any] | None:
    forward = None if "forward" in vars(module) else inspect.getattr_static(type(module), "forward")
    if forward is nn.TransformerEncoder.forward and getattr(module, "mask_check", True):
        return partial(_encode, module)
    return partial(_decode, module) if forward is nn.TransformerDecoder.forward else None


def _encode(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    x = src
    for layer in self.layers:
        x = layer(x, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
    nests = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    nests = nests and not self.layers[0].training and src.ndim == 3 and not torch.is_autocast_enabled()
    if nests and mask is None and src_key_padding_mask is not None:
        # If all padding is at the end of its row, eager packs the rest into a nested tensor and unpacks with zeros.
        padded = src_key_padding_mask != 0
        gaps = (padded[:, 1:] < padded[:, :-1]).sum()  # Counted, because padded rows provably add nothing to a sum.
        x = x.masked_fill((padded & (gaps == 0))[..., None], 0)
    return x if self.norm is None else self.norm(x)


def _decode(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Left to itself, it compares the mask with a causal one, only to choose a kernel."""
    call = inspect.signature(nn.TransformerDecoder.forward).bind(self, *args, **kwargs)
    call.arguments["tgt_is_causal"] = bool(call.arguments.get("tgt_is_causal"))
    return nn.TransformerDecoder.forward(*call.args, **call.kwargs)
