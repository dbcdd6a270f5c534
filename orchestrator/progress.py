"""The progress bar of a capture."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from orchestrator_workers.protocol.votes import Order, Phase

_PHASES = [Phase.REHEARSE, Phase.WARM_UP, Phase.CAPTURE, Phase.VERIFY, Phase.COMMIT]


class CaptureBar:
    """Counts each bucket once for each phase, as the first rank gets to it."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def order(self, order: Order | None) -> None:
        """None ends the bar."""
        if order and not self._bar:
            columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
            self._bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            self._task = self._bar.add_task("")
            self._bar.start()
        if order and self._bar:
            count, done = len(order.plans), _PHASES.index(order.phase) if order.phase in _PHASES else 0
            text = f"Capturing {count} graphs a rank: {order.phase}"
            self._bar.update(self._task, description=text, total=4 * count, completed=done * count)
        elif self._bar:
            self._bar.stop()
            self._bar = None

    def advance(self) -> None:
        if self._bar:
            self._bar.advance(self._task)
