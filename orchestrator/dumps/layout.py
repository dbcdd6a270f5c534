"""Where the files of a dump lie. Each run has its own files in each rank's folder, so nothing is ever overwritten."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator_workers.protocol.records import ABOUT

FORMAT = 1
"""Raised only when a reader of the last format would misread the new one. Every release reads all earlier ones."""
EVENTS = "events.jsonl"
LOG = "log"


def rank_folder(root: Path, rank: str) -> Path:
    return root / rank


def runs_in(folder: Path) -> set[str]:
    return {path.name.partition(".")[0] for name in (ABOUT, EVENTS) for path in folder.glob(f"[0-9]*.{name}")}


@dataclass(frozen=True)
class Files:
    """Those of one rank in one run."""

    folder: Path
    run: str

    def __getitem__(self, name: str) -> Path:
        if name in (ABOUT, EVENTS, LOG):
            return self.folder / f"{self.run}.{name}"
        return self.buckets / Path(name).name

    @property
    def buckets(self) -> Path:
        return self.folder / f"{self.run}.buckets"
