"""What the engine needs to know about a client: a user's module, an encoder or the decoder."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .. import compat
from ..patching import override
from ..protocol.messages import Axis
from ..protocol.votes import Shape
from .compiling import Pieces


@contextmanager
def uncompiled() -> Iterator[None]:
    """Within this, the user's compiled functions run as written. Otherwise the compiler would trace our modes."""
    with ExitStack() as stack:
        # Setting the stance imports the compiler, which takes a second, so it waits until something is compiled.
        def first_compile(*args: Any, **kwargs: Any) -> Any:
            if torch.compile is not first_compile:  # The model has kept a reference.
                return torch.compile(*args, **kwargs)
            stack.close()
            with compat.unrecorded():
                compiled = torch.compile(*args, **kwargs)  # First, so that an enclosing block sets its stance first.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return compiled

        imported = "torch._dynamo" in sys.modules
        stack.enter_context(
            torch.compiler.set_stance("force_eager") if imported else override(torch, "compile", first_compile)
        )
        yield


@dataclass
class Program(ABC):
    buckets: tuple[Shape, ...]
    device: torch.device
    modules: Mapping[str, nn.Module]
    """Those that may become breaks."""
    root: Any = None
    """Whose attributes and buffers a capture must leave as it found them."""
    state: Sequence[Tensor] = ()
    """Tensors that the step may write in ways that no recording shows."""
    scratch: Sequence[Tensor] = ()
    """Tensors that a capture may overwrite, so that a large cache is never copied."""
    axes: Sequence[Axis] = ()
    """Where the engine may pad a call. A client that pads for itself gives none."""
    optimisations: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    """Each alters the model for the length of a block."""
    stand_ins: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    """A `forward` that a graph can repeat, for modules whose own it cannot."""
    pieces: Pieces = field(default_factory=lambda: Pieces({}, (), compile=False))
    eager_segments: bool = False
    pads_itself: bool = False
    """The client's one dimension may take any size, and it says in `real_size` how much of a replay is not padding."""
    real_size: int | None = None
    pins_inputs: bool = False
    """The client leaves its inputs alone until the device has read them, so a call need not wait for that."""
    hazard: str | None = None
    """Set by `run` when the step did something that a graph cannot repeat and no recording shows."""

    # What the engine remembers from one attempt to the next.
    admitted: bool = False
    written: set[UntypedStorage] = field(default_factory=set)
    failed_while_recorded: bool = False
    mixes_rows: bool = False
    """Some bucket has shown it. The smallest, which are tested last, often cannot."""

    @abstractmethod
    def example(self, shape: Shape) -> list[Tensor]:
        """New tensors, which become the bucket's static inputs."""

    @abstractmethod
    def probe(self, shape: Shape, permute: bool = True) -> list[Tensor]:
        """Valid inputs that differ from the example, and are the same on every rank."""

    @abstractmethod
    def run(self, shape: Shape, inputs: Sequence[Tensor]) -> Any: ...

    def given(self, shape: Shape) -> list[Tensor] | None:
        """The client's own example, if the one for this shape is a resized copy, which eager might reject."""
        return None

    def plainly(self) -> AbstractContextManager[Any]:
        """Within this, `run` is the reference that graphs are checked against."""
        return nullcontext()

    def admit(self, shape: Shape, restore: Callable[[], None]) -> None:
        """Raise `UsageError` if even eager execution would give wrong answers. Called once collectives agree."""
        return None

    def warm_up(self, shape: Shape, run: Callable[[Sequence[Tensor]], Any]) -> None:
        """Do whatever the optimisations need before a capture and must not do during one."""
        if self.pieces.compile:
            inputs = self.example(shape)
            self.pieces.warm_up(self.device, lambda: run(inputs))

    def split(self, split_at: Sequence[str], compile: bool) -> None:
        self.pieces = Pieces(self.modules, split_at, compile)
        self.optimisations += [self.pieces.compiled] if compile else []

    def note_embedding(self, tensor: int, rows: int) -> None:
        """The rehearsal saw this input used as ids into a table."""
        return None
