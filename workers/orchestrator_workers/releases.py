"""Which releases of this package and of its libraries are in use."""

import functools
import hashlib
import re
import sys
from importlib import metadata
from pathlib import Path

from .protocol.errors import UsageError

VERSION = "0.1.0"
OLDEST_TORCH = "2.11"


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


def in_use() -> dict[str, str]:
    return {"orchestrator": product(), "torch": installed("torch"), "transformers": installed("transformers")}
