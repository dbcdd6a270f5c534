"""Reads the weights that a user hands to `update_weights`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from orchestrator_workers.protocol.errors import UsageError, first_line
from orchestrator_workers.protocol.messages import Pretrained


def read(weights: Any, like: Pretrained | None) -> dict[str, Tensor]:
    """From a state dict, a .safetensors or .pt file, or a model folder."""
    if isinstance(weights, (str, os.PathLike)):
        try:
            weights = _read_path(Path(weights).expanduser(), like or Pretrained(""))
        except UsageError:
            raise
        except Exception as error:  # Each format's reader has its own errors.
            raise UsageError(f"Cannot read weights from {weights}: {first_line(error)}") from error
    if not isinstance(weights, Mapping) or not weights:
        raise UsageError("update_weights() takes a state dict with at least one tensor, or the path of one.")
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise UsageError(f"The update's {name!r} is not a tensor with values.")
    return {name: tensor.detach() for name, tensor in weights.items()}


def _read_path(path: Path, like: Pretrained) -> Any:
    if path.is_dir():
        from orchestrator_workers.models import pretrained  # It imports transformers, which a state dict never needs.

        return pretrained.stored_weights(replace(like, folder=str(path)))
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, map_location="cpu", weights_only=True)
