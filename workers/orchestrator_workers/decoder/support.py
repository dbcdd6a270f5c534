"""What can be told about a language model from its structure alone, before any weight is read."""

from typing import Any

from ..fusion.attention import check_widths, unsupported
from ..fusion.older import stand_in_for

_UNSTATED_CONTEXT = 4096


def check(model: Any) -> None:
    config = model.config.get_text_config()
    for kind in sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}):
        raise unsupported(f"layers of the type {kind!r}")
    if getattr(model, "_is_stateful", False):
        raise unsupported("recurrent state")
    layers = [module for module in model.get_decoder().modules() if hasattr(module, "is_causal")]
    older = any(map(stand_in_for, model.modules()))
    any_causal = older or any(layer.is_causal for layer in layers)
    if not (older or model._supports_attention_backend or (any_causal and model._can_set_attn_implementation())):
        raise unsupported(f"the attention of {type(model).__name__}, which transformers does not let us replace")
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        raise unsupported("attention sinks")
    causal = getattr(config, "is_causal", True) and (any_causal or not layers)
    if not causal or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported("bidirectional attention")
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        raise unsupported("positions that depend on where the padding tokens are")
    for layer in layers:
        if isinstance(width := getattr(layer, "qk_head_dim", getattr(layer, "head_dim", None)), int):
            check_widths(width, getattr(layer, "v_head_dim", width))


def context_length(model: Any) -> int:
    """The most positions that a sequence may have."""
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    for one in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if one.get("rope_type") == "longrope":  # Past this point it turns every earlier position differently.
            length = min(length, one["original_max_position_embeddings"])
    return int(length)
