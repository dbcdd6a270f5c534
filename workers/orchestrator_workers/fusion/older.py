"""Leads layers that predate the attention interface of `transformers`, or ignore given positions, to paged attention.

Each stand-in restates a few lines of the model. The check of paged against ordinary logits at the start covers them.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..patching import override

Attend = Callable[[Tensor, Tensor, Tensor, float, int], Tensor]
"""Queries, keys and values as [1, heads, tokens, width], a scale and a window, to [1, tokens, heads, width]."""


def _on_heads(scale: Callable[[Any, int], float]) -> Callable[..., Any]:
    def stand_in(attend: Attend, layer: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        window = layer.config.window_size if getattr(layer, "attention_type", None) == "local" else 0
        return attend(q.to(v.dtype), k.to(v.dtype), v, scale(layer, v.shape[-1]), window).transpose(1, 2), None

    return stand_in


def _openai(attend: Attend, layer: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    return [attend(q, k.transpose(2, 3), v, v.shape[-1] ** -0.5 if layer.scale else 1.0, 0).transpose(1, 2)]


def _projected(attend: Attend, projections: tuple[nn.Module, ...], hidden: Tensor, width: int) -> Tensor:
    q, k, v = (project(hidden).unflatten(-1, (-1, width)).transpose(1, 2) for project in projections)
    return attend(q, k, v, width**-0.5, 0).flatten(2)


def _bart(attend: Attend, layer: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    return layer.out_proj(_projected(attend, projections, hidden_states, layer.head_dim)), None


def _bert(attend: Attend, layer: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    return _projected(attend, (layer.query, layer.key, layer.value), hidden_states, layer.attention_head_size), None


_usual = _on_heads(lambda layer, width: width**-0.5)
_STAND_INS: dict[str, tuple[str, Callable[..., Any]]] = {
    "codegen.CodeGenAttention": ("_attn", _usual),
    "gpt_neo.GPTNeoSelfAttention": ("_attn", _on_heads(lambda layer, width: 1.0)),
    "gpt_neox_japanese.GPTNeoXJapaneseAttention": ("_attn", _usual),
    "gptj.GPTJAttention": ("_attn", _usual),
    "openai.Attention": ("_attn", _openai),
    "git.GitSelfAttention": ("forward", _bert),
    "megatron_bert.MegatronBertSelfAttention": ("forward", _bert),
    "rembert.RemBertSelfAttention": ("forward", _bert),
    "bigbird_pegasus.BigBirdPegasusDecoderAttention": ("forward", _bart),
    "mvp.MvpAttention": ("forward", _bart),
    "trocr.TrOCRAttention": ("forward", _bart),
    "xglm.XGLMAttention": ("forward", _bart),
}


def stand_in_for(layer: nn.Module) -> tuple[str, Callable[..., Any]] | None:
    """The method to replace, and its replacement. Newer releases have moved some of these layers to the interface."""
    found = _STAND_INS.get(f"{type(layer).__module__.rpartition('.modeling_')[2]}.{type(layer).__name__}")
    return found if found and hasattr(layer, found[0]) else None


def _counts_positions(module: nn.Module) -> bool:
    """BART's kin number their tokens from 0 whatever they are given, though their tables would take any positions."""
    table = getattr(module, "embed_positions", None)
    return isinstance(table, nn.Module) and _takes_positions(table) and not _takes_positions(module)


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(type(module).forward).parameters


_found = weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], list[Any]]]()


@contextmanager
def adapted(model: nn.Module, attend: Attend, positions: Tensor) -> Iterator[None]:
    if model not in _found:  # An eager step comes here each time.
        layers = [(layer, *found) for layer in model.modules() if (found := stand_in_for(layer))]
        _found[model] = layers, [module.embed_positions for module in model.modules() if _counts_positions(module)]
    layers, tables = _found[model]
    with ExitStack() as undo:
        for layer, method, stand_in in layers:
            undo.enter_context(override(layer, method, partial(stand_in, attend, layer)))
        for table in tables:
            undo.enter_context(override(table, "forward", partial(_at, positions, table.forward)))
        yield


def _at(positions: Tensor, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, **kwargs | {"position_ids": positions})
