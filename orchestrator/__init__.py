"""Verified graphs for any PyTorch model, on tensor- and data-parallel ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator_workers.protocol.errors import (
    CaptureError,
    CaptureWarning,
    DumpWarning,
    OrchestratorError,
    RankError,
    UsageError,
)

from .fitting import Dim

if TYPE_CHECKING:
    from orchestrator_workers.capture.breaks import break_graph, eager_on_graph
    from orchestrator_workers.capture.graph import BreakableGraph
    from orchestrator_workers.parallel.collectives import current_rank

    from .controller import Orchestrator
    from .local import capture
    from .step import Step
    from .tasks.encoder import Encoder
    from .tasks.generator import Completion, Generator

# These import torch, so they load on first use and `--help` answers at once.
_HOMES = {
    "BreakableGraph": "orchestrator_workers.capture.graph",
    "Completion": ".tasks.generator",
    "Encoder": ".tasks.encoder",
    "Generator": ".tasks.generator",
    "Orchestrator": ".controller",
    "Step": ".step",
    "break_graph": "orchestrator_workers.capture.breaks",
    "capture": ".local",
    "current_rank": "orchestrator_workers.parallel.collectives",
    "eager_on_graph": "orchestrator_workers.capture.breaks",
}

__all__ = [
    "BreakableGraph",
    "CaptureError",
    "CaptureWarning",
    "Completion",
    "Dim",
    "DumpWarning",
    "Encoder",
    "Generator",
    "Orchestrator",
    "OrchestratorError",
    "RankError",
    "Step",
    "UsageError",
    "break_graph",
    "capture",
    "current_rank",
    "eager_on_graph",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
