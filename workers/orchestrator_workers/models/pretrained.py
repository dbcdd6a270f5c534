"""Builds a `transformers` model without weights, and reads its weights only as they are touched."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from ..protocol.errors import UsageError
from ..protocol.messages import Pretrained

_STORED = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_config(source: Pretrained) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UsageError(_REMOTE_CODE) from error
        raise UsageError(f"Cannot use the config.json in {source.folder}: {str(error).splitlines()[0]}") from error
    if getattr(config, "quantization_config", None):
        raise UsageError("The model is quantised, which is not supported. Use its unquantised weights.")
    return config


_REMOTE_CODE = "The model brings its own code. Read it, then pass trust_remote_code=True (--trust-remote-code)."


def _model_class(source: Pretrained, config: Any) -> Any:
    """The class that the config's `architectures` name, or an auto class that will find it."""
    remote = getattr(config, "auto_map", None) or {}
    name = (config.architectures or [""])[0]
    if source.causal:
        known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote
        if not known or config.is_encoder_decoder:
            raise UsageError(
                f"A {config.model_type} model is not a decoder-only language model, so it cannot generate."
            )
        return transformers.AutoModelForCausalLM
    for auto, target in remote.items():
        if source.trust_remote_code and str(target).endswith(f".{name}"):
            return getattr(transformers, auto)
    if name and not hasattr(transformers, name):
        raise UsageError(_REMOTE_CODE if remote else f"transformers {transformers.__version__} has no class {name}.")
    return getattr(transformers, name or "AutoModel")


def _stored_dtype(folder: str) -> torch.dtype | None:
    """A type that holds every stored weight exactly. The config's own `dtype` is not always that."""
    found = set()
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {_STORED.get(file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118
    floats = [dtype for dtype in found if dtype]
    return None if not floats else floats[0] if len(floats) == 1 else torch.float32


def skeleton(source: Pretrained, dtype: torch.dtype | None) -> Any:
    """The model on the meta device, in eval mode, with each tensor of the type that `from_pretrained` would give it."""
    config = read_config(source)
    kind = _model_class(source, config)
    dtype = dtype or config.dtype or _stored_dtype(source.folder) or torch.float32
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            model = kind.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
        else:
            model = kind._from_config(config, dtype=dtype)
    for part, kept in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if part in name and tensor.is_floating_point():
                tensor.data = tensor.data.to(kept)
    return model.eval().requires_grad_(False)


def compute_buffers(model: Any, all_of_them: bool) -> None:
    """Fill in the buffers that no checkpoint holds, such as rotary frequencies."""
    stored = () if all_of_them else model.state_dict()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    for module in model.modules():
        module._is_hf_initialized = not any(not buffer.is_meta for buffer in module.buffers(recurse=False))
    model.initialize_weights()


def stored_weights(source: Pretrained) -> dict[str, Tensor]:
    """The checkpoint under the model's own names. Loaded in its stored type, it stays mapped and unread."""
    config = read_config(source)
    model, notes = _model_class(source, config).from_pretrained(
        source.folder,
        config=config,
        dtype=_stored_dtype(source.folder) or torch.float32,
        trust_remote_code=source.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(notes["missing_keys"]):
        raise UsageError(
            f"The checkpoint lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}."
        )
    return model.state_dict()


def random_weights(model: Any, seed: int, device: torch.device) -> Callable[[str, Tensor], Tensor]:
    """Whole tensors that depend on the seed and the name, so every layout shards the same model."""
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02

    def draw(name: str, like: Tensor) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        noise = torch.randn(like.shape, generator=generator, device=device).mul_(spread)
        return noise.add_(1) if like.ndim == 1 and name.endswith("weight") else noise

    return draw
