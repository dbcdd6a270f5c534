"""The rank grid."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    """One place in a grid of `dp` replicas of `tp` ranks."""

    tp_rank: int = 0
    dp_rank: int = 0
    tp: int = 1
    dp: int = 1

    @property
    def name(self) -> str:
        """What logs, errors, reports and dump folders call this rank."""
        return f"rank_{self.tp_rank}" if self.dp == 1 else f"rank_{self.tp_rank}_dp_{self.dp_rank}"

    @property
    def index(self) -> int:
        """The position among all ranks; a replica's ranks are adjacent."""
        return self.dp_rank * self.tp + self.tp_rank
