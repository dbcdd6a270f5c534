"""Tensor-parallel plans for models to which `transformers` gives none."""

import re

from torch import nn

Plan = dict[str, str]
"""By a module's name within one layer."""


def _split(prefix: str, opening: str, closing: str) -> Plan:
    """One sum over the ranks for the whole block."""
    return {prefix + name: "colwise" for name in opening.split()} | {prefix + closing: "rowwise"}


def _gathered(prefix: str, opening: str, closing: str) -> Plan:
    """For a block that mixes its features or heads. Its weights are split, and all between them is whole."""
    whole = {prefix + name: "colwise_gather_output" for name in opening.split()}
    return whole | {prefix + closing: "rowwise_split_input"}


_QKV = "q_proj k_proj v_proj"
_GATED = _split("mlp.", "gate_proj up_proj", "down_proj")
_GPT_MLP = _split("mlp.", "c_fc", "c_proj")
_NEOX_MLP = _split("mlp.", "dense_h_to_4h", "dense_4h_to_h")
_BERT = _split("attention.", "self.query self.key self.value", "output.dense") | _split(
    "", "intermediate.dense", "output.dense"
)
_GPT2 = {"attn.c_attn": "qkv_colwise", "attn.c_proj": "rowwise"} | _GPT_MLP
_BART_MLP = _split("", "fc1", "fc2")
_PLANS = {
    "bert bert-generation electra ernie roberta roc_bert xlm-roberta": _BERT,
    "gpt2 openai-gpt": _GPT2,
    "bart bigbird_pegasus biogpt blenderbot blenderbot-small marian mbart opt pegasus plbart whisper": _BART_MLP
    | _split("self_attn.", _QKV, "out_proj"),
    "mvp trocr xglm": _BART_MLP | _gathered("self_attn.", _QKV, "out_proj"),
    "git megatron-bert rembert": _gathered("attention.", "self.query self.key self.value", "output.dense")
    | _split("", "intermediate.dense", "output.dense"),
    "bitnet": _gathered("self_attn.", _QKV, "o_proj") | _gathered("mlp.", "gate_proj up_proj", "down_proj"),
    "codegen gptj": _gathered("attn.", f"{_QKV} qkv_proj", "out_proj") | _split("mlp.", "fc_in", "fc_out"),
    "ctrl": _gathered("multi_head_attention.", "Wq Wk Wv", "dense") | _split("ffn.", "0", "2"),
    "diffllama stablelm": _gathered("self_attn.", _QKV, "o_proj") | _GATED,
    "dory": _gathered("self_attn.", _QKV, "o_proj") | _gathered("mlp.", "gate_proj up_proj", "down_proj"),
    "emu3_text_model hunyuan_v1_dense hunyuan_v1_moe mllama_text_model": _split("self_attn.", _QKV, "o_proj") | _GATED,
    "ergo": _gathered("self_attn.", "qkv_proj", "o_proj") | _split("mlp.", "up_proj", "down_proj"),
    "falcon": _gathered("self_attention.", "query_key_value", "dense") | _NEOX_MLP,
    "fuyu persimmon": _gathered("self_attn.", "query_key_value", "dense") | _NEOX_MLP,
    "gpt_bigcode": _gathered("attn.", "c_attn", "c_proj") | _GPT_MLP,
    "gpt_neo": _split("attn.attention.", _QKV, "out_proj") | _GPT_MLP,
    "gpt_neox_japanese": _gathered("attention.", "query_key_value", "dense") | _NEOX_MLP,
    "modernbert-decoder": _split("attn.", _QKV, "Wo") | {"mlp.Wi": "packed_colwise", "mlp.Wo": "rowwise"},
    "nemotron": _split("self_attn.", _QKV, "o_proj") | _split("mlp.", "up_proj", "down_proj"),
}
_PLAN_OF = {model_type: plan for types, plan in _PLANS.items() for model_type in types.split()}


def own_plan(model: nn.Module) -> dict[str, str]:
    """By full name, with `*` for the layer. Empty for a model that we do not know."""
    config = getattr(model, "config", None)
    model_type = getattr(config, "model_type", "")
    if model_type not in _PLAN_OF or getattr(config, "is_encoder_decoder", False):
        return {}
    styles, plan = _PLAN_OF[model_type], {}
    for name, _ in model.named_modules():
        if (parts := re.fullmatch(r"(.*?)\.\d+\.(.*)", name)) and parts[2] in styles:
            plan[f"{parts[1]}.*.{parts[2]}"] = styles[parts[2]]
    if model_type == "gpt2":
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        plan |= {"lm_head": "colwise_gather_output", f"{prefix}wte": "embedding_rowwise"}
    return plan
