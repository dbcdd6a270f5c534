"""Progress bars."""

from collections.abc import Generator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from orchestrator_workers.protocol.votes import Order, Phase

T = TypeVar("T")
_PHASES = [Phase.REHEARSE, Phase.WARM_UP, Phase.CAPTURE, Phase.VERIFY, Phase.COMMIT]


def _new_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False)


def in_batches(description: str, items: Sequence[T], size: int, total: int) -> Generator[Sequence[T], None, None]:
    """`items` are those still to do, of `total`. A log, in which a bar cannot move, gets a line for each batch."""
    with _new_bar() as bar:
        task = bar.add_task(description, total=total, completed=total - len(items))
        for start in range(0, len(items), size):
            if not bar.console.is_terminal:
                bar.console.out(f"{description} {total - len(items) + start}/{total}", highlight=False)
            yield (batch := items[start : start + size])
            bar.advance(task, len(batch))


class CaptureBar:
    """Counts each bucket once for each phase, as the first rank gets to it."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def order(self, order: Order | None) -> None:
        """None ends the bar."""
        if order and not self._bar:
            self._bar = _new_bar()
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
