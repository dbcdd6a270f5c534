"""What can be told about a language model from its structure alone, before any weight is read."""

from typing import Any

from ..fusion.attention import unsupported

_UNSTATED_CONTEXT = 4096


def check(model: Any) -> None:
    config = model.config.get_text_config()
    if not getattr(model, "_supports_attention_backend", False):
        raise unsupported(f"the attention of {type(model).__name__}, which transformers does not let us replace")
    for kind in sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}):
        raise unsupported(f"layers of the type {kind!r}")
    if getattr(model, "_is_stateful", False):
        raise unsupported("recurrent state")
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        raise unsupported("attention sinks")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported("bidirectional attention")


def context_length(model: Any) -> int:
    """The most positions that a sequence may have."""
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    for one in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if one.get("rope_type") == "longrope":  # Past this point it turns every earlier position differently.
            length = min(length, one["original_max_position_embeddings"])
    return int(length)
