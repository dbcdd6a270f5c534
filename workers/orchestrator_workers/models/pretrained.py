"""Builds a `transformers` model without weights, and reads its weights only as they are touched."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from ..protocol.errors import UsageError, first_line
from ..protocol.messages import Pretrained

_REMOTE_CODE = "The model brings its own code. Read it, then pass trust_remote_code=True (--trust-remote-code)."


def read_config(source: Pretrained) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # A config's validators raise types of their own.
        if "trust_remote_code" in str(error):
            raise UsageError(_REMOTE_CODE) from error
        why = first_line(error.__cause__ if isinstance(error.__cause__, (TypeError, ValueError)) else error)
        raise UsageError(f"Cannot use the config.json in {source.folder}: {why}") from error
    if getattr(config, "quantization_config", None):
        raise UsageError("The model is quantised, which is not supported. Use its unquantised weights.")
    return config


def _model_class(source: Pretrained, config: Any) -> Any:
    """The class that the config's `architectures` name, or an auto class that will find it."""
    remote = getattr(config, "auto_map", None) or {}
    name = (config.architectures or [""])[0]
    if source.causal:
        known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote
        if not known or config.is_encoder_decoder:
            raise UsageError(f"This model cannot generate here: {config.model_type} is no decoder-only language model.")
        return transformers.AutoModelForCausalLM
    for auto, target in remote.items():
        if source.trust_remote_code and str(target).endswith(f".{name}"):
            return getattr(transformers, auto)
    if source.base and not remote and not name.endswith(("ForSequenceClassification", "EncoderModel")):
        return transformers.AutoModel  # Embedding models often name a head that their checkpoint does not hold.
    if name and not hasattr(transformers, name):
        raise UsageError(_REMOTE_CODE if remote else f"transformers {transformers.__version__} has no class {name}.")
    return getattr(transformers, name or "AutoModel")


def weight_files(folder: str) -> list[Path]:
    """The files that `from_pretrained` reads, in its order of preference. Shards need not exist yet."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (whole := Path(folder, name)).is_file():
            return [whole]
        if (index := Path(folder, f"{name}.index.json")).is_file():
            try:
                return sorted({Path(folder, shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
            except (ValueError, LookupError, TypeError) as error:
                raise UsageError(f"Cannot read {index}: {first_line(error)}") from error
    return []


def read_file(path: Path, device: str) -> dict[str, Tensor]:
    """On the meta device only the header is read; on the CPU the file is mapped. Pickled code is never run."""
    try:
        return load_state_dict(str(path), map_location=device, weights_only=True)
    except Exception as error:  # Each format has its own errors.
        why = first_line(error) if path.suffix == ".safetensors" else "it is damaged, or holds more than tensors."
        raise UsageError(f"Cannot read the weights in {path}: {why}") from error


def _stored_floats(folder: str) -> dict[tuple[Path, str], Tensor]:
    headers = {path: read_file(path, "meta") for path in weight_files(folder) if path.is_file()}
    return {(path, key): t for path, header in headers.items() for key, t in header.items() if t.is_floating_point()}


def _main_dtype(stored: Mapping[Any, Tensor]) -> torch.dtype:
    """The type of most weights. The config's own `dtype` is not always that."""
    sizes = Counter[torch.dtype]()
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def skeleton(source: Pretrained, dtype: torch.dtype | None) -> Any:
    """The model on the meta device, in eval mode, with each tensor of the type that `from_pretrained` would give it."""
    config = read_config(source)
    kind = _model_class(source, config)
    dtype = dtype or config.dtype or _main_dtype(_stored_floats(source.folder))
    try:
        with torch.device("meta"):
            if hasattr(kind, "from_config"):
                model = kind.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
            else:
                model = kind._from_config(config, dtype=dtype)
    except Exception as error:  # A model's constructor can raise anything.
        why = _REMOTE_CODE if "trust_remote_code" in str(error) else f"{type(error).__name__}: {first_line(error)}"
        raise UsageError(f"transformers cannot build the model in {source.folder}. {why}") from error
    # Only what is on the meta device gets loaded, and some constructors, such as `torch.normal`, ignore the default.
    stray = {name: tensor.to("meta") for name, tensor in model.state_dict().items() if not tensor.is_meta}
    model.load_state_dict(stray, strict=False, assign=True)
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
    stored = _stored_floats(source.folder)
    weights = _load(source, dtype := _main_dtype(stored))
    # Tensors of another type were rounded. Old checkpoints also hold some that the model no longer has.
    in_use = {name.rpartition(".")[2] for name in weights}
    rounded = [(path, key) for (path, key), t in stored.items() if t.dtype != dtype and key.split(".")[-1] in in_use]
    if any(key not in weights for _, key in rounded):  # They were renamed, so only a wider type keeps them exact.
        return _load(source, torch.float32)
    files = {path: read_file(path, "cpu") for path in dict(rounded)}
    exact = {weights[key].data_ptr(): files[path][key] for path, key in rounded}
    return {name: exact.get(tensor.data_ptr(), tensor) for name, tensor in weights.items()}


def _load(source: Pretrained, dtype: torch.dtype) -> dict[str, Tensor]:
    config = read_config(source)
    model, notes = _model_class(source, config).from_pretrained(
        source.folder,
        config=config,
        dtype=dtype,
        trust_remote_code=source.trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    unused = {name for name in notes["missing_keys"] if source.base and name.startswith("pooler.")}
    if missing := sorted(set(notes["missing_keys"]) - unused):
        raise UsageError(
            f"The checkpoint lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}."
        )
    for name, stored, wanted in sorted(notes["mismatched_keys"]):
        raise UsageError(f"The checkpoint's {name} is {list(stored)}, but its config.json makes it {list(wanted)}.")
    return {name: torch.zeros_like(t) if name in unused else t for name, t in model.state_dict().items()}


def untie(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Where the config ties two weights and the checkpoint holds different ones, `transformers` follows the latter."""
    first: dict[int, str] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        own, other = weights[name], weights[first.setdefault(id(parameter), name)]
        if own.data_ptr() != other.data_ptr() and not torch.equal(own, other):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(parameter.clone(), requires_grad=False))


def random_weights(model: Any, seed: int, device: torch.device) -> Callable[[str, Tensor], Tensor]:
    """Whole tensors that depend on the seed and the name, so every layout shards the same model."""
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02

    def draw(name: str, like: Tensor) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        noise = torch.randn(like.shape, generator=generator, device=device).mul_(spread)
        return noise.add_(1) if like.ndim == 1 and name.endswith("weight") else noise

    return draw
