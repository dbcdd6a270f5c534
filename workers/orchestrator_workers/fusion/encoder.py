"""Stands in for post-norm encoder layers, in calls so small that launching their kernels is most of the time."""

import importlib.util
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..capture.attributes import Attributes
from ..capture.program import Program
from ..kernels import ops, reference
from ..patching import override
from .layers import is_linear
from .lineage import Lineage, is_layout

_MOST_ROWS, _MOST_WEIGHTS, _MOST_PRODUCTS = 512, 1 << 24, 1 << 31
"""Of one layer. Launches matter less as these grow, and cuBLAS is better at the arithmetic."""

_MOST_TOKENS, _WIDEST_HEAD = 128, 128
"""One program holds all the keys and values of a head."""

_HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_heads")


def has_kernels(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and bool(importlib.util.find_spec("triton"))


class EncoderFusion:
    """The kernels read the parameters where they lie, so nothing here follows their values."""

    def __init__(self, program: Program) -> None:
        self._program = weakref.proxy(program)  # It holds `applied`, and a cycle would keep the weights alive.
        self._seen: Mapping[str, nn.Module] | None = None
        self._layers: dict[nn.Module, EncoderLayer] = {}

    @property
    def layers(self) -> Mapping[nn.Module, "EncoderLayer"]:
        """Found and proven anew whenever the program has followed a change of the model."""
        if self._seen is not self._program.modules:
            self._seen = self._program.modules
            found = {m: layer for m in self._seen.values() if (layer := EncoderLayer.of(m, self._program))}
            self._layers = {m: layer for m, layer in found.items() if found.keys().isdisjoint(layer.inner)}
        return self._layers

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, layer in self.layers.items():
                stack.enter_context(override(module, "forward", partial(layer, module.forward)))
            yield


class EncoderLayer:
    """A guess at what a module computes. Each form of call has to prove it, or gets the module's own `forward`."""

    def __init__(self, inner: list[nn.Module], parts: list[Any], heads: int, program: Program) -> None:
        self.inner, self._parts, self._heads, self._program = inner, parts, heads, program
        self._proven: dict[str, list[float | None]] = {}
        """For each form of call, the `masked_score` with which the operator is the same arithmetic, if there is one."""

    @classmethod
    def of(cls, module: nn.Module, program: Program) -> "EncoderLayer | None":
        _, *inner = module.modules()
        linears: list[Any] = [m for m in inner if isinstance(m, nn.Linear)]
        norms: list[Any] = [m for m in inner if type(m) is nn.LayerNorm]
        if (len(linears), len(norms)) != (6, 2) or not all(map(is_linear, linears)):
            return None
        counts = (getattr(m, name, None) for m in (module, *inner) for name in _HEAD_COUNTS)
        heads = next((count for count in counts if isinstance(count, int) and count > 0), None)
        (wide, width), dtype = linears[4].weight.shape, linears[4].weight.dtype
        if not heads or width % heads or width // heads > _WIDEST_HEAD or dtype not in (torch.float16, torch.bfloat16):
            return None
        shapes = [*[(width, width)] * 4, (wide, width), (width, wide), (width,), (width,)]
        fits = all(
            type(tensor) is nn.Parameter and (tensor.shape, tensor.dtype) == (size, dtype) and tensor.is_contiguous()
            for part, shape in zip(linears + norms, shapes, strict=True)
            for tensor, size in ((part.weight, shape), (part.bias, shape[:1]))
        )
        return cls(inner, linears + norms, heads, program) if fits else None

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        given = dict[Any, Any](enumerate(args)) | kwargs
        plain = all(type(value) in (Tensor, bool, int, type(None)) for value in given.values())
        if not plain or not isinstance(x, Tensor) or isinstance(mask, int) or not self._covers(x):
            return forward(*args, **kwargs)
        weights, biases = ([getattr(part, name) for part in self._parts] for name in ("weight", "bias"))
        operands = (x, mask, weights, biases, self._heads, [norm.eps for norm in self._parts[6:]])
        form = repr({key: (v.shape, v.stride(), v.dtype) if isinstance(v, Tensor) else v for key, v in given.items()})
        if form not in self._proven:
            with compat.unrecorded():
                self._proven[form] = [
                    score
                    for score in self._masked_scores(x, mask)
                    if _is_the_same(forward, args, kwargs, partial(reference.encoder_layer, *operands, score))
                ]
        proven = self._proven[form]
        return ops.encoder_layer(*operands, proven[0]) if proven else forward(*args, **kwargs)

    def _covers(self, x: Tensor) -> bool:
        weights = [part.weight for part in self._parts]
        width = weights[0].shape[1]
        if x.ndim != 3 or (x.shape[2], x.dtype, x.device) != (width, weights[0].dtype, weights[0].device):
            return False
        rows, size = x.numel() // width, sum(map(Tensor.numel, weights))
        small = 0 < rows <= min(_MOST_ROWS, _MOST_PRODUCTS // size) and size <= _MOST_WEIGHTS
        modes = torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
        altered = any(m.training or "forward" in vars(m) or _has_hooks(m) for m in self.inner)
        # The kernels read a weight before those ahead of them have finished.
        written = any(weight.untyped_storage() in self._program.written for weight in weights)
        return small and x.shape[1] <= _MOST_TOKENS and x.is_contiguous() and not (modes or altered or written)

    def _masked_scores(self, x: Tensor, mask: Tensor | None) -> Iterator[float | None]:
        """One for each way of attending that takes this mask."""
        scores = (x.shape[0], self._heads, x.shape[1], x.shape[1])
        if mask is not None and not (
            mask.ndim == 4 and mask.device == x.device and all(n in (1, scores[i]) for i, n in enumerate(mask.shape))
        ):
            return
        if mask is None or mask.dtype == torch.bool:
            yield reference.masked_score_of(x, mask, self._heads)
        if mask is None or mask.dtype == x.dtype:
            yield None


def _has_hooks(module: nn.Module) -> bool:
    shared = nn.modules.module
    hooks = (module._forward_hooks, module._forward_pre_hooks)
    return any((*hooks, shared._global_forward_hooks, shared._global_forward_pre_hooks))


class _Rationed(Lineage):
    """Once `strict`, it refuses any operator that it has not seen as often before: that one may have effects."""

    def __init__(self) -> None:
        super().__init__()
        self.strict, self._left = False, Counter[Any]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_layout(op):
            self._left[op] += -1 if self.strict else 1
            if self._left[op] < 0:
                raise NotImplementedError(op)
        return super().__torch_dispatch__(op, types, args, kwargs)


def _is_the_same(forward: Any, args: Any, kwargs: Any, spelled: Callable[[], Tensor]) -> bool:
    """Whether the call does the arithmetic of `spelled` and nothing else. The model is left as it was."""
    attributes, lineage = Attributes(forward), _Rationed()
    watched = (attributes, attributes.surroundings())
    try:
        with lineage.watching():
            expected = spelled()
            lineage.strict = True
            result = forward(*args, **kwargs)
        same = type(result) is Tensor and not lineage.escapes and lineage.of(result) == lineage.of(expected)
        same = same and result.is_contiguous()
        # Lineage does not show how the heads are laid out, but the values do.
        return same and torch.equal(result, expected) and not any(snapshot.changes() for snapshot in watched)
    except Exception:  # If the error is the layer's own, its next call raises it again.
        return False
    finally:
        for snapshot in watched:
            snapshot.restore()
