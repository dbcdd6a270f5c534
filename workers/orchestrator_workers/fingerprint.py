"""What must be the same on all ranks. The launch and the doctor take the same fingerprint."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from . import releases
from .protocol.messages import Pretrained, Source

_SAMPLES, _SAMPLE_BYTES = 16, 4096

Fingerprint = dict[str, str]
"""A plain dictionary, so that ranks of another release can still read it."""


@dataclass(frozen=True)
class Identify:
    """Answer with a `Fingerprint`."""

    source: Source


def revision(model: Pretrained) -> str:
    """A Hub snapshot's commit. For any other folder, a digest of its configuration and of samples of its weights."""
    from .models.pretrained import weight_files  # It imports transformers.

    folder = Path(model.folder)
    if re.fullmatch(r"[0-9a-f]{40}", folder.name):
        return folder.name[:12]
    digest = hashlib.sha256()
    try:
        digest.update((folder / "config.json").read_bytes())
        for path in () if model.random_weights else sorted(weight_files(model.folder)):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for sample in range(_SAMPLES + 1):
                    file.seek(max(0, size - _SAMPLE_BYTES) * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        return f"unreadable ({error.strerror})"
    return digest.hexdigest()[:12]


def take(source: Source | None = None) -> Fingerprint:
    versions = releases.in_use()
    if source and isinstance(source.model, Pretrained):
        versions["model revision"] = revision(source.model)
    return versions
