"""What an `Encoder` does around its model, inside the same graph, so that only one row for each text travels back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _sum(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _sum(tokens, weights) / weights.sum(1).clamp(min=1e-9)


def _places(real: Tensor) -> Tensor:
    return torch.arange(1, real.shape[1] + 1, device=real.device)[:, None] * real


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, real: tokens[:, 0],
    "max": lambda tokens, real: tokens.masked_fill(~real, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, real: _sum(tokens, real) / real.sum(1).clamp(min=1).sqrt(),
    "weightedmean": lambda tokens, real: _mean(tokens, _places(real)),
    "lasttoken": lambda tokens, real: _sum(tokens, _places(real) == _places(real).amax(1, keepdim=True)),
}
"""By their names in sentence-transformers. `real` is [texts, length, 1], and the padding is at the end."""


def _run(model: Callable[..., Any], inputs: dict[str, Tensor]) -> Tensor:
    """The inputs travel in narrow types."""
    return model(**{name: tensor.long() for name, tensor in inputs.items()})[0].float()


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


class Embed(nn.Module):
    def __init__(self, poolings: Sequence[str], layers: Sequence[nn.Module], width: int | None) -> None:
        super().__init__()
        self.poolings, self.layers, self.width = tuple(poolings), nn.Sequential(*layers).eval(), width

    def forward(self, model: Callable[..., Any], **inputs: Tensor) -> Tensor:
        tokens, real = _run(model, inputs), inputs["attention_mask"][..., None]
        return self.layers(torch.cat([POOLINGS[name](tokens, real) for name in self.poolings], -1))[:, : self.width]


class Classify(nn.Module):
    def forward(self, model: Callable[..., Any], **inputs: Tensor) -> Tensor:
        return _run(model, inputs)
