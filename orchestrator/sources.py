"""Turns what the user calls a model into something that ranks can load, and checks what can be checked at once."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from orchestrator_workers.parallel.plan import lay_out
from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.messages import Pretrained
from orchestrator_workers.protocol.wire import Parcel

from .config import Options

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class HubUnreachable(UsageError):
    pass


def _on_hub(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and not name.startswith(("/", ".", "~")) and not Path(name).exists()


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise UsageError(f"The model {name} is gated: accept its terms and run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(f"Unknown model {name!r}: it is neither a folder nor on the Hub.") from error
    except Exception as error:  # Each HTTP client that the library may use has its own errors.
        raise HubUnreachable(
            f"Unknown model {name!r}: it is no folder, and the Hub did not give it ({type(error).__name__})."
        ) from error


def locate(name: str | os.PathLike[str], options: Options) -> Path:
    """The model's folder. For a Hub model it holds everything but the weights."""
    patterns = _SMALL_FILES + ["*.py"] * options.trust_remote_code
    folder = _download(str(name), patterns) if _on_hub(name) else Path(name).expanduser().resolve()
    if not folder.exists():
        raise UsageError(f"Unknown model {str(name)!r}: there is no such folder.")
    if not (folder / "config.json").is_file():
        raise UsageError(f"{str(name)!r} is not a model folder: there is no config.json in it.")
    return folder


class Checkpoint:
    """A model folder, or one revision of a Hub model. The weights are downloaded last, once all else is in order."""

    def __init__(
        self, name: str | os.PathLike[str], options: Options, causal: bool = False, base: bool = False
    ) -> None:
        from orchestrator_workers.models import pretrained  # It imports transformers, which a plain module never needs.

        self.name, self.folder = str(name), locate(name, options)
        self._on_hub, self._fetched = _on_hub(name), False
        self.source = Pretrained(str(self.folder), options.random_weights, options.trust_remote_code, causal, base)
        self.skeleton = pretrained.skeleton(self.source, None)
        lay_out(self.skeleton, options.tp_plan, options.tp)

    def fetch(self, patterns: list[str]) -> None:
        """Bring these files of a Hub model into the folder."""
        if self._on_hub:
            _download(self.name, patterns, revision=self.folder.name)

    def fetch_weights(self) -> None:
        """Download them if need be, and see that every file is there and whole."""
        from orchestrator_workers.models import pretrained

        if self.source.random_weights or self._fetched:
            return
        for pattern in _WEIGHTS:
            self.fetch([pattern])
            if any(self.folder.glob(pattern)):
                break
        files = pretrained.weight_files(self.source.folder)
        if not any(path.is_file() for path in files):
            raise UsageError(f"{self.name} holds no weights. To run its shape, use random_weights (--random-weights).")
        for path in files:
            if not path.is_file():
                raise UsageError(f"{self.name} lacks the file {path.name}, which its index names.")
            pretrained.read_file(path, "meta")
        self._fetched = True


def pack(model: Any, options: Options) -> Parcel:
    """A module, or a function that returns one, as it is now."""
    if not callable(model):
        raise UsageError(
            f"The model must be an nn.Module, a function, a Hub id or a folder, not a {type(model).__name__}."
        )
    if options.random_weights:
        raise UsageError("random_weights is for a Hub id or a model folder, not for a module or a function.")
    if isinstance(model, nn.Module):
        lay_out(model, options.tp_plan, options.tp)
    try:
        return Parcel(model)
    except Exception as error:
        raise UsageError(
            f"The model cannot be copied to the ranks ({error}). Pass a function that builds it."
        ) from error
