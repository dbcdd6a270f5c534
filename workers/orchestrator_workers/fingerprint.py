"""What must be the same on all ranks. The launch and the doctor take the same fingerprint."""

import functools
import hashlib
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from .protocol.errors import UsageError
from .protocol.messages import Pretrained, Source

VERSION = "0.1.0"
OLDEST_TORCH = "2.11"
_SAMPLES, _SAMPLE_BYTES = 16, 4096

Fingerprint = dict[str, str]
"""A plain dictionary, so that ranks of another release can still read it."""


@dataclass(frozen=True)
class Identify:
    """Answer with a `Fingerprint`."""

    source: Source


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_torch(version: str) -> None:
    if release(version) < release(OLDEST_TORCH):
        raise UsageError(
            f"torch {version} is too old: {OLDEST_TORCH} or later is needed. Run: pip install 'torch>={OLDEST_TORCH}'"
        )


def installed(package: str) -> str:
    """Without importing it. A module that is imported already knows best."""
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


@functools.cache
def product() -> str:
    """Two checkouts have one version number, so a digest of the ranks' code follows it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{VERSION} ({digest.hexdigest()[:8]})"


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
    versions = {"orchestrator": product(), "torch": installed("torch"), "transformers": installed("transformers")}
    if source and isinstance(source.model, Pretrained):
        versions["model revision"] = revision(source.model)
    return versions
