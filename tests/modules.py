"""Modules of the kinds that users bring, and ways to compare a step with eager. Ranks import this module too."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_flatten

WIDTH = 8


def plain(value):
    """The same value in containers that torch can flatten, so that no comparison leans on the product's own code."""
    if isinstance(value, dict):
        return {"type": type(value).__name__, **{key: plain(item) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(plain, value)]
    if hasattr(value, "__dict__") and not isinstance(value, (torch.Tensor, type)):
        return [type(value).__name__, plain(vars(value))]
    return value


def assert_same(got, expected, tolerance=None):
    """On a GPU, convolutions and recurrent layers round to TF32, in ways that differ between batch sizes."""
    (got, structure), (expected, expected_structure) = tree_flatten(plain(got)), tree_flatten(plain(expected))
    assert structure == expected_structure
    for one, other in zip(got, expected, strict=True):
        if not isinstance(other, torch.Tensor):
            assert one == other
            continue
        share = tolerance or (3e-3 if other.is_cuda else 2e-5)
        size = (
            float(other.detach().nan_to_num(0, 0, 0).abs().max()) if other.numel() and other.is_floating_point() else 0
        )
        torch.testing.assert_close(one, other, rtol=0, atol=share * size, equal_nan=True)


@torch.no_grad()
def agrees(step, eager, *args, tolerance=None, **kwargs):
    """Both get their own copy of the arguments, and must give the same and leave the same."""
    own, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    assert_same(step(*own[0], **own[1]), eager(*theirs[0], **theirs[1]), tolerance)
    assert_same(own, theirs, tolerance)


def modes(step):
    return {bucket.mode for bucket in step.buckets}


def hits(step):
    return sum(bucket.hits for bucket in step.buckets)


def assert_replayed(step):
    assert modes(step) == {"full"} and hits(step) and not step.misses, step.report()


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))


class Around(nn.Module):
    """A linear layer, and a function of the module and the call's arguments. Attributes come as keywords."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function
        for name, value in attributes.items():
            self.register_buffer(name, value) if isinstance(value, torch.Tensor) else setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@dataclass(frozen=True)
class Batch:
    features: torch.Tensor
    extras: dict
    scale: float = 2.0


Pair = namedtuple("Pair", ["low", "high"])


class Decode(nn.Module):
    """One token of attention over a cache that it keeps itself."""

    def __init__(self, rows=2, context=16):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.register_buffer("cache", torch.zeros(2, rows, context, WIDTH))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        self.cache.index_copy_(2, self.position, torch.stack([k, v]))
        visible = torch.arange(self.cache.shape[2], device=x.device) <= self.position
        self.position.add_(1).remainder_(self.cache.shape[2])
        return F.scaled_dot_product_attention(q, *self.cache, visible[None])[:, 0]


class Heads(nn.Module):
    """Attention that can be split by head."""

    def __init__(self):
        super().__init__()
        self.head_dim = 2
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Sandwich(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(WIDTH, 22), between, nn.Linear(22, WIDTH)

    def forward(self, x):
        return self.down(self.between(self.up(x)))
