"""Reads what a sentence-transformers folder says to do around its transformer, and refuses what we would not do."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator_workers.heads import POOLINGS, Embed, Normalize
from orchestrator_workers.models.pretrained import read_file
from orchestrator_workers.protocol.errors import UsageError

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_UNSUPPORTED = ("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs", "use_residual")
_EXPECTED = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("token_embeddings", "sentence_embedding", "scores"),
    "model_type": ("SentenceTransformer", "CrossEncoder"),
}


@dataclass
class Recipe:
    """The defaults are those of sentence-transformers for a model that says nothing."""

    poolings: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[nn.Module] = field(default_factory=list)
    width: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""

    def head(self) -> Embed:
        return Embed(self.poolings, self.layers, self.width)


def read_recipe(folder: Path, fetch: Callable[[list[str]], None] | None) -> Recipe:
    """`fetch` downloads the folder's files by name. Without it, dense layers get random weights."""
    try:
        return _read(folder, fetch)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = error if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"Cannot follow the sentence-transformers settings in {folder}: {reason}") from error


def _read(folder: Path, fetch: Callable[[list[str]], None] | None) -> Recipe:
    recipe = Recipe()
    if not (folder / "modules.json").is_file():
        return recipe
    general, own = (
        _settings(folder / name) for name in ("config_sentence_transformers.json", "sentence_bert_config.json")
    )
    if list(own.get("modality_config", ["text"])) != ["text"]:
        raise UsageError("it takes more than plain text")
    recipe.width, recipe.lower_case = general.get("truncate_dim"), bool(own.get("do_lower_case"))
    recipe.max_length = own.get("max_seq_length")
    recipe.prompt = general["prompts"][name] if (name := general.get("default_prompt_name")) else ""
    for index, module in enumerate(json.loads((folder / "modules.json").read_bytes())):
        library, *_, kind = module["type"].split(".")
        kind = kind if library == "sentence_transformers" else module["type"]
        if (index, kind, module["path"]) == (0, "Transformer", ""):
            continue
        settings = _settings(folder / module["path"] / "config.json")
        if (index, kind) == (1, "Pooling"):
            recipe.poolings = _poolings(settings)
            if recipe.prompt and not settings.get("include_prompt", True):
                raise UsageError("it leaves its prompt out of the pooling")
        elif index > 1 and kind == "Normalize":
            recipe.layers.append(Normalize())
        elif index > 1 and kind == "Dense":
            recipe.layers.append(_dense(folder, module["path"], settings, fetch))
        else:
            raise UsageError(
                f"module {index} is a {kind}, and only Transformer, Pooling, Dense and Normalize are known"
            )
    return recipe


def _settings(path: Path) -> dict[str, Any]:
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    for name, value in settings.items():
        if value and (name in _UNSUPPORTED or value not in _EXPECTED.get(name, [value])):
            raise UsageError(f"{path.name} sets {name} to {value!r}")
    return settings


def _poolings(settings: dict[str, Any]) -> list[str]:
    if not settings:
        raise UsageError("the pooling module has no config.json")
    names = settings.get("pooling_mode") or [name for flag, name in _POOLING_FLAGS.items() if settings.get(flag)]
    names = [names] if isinstance(names, str) else names or ["mean"]
    if unknown := set(names) - POOLINGS.keys():
        raise UsageError(f"it pools by {unknown.pop()!r}")
    return names


def _dense(folder: Path, path: str, settings: dict[str, Any], fetch: Callable[[list[str]], None] | None) -> nn.Module:
    name = settings.get("activation_function", "torch.nn.Tanh")
    activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(activation, type) and issubclass(activation, nn.Module)):
        raise UsageError(f"its activation {name} is not one of torch.nn")
    layer = nn.Sequential()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer.linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    layer.activation_function = activation()
    for file in ("model.safetensors", "pytorch_model.bin") if fetch else ():
        fetch([f"{path}/{file}"])  # type: ignore[misc]
        if (folder / path / file).is_file():
            layer.load_state_dict(read_file(folder / path / file, "cpu"))
            return layer
    if fetch:
        raise UsageError(f"{path} holds no weights")
    return layer
