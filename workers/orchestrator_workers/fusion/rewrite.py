"""Finds the layers of a model that fused kernels can stand in for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage, nn

from .. import compat
from ..kernels.reference import GATES
from ..parallel.collectives import group
from ..patching import override
from .attention import current_step
from .layers import GatedFeedForward, Norm, Projection, RotaryBlock, RotaryTable, is_linear, look_up
from .lineage import Lineage

_WORTH_PACKING = 1 << 16
"""Weights in a lone linear layer. Below this the kernel gains less than loading it costs."""


class Fusion:
    """The model itself is left as it is, and stays the reference."""

    def __init__(self) -> None:
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.projections: list[Projection] = []

    def __bool__(self) -> bool:
        return bool(self._forwards)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, forward in self._forwards.items():
                stack.enter_context(override(module, "forward", forward))
            yield

    def refresh(self) -> None:
        """Bring the packed copies up to date with the weights, in the memory that graphs point to."""
        for projection in self.projections:
            projection.repack()

    def rebind(self) -> None:
        """Follow lone layers to the parameters that they have now. No graph may still use the old ones."""
        for projection in self.projections:
            projection.packed = None
            projection.merge()

    def depends_on(self, storages: set[UntypedStorage]) -> bool:
        return bool(storages) and any(p.weight.untyped_storage() in storages for p in self.projections)

    def _adopt(self, module: nn.Module, forward: Callable[..., Any], projections: list[Projection]) -> None:
        for projection in projections:
            projection.merge()
        self._forwards[module] = forward
        self.projections += projections

    def fuse_linear_layers(self, modules: Iterable[nn.Module]) -> None:
        done = {part for projection in self.projections for part in projection.parts}
        for module in modules:
            if is_linear(module) and module not in done and module.weight.numel() >= _WORTH_PACKING:  # type: ignore[operator]
                projection = Projection([module])
                self._adopt(module, projection.alone, [projection])

    def fuse_decoder(
        self, model: nn.Module, styles: Mapping[str, str], context: int, run: Callable[[], Any], layers: bool = True
    ) -> None:
        """Call `run` once, and keep each stand-in that has the lineage of the layer that it would replace.

        Without `layers`, only the rotations are replaced.
        """
        reduced = {module for name, module in model.named_modules() if styles.get(name) == "rowwise"}
        lineage, proven, tables = Lineage(), dict[nn.Module, Any](), dict[nn.Module, RotaryTable | None]()

        def compare(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            first_layer, escapes = current_step().layer, lineage.escapes
            result = forward(*args, **kwargs)
            next_layer, match = current_step().layer, None
            guesses = _stand_ins(module, reduced, current_step().seen[first_layer:next_layer], args, kwargs)
            for stand_in in guesses if escapes == lineage.escapes else ():
                current_step().layer = first_layer
                own = stand_in.spelled(*args, **kwargs)
                same = (
                    isinstance(result, Tensor) and own.dtype == result.dtype and lineage.of(own) == lineage.of(result)
                )
                match = stand_in if same else match
            current_step().layer = next_layer
            proven[module] = match if proven.get(module, True) else None
            return result

        def tabulate(module: nn.Module, table: RotaryTable, forward: Any, *args: Any, **kwargs: Any) -> Any:
            with compat.unrecorded():
                tables[module] = table if table.learn(*args, **kwargs) else None
            return forward(*args, **kwargs)

        with ExitStack() as stack:
            for module in model.modules():
                rotary = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
                watch = partial(tabulate, module, RotaryTable(module, context)) if rotary else partial(compare, module)
                if not is_linear(module):
                    stack.enter_context(override(module, "forward", partial(watch, module.forward)))
            stack.enter_context(lineage.watching())
            run()

        self._forwards |= {module: table for module, table in tables.items() if table}
        for module in model.modules():
            if type(module) is nn.Embedding and "forward" not in vars(module) and module.max_norm is None:
                self._forwards[module] = partial(look_up, module)
        if not layers:
            return
        covered: set[nn.Module] = set()
        for module in model.modules():
            stand_in = proven.get(module)
            # A fused block adds its residual before the sum over ranks, so either every rank uses it or none does.
            shared = module not in covered and not reduced.isdisjoint(module.modules())
            if (group().everyone(stand_in is not None) if shared else module not in covered) and stand_in:
                covered.update(module.modules())
                self._adopt(module, stand_in, getattr(stand_in, "projections", []))
        self.fuse_linear_layers(model.modules())


def _stand_ins(module: Any, reduced: set[nn.Module], attended: list[Any], args: Any, kwargs: Any) -> Iterator[Any]:
    """Guesses, from the usual attribute names. A wrong guess costs nothing: its lineage will differ."""
    if not args or not isinstance(args[0], Tensor):
        return
    if len(args) == 1 and not kwargs:
        if (norm := Norm.of(module)) and norm.weight.shape == args[0].shape[-1:] and norm.weight.dtype == args[0].dtype:
            yield norm
        yield from _feed_forwards(module, None, reduced)
    attention = getattr(module, "self_attn", None)
    layers: list[Any] = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj", "o_proj")]
    norms = [Norm.of(getattr(module, name, None)) for name in ("input_layernorm", "post_attention_layernorm")]
    q_norm, k_norm = (Norm.of(getattr(attention, name, None)) for name in ("q_norm", "k_norm"))
    rotations = kwargs.get("position_embeddings")
    if len(attended) != 1 or not _mergeable(layers[:3]) or not is_linear(layers[3]) or not all(norms) or not rotations:
        return
    width = attended[0].width
    widths = [rotations[0].shape[-1], *(len(norm.weight) for norm in (q_norm, k_norm) if norm)]
    same_eps = (q_norm and q_norm.eps) == (k_norm and k_norm.eps)
    sizes = [attended[0].heads * width, *[attended[0].kv_heads * width] * 2]
    whole = [len(layer.weight) for layer in layers[:3]] == sizes and layers[3].weight.shape[1] == sizes[0]
    if set(widths) == {width} and same_eps and whole and rotations[0].dtype == args[0].dtype:
        for feed_forward in _feed_forwards(getattr(module, "mlp", None), norms[1], reduced):
            out = Projection(layers[3:], reduced=layers[3] in reduced)
            yield RotaryBlock(Projection(layers[:3], norms[0]), q_norm, k_norm, attended[0], out, feed_forward)


def _feed_forwards(module: Any, norm: Norm | None, reduced: set[nn.Module]) -> Iterator[GatedFeedForward]:
    layers: list[Any] = [getattr(module, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    gate, up, down = layers
    if (
        _mergeable([gate, up])
        and is_linear(down)
        and len({*(len(x.weight) for x in layers[:2]), down.in_features}) == 1
    ):
        for name in GATES:
            yield GatedFeedForward(Projection([gate, up], norm, name), Projection([down], reduced=down in reduced))


def _mergeable(layers: list[Any]) -> bool:
    plain = all(type(layer) is nn.Linear and is_linear(layer) for layer in layers)
    return plain and len({(layer.bias is None, layer.weight.dtype, layer.in_features) for layer in layers}) == 1
