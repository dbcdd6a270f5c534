"""A tiny configuration for any model type: its default one with the sizes made small, and every kind of layer kept."""

import copy

import torch
import transformers

VOCABULARY, WINDOW = 211, 12
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    128: "attention_hidden_size",
    80: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff ffn_hidden_size n_inner
        feed_forward_size dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp
        mlp_only_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size ple_embed_dim ngram_vocab_size_base hidden_size_global
        adapter_in_dim adapter_input_size adapter_out_dim""",
    48: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size""",
    32: "kv_lora_rank q_lora_rank o_lora_rank router_hidden_size original_max_position_embeddings",
    16: "head_dim global_head_dim swa_head_dim d_head dim_head kv_channels hidden_size_per_layer_input",
    WINDOW: "sliding_window sliding_window_size window_size local_attention attention_window_size",
    8: "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num rotary_dim",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_kv_heads""",
    2: """num_experts_per_tok moe_topk moe_k top_k_experts n_group encoder_layers num_encoder_layers num_blocks depth
        num_layers_per_stack n_input_layers n_output_layers n_recurrent_layers""",
    1: "first_k_dense_replace num_dense_layers topk_group max_window_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers")
_SCALED = ("qk_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
"""These keep their proportions, which decide whether a model can run."""
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
_NEEDS = {
    **{key: {"head_dim": 16} for key in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bamba": _MAMBA,
    "granitemoehybrid": _MAMBA,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0, "kv_n_heads": 2}},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 24},
    "hrm_text": {"num_layers_per_stack": None},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1], "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
}
"""What a default configuration lacks, or what depends on the sizes above."""
_TO_START = {"gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}}


def _shrunk(settings):
    small = {name: _shrunk(value) if isinstance(value, dict) else value for name, value in settings.items()}
    sizes = {name: value for name, value in settings.items() if type(value) is int and value > 0}
    for name, value in sizes.items():
        small[name] = value // 8 if name in _SCALED else min(value, _SIZE_OF.get(name, value))
    if sizes.get("head_dim", 0) > 256:  # Too wide to run, which a narrow copy would hide.
        small["head_dim"] = sizes["head_dim"]
    if "qk_rope_head_dim" in sizes and sizes.get("head_dim") == sizes["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    for name in sizes.keys() & {"num_key_value_heads", "swa_num_key_value_heads", "kv_n_heads"}:
        small[name] = 4 if sizes[name] == sizes.get("num_attention_heads") else min(2, sizes[name])
    for name, value in settings.items():
        if str(name).endswith(("token_id", "token_index")) and value is not None:
            small[name] = value if isinstance(value, int) and value < VOCABULARY else VOCABULARY - 1
    if "is_decoder" in settings:
        small["is_decoder"] = True
    if counts := [name for name in _LAYERS if name in sizes]:
        count = sizes[counts[0]]
        lists = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == count > 1}
        firsts = {str([value[layer] for value in lists.values()]): layer for layer in reversed(range(count))}
        kept = sorted(firsts.values())[:3] + [count - 1] * (len(firsts) != 2 and len(firsts) != 3)
        if shared := sizes.get("num_kv_shared_layers"):  # Each kind of layer has one that reads its keys and values.
            small["num_kv_shared_layers"], kept = len(kept), kept * (1 if shared == count else 2)
        small |= dict.fromkeys(counts, len(kept)) | {name: [value[at] for at in kept] for name, value in lists.items()}
        own = {int(layer): value for layer, value in (small.get("per_layer_config") or {}).items()}
        small |= {"per_layer_config": {new: own[old] for new, old in enumerate(kept) if old in own}} if own else {}
    return small


def tiny_config(model_type):
    def changed(settings):
        inner = {name: changed(value) for name, value in settings.items() if isinstance(value, dict)}
        return settings | inner | _NEEDS.get(settings.get("model_type"), {})

    kind = transformers.CONFIG_MAPPING[model_type]
    return kind.from_dict(changed(_shrunk(kind(**_TO_START.get(model_type, {})).to_dict())))


def random_model(config):
    """No weight is left at zero or one, where it would hide a mistake."""
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > 1e8:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():
        if parameter.is_floating_point():
            parameter.mul_(parameter.ndim < 2).add_(0.1 * torch.randn_like(parameter))
    return model.eval()
