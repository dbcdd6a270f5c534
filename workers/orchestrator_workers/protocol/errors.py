"""The errors that users catch, and the record in which a rank's failure travels."""

import functools
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Self

_PACKAGE = Path(__file__).parents[1]
_NOT_THE_MODEL = (f"{_PACKAGE}/", "<frozen")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = ("torch", "transformers/utils", "triton", "numba", "llvmlite", "numpy", "sympy", "mpmath", "orchestrator")
_LIBRARY_FOLDERS = tuple(f"/{name}/" for name in _LIBRARIES)


class OrchestratorError(Exception):
    """Base of our errors. `rank` names the rank at fault, when there is one."""

    def __init__(self, message: str, rank: str | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class UsageError(OrchestratorError, ValueError):
    """An option, a model or an input that cannot be used."""


class CaptureError(OrchestratorError):
    """A capture was rolled back on every rank, and nothing was left to step down to."""


class RankError(OrchestratorError):
    """A rank raised, died or got stuck."""


class PeerFailed(OrchestratorError):
    """Raised inside a rank that stops only because another one failed."""


class CaptureWarning(UserWarning):
    """Some buckets run slower than a full graph would. Their results are still right."""


class DumpWarning(UserWarning):
    """A debug dump goes elsewhere than was asked, or cannot be written."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def is_model_file(file: str) -> bool:
    _, installed, inside = file.rpartition("-packages")
    library = inside.startswith(_LIBRARY_FOLDERS) if installed else file.startswith(_STANDARD_LIBRARY)
    return not library and not file.startswith(_NOT_THE_MODEL)


def source_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """`file:line` of the first frame that is the model's own code, or nothing."""
    lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_model_file(frame.f_code.co_filename))
    return next(lines, "")


def _follows_a_peer(error: BaseException | None) -> bool:
    """A model may catch the error that freed it from a collective, and raise one of its own."""
    seen = []
    while error is not None and error not in seen and not isinstance(error, PeerFailed):
        seen.append(error)
        error = error.__cause__ or error.__context__
    return isinstance(error, PeerFailed)


@dataclass(frozen=True)
class Fault:
    """Why one rank could not do what it was asked."""

    rank: str
    summary: str
    where: str = ""
    detail: str = ""
    """The traceback, the stacks or the diff."""
    secondhand: bool = False
    """The rank only waited for the one that failed."""
    usage: bool = False
    """The request was at fault, so trying again cannot help."""
    killed: bool = False
    """The rank got SIGKILL, and not from us."""

    @classmethod
    def of(cls, rank: str, error: BaseException) -> Self:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        kind = "" if isinstance(error, OrchestratorError) else f"{type(error).__name__}: "
        return cls(
            rank,
            kind + str(error).strip().partition("\n")[0],
            source_line(frames),
            "".join(traceback.format_exception(error)),
            secondhand=_follows_a_peer(error),
            usage=isinstance(error, UsageError),
        )

    def __str__(self) -> str:
        return f"{self.rank}: {self.summary}" + (f" (at {self.where})" if self.where else "")

    def text(self) -> str:
        return f"{self}\n\n{self.detail}".strip()

    def error(self) -> OrchestratorError:
        return UsageError(self.summary, self.rank) if self.usage else RankError(self.text(), self.rank)
