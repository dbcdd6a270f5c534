"""Fused stand-ins for a model's layers. Each can also spell its arithmetic out, to be compared with the original's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import ops, reference
from ..parallel.collectives import all_reduce, group
from ..parallel.plan import is_transposed
from .attention import Attending, current_step


def is_linear(module: Any) -> bool:
    plain = (type(module) is nn.Linear or is_transposed(module)) and "forward" not in vars(module)
    return plain and type(module.weight) is nn.Parameter and module.weight.numel() > 0


@dataclass
class Norm:
    weight: Tensor
    eps: float

    @classmethod
    def of(cls, module: Any) -> "Norm | None":
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
        return cls(weight, eps) if isinstance(weight, Tensor) and weight.ndim == 1 and isinstance(eps, float) else None

    def spelled(self, x: Tensor) -> Tensor:
        return reference.rms_norm(x, self.weight, self.eps)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.contiguous(), self.weight, self.eps)


@dataclass
class Projection:
    """Linear layers that read the same input, as one kernel, with what comes before and after them."""

    parts: Sequence[Any]
    norm: Norm | None = None
    gate: str | None = None
    reduced: bool = False
    """Each rank holds a part of the sum."""
    packed: Tensor | None = None

    def merge(self) -> None:
        """The layers' parameters become views of one matrix, so the unfused model costs no memory."""
        self.weight, self.bias = (_merged([getattr(part, name) for part in self.parts]) for name in ("weight", "bias"))
        self.weight = self.weight.t() if is_transposed(self.parts[0]) else self.weight
        self.repack()

    def repack(self) -> None:
        packed = ops.pack(self.weight, self.gate is not None)
        self.packed = packed if packed is None or self.packed is None else self.packed.copy_(packed)

    def spelled(self, x: Tensor, residual: Tensor | None = None) -> list[Tensor]:
        x = self.norm.spelled(x) if self.norm else x
        ys = [F.linear(x, part.weight, part.bias) for part in self.parts]
        ys = [reference.GATES[self.gate](ys[0]) * ys[1]] if self.gate else ys
        ys = [all_reduce(y) for y in ys] if self.reduced else ys
        return ys if residual is None else [residual + ys[0]]

    def __call__(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        """For contiguous rows. The parts' results lie side by side."""
        if self.reduced and group().rank.tp_rank:
            residual = None
        norm, eps = (self.norm.weight, self.norm.eps) if self.norm else (None, 0.0)
        y = ops.linear(rows, self.weight, self.packed, self.bias, norm, eps, self.gate, residual)
        return all_reduce(y) if self.reduced else y

    def alone(self, input: Tensor) -> Tensor:
        """In place of one layer's `forward`. Whatever the kernel was not made for goes the usual way."""
        if input.dtype != self.weight.dtype or not input.numel() or torch.is_autocast_enabled(input.device.type):
            return F.linear(input, self.weight, self.bias)
        return _by_rows(self, input)


def _by_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    *rest, width = x.shape
    return function(x.reshape(-1, width).contiguous()).view(*rest, -1)


def _merged(parameters: list[Any]) -> Any:
    if len(parameters) == 1 or parameters[0] is None:
        return parameters[0]
    merged = torch.cat(parameters)
    for parameter, part in zip(parameters, merged.split([len(p) for p in parameters]), strict=True):
        parameter.data = part
    return merged


@dataclass
class GatedFeedForward:
    up: Projection
    down: Projection

    @property
    def projections(self) -> list[Projection]:
        return [self.up, self.down]

    def spelled(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down.spelled(self.up.spelled(x)[0], residual)[0]

    def __call__(self, x: Tensor) -> Tensor:
        return _by_rows(lambda rows: self.down(self.up(rows)), x)


@dataclass
class RotaryBlock:
    """Norm, rotary attention and residual, then norm, gated feed-forward and residual: five kernels."""

    qkv: Projection
    q_norm: Norm | None
    k_norm: Norm | None
    attending: Attending
    out: Projection
    feed_forward: GatedFeedForward

    @property
    def projections(self) -> list[Projection]:
        return [self.qkv, self.out, *self.feed_forward.projections]

    def spelled(self, hidden_states: Tensor, *_: Any, position_embeddings: Sequence[Tensor], **__: Any) -> Tensor:
        cos, sin = (table[0, :, None] for table in position_embeddings)
        q, k, v = (x[0].unflatten(-1, (-1, self.attending.width)) for x in self.qkv.spelled(hidden_states))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm.spelled(q), self.k_norm.spelled(k)
        mixed = current_step().attend(self.attending, reference.rotate(q, cos, sin), reference.rotate(k, cos, sin), v)
        (x,) = self.out.spelled(mixed.flatten(1)[None], hidden_states)
        return self.feed_forward.spelled(x, x)

    def __call__(self, hidden_states: Tensor, *_: Any, position_embeddings: Sequence[Tensor], **__: Any) -> Tensor:
        how, x = self.attending, hidden_states[0].contiguous()
        counts = [how.heads, how.kv_heads, how.kv_heads]
        q, k, v = self.qkv(x).view(-1, sum(counts), how.width).split_with_sizes(counts, 1)
        cos, sin = (table[0].contiguous() for table in position_embeddings)
        norms = (self.q_norm.weight, self.k_norm.weight, self.q_norm.eps) if self.q_norm and self.k_norm else ()
        x = self.out(current_step().attend(how, q, k, v, cos, sin, *norms).view(-1, how.heads * how.width), x)
        return self.feed_forward.down(self.feed_forward.up(x), x)[None]


def look_up(table: nn.Embedding, input: Tensor) -> Tensor:
    """For ids that are known to be in range. On a GPU, `embedding` fetches a few rows one after another."""
    return table.weight[input] if input.numel() > 1 else F.embedding(input, table.weight)


class RotaryTable:
    """Looks the rotations up. It also stops them from following the longest sequence that happens to be in a batch."""

    def __init__(self, module: nn.Module, context: int) -> None:
        self._forward, self._context = module.forward, context
        self._tables: dict[Any, Tensor] = {}

    def learn(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> bool:
        rotations = self._forward(x, torch.arange(self._context, device=x.device)[None], *args, **kwargs)
        if not isinstance(rotations, tuple) or [r.shape[:2] for r in rotations] != [(1, self._context)] * 2:
            return False
        self._tables[args, *kwargs.items()] = torch.stack(rotations)
        return position_ids.ndim == 2

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return self._tables[args, *kwargs.items()][:, :, position_ids[0]].unbind()
