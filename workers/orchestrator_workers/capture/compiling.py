"""Piecewise compilation: Inductor compiles what lies between breaks, and the engine captures its kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat
from ..dumping import journal
from ..patching import override
from ..protocol import tree
from ..protocol.errors import UsageError
from .breaks import as_break, handled_by
from .compile_cache import checked_cache
from .recorder import Recorder
from .tape import Site, leaves

Unit = tuple[Any, str]
"""An object, and the name of its method that is compiled."""


class Pieces:
    """Where a program is split, and whether what lies between is compiled."""

    def __init__(self, modules: Mapping[str, nn.Module], split_at: Sequence[str], compile: bool) -> None:
        self.compile, self._compiling = compile, False
        self._operators = {call: name for name in split_at if "::" in name for call in _spellings(name)}
        patterns = (pattern for pattern in split_at if "::" not in pattern)
        self.split_points = frozenset().union(*(_matching(modules, pattern) for pattern in patterns))

    def compiled(self) -> AbstractContextManager[None]:
        """The optimisation that a plan may turn on."""
        return override(self, "_compiling", True)

    @contextmanager
    def running(self, modules: Mapping[str, nn.Module], whole: Unit, opaque: Sequence[Any] = ()) -> Iterator[None]:
        """A model without repeated blocks is compiled `whole`. The compiler stops at the `opaque` functions."""
        recorder = Recorder.current()
        with ExitStack() as stack:
            # A rehearsal must see the model's own operators, so only the warm-up and the capture are compiled.
            if self._compiling and recorder and not recorder.rehearsing:
                for owner, name in _repeated_blocks(modules) or [whole]:
                    compiled = partial(_run_compiled, recorder, getattr(owner, name), opaque)
                    stack.enter_context(override(owner, name, compiled))
            if self._operators:
                stack.enter_context(_SplitAt(self._operators))
            yield

    def warm_up(self, device: torch.device, run: Callable[[], Any]) -> None:
        """Compile and tune now, under conditions as like the capture's as can be: neither may happen during one."""
        recorder = Recorder(device, lambda hazard: None)

        def interrupt(call: Any) -> Any:
            with recorder.deaf(), compat.unrecorded():
                return tree.map_tensors(Tensor.clone, call.run())

        with checked_cache(), recorder.running(), handled_by(interrupt):
            run()


def _matching(modules: Mapping[str, nn.Module], pattern: str) -> list[str]:
    kinds = {name: type(module).__name__ for name, module in modules.items() if name}
    if matches := [name for name, kind in kinds.items() if fnmatchcase(name, pattern) or kind == pattern]:
        return matches
    raise UsageError(f"split_at names {pattern!r}, which is no module's name or class, and no library::operator.")


def _repeated_blocks(modules: Mapping[str, nn.Module]) -> list[Unit]:
    """These share one compilation."""
    blocks: dict[str, nn.Module] = {}
    for path, module in modules.items():
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and not any(
            f"{path}.".startswith(f"{block}.") for block in blocks
        ):
            kinds = [type(child) for child in module]
            for name, child in module.named_children():
                if kinds.count(type(child)) > 1 and any(True for _ in child.children()):
                    blocks[f"{path}.{name}".lstrip(".")] = child
    return [(block, "forward") for block in blocks.values()]


def _spellings(name: str) -> list[Any]:
    """The callables through which Python reaches the operator `library::name`."""
    library, _, short = name.partition("::")
    if (packet := getattr(getattr(torch.ops, library), short, None)) is None:
        raise UsageError(f"split_at names the operator {name!r}, which is not registered.")
    spaces = (torch, torch.nn.functional, Tensor) if library == "aten" else ()
    return [
        packet,
        *(getattr(packet, o) for o in packet.overloads()),
        *(getattr(s, short) for s in spaces if hasattr(s, short)),
    ]


class _SplitAt(TorchFunctionMode):
    """Makes operators into breaks. The compiler traces through this, and so ends its graph at each of them."""

    def __init__(self, operators: Mapping[Any, str]) -> None:
        super().__init__()
        self.breaks = {call: as_break(call, name) for call, name in operators.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.breaks:
            return self.breaks[function](*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class _Relay(compat.DispatchMode):
    """Passes on to the recorder whatever the compiler leaves to eager execution, without stopping the compiler."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.__torch_dispatch__(op, types, args, kwargs)


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor, with each run of a piece entered on the tape as one operator."""
    if dump := journal.current():
        dump.keep("traced.txt", graph.print_readable(print_output=False))
    with compat.generated_code_to(partial(dump.keep, "generated.txt")) if dump else ExitStack():
        piece = compat.compile_graph(graph, inputs)
    compat.admit_size_one(graph, inputs)

    def recorded(*args: Any) -> Any:
        recorder = Recorder.current()
        with compat.unrecorded():
            result = piece(*args)
            if recorder and recorder.listening:
                tensors = [value for value in leaves(args) if isinstance(value, Tensor)]
                recorder.tape.add(piece, args, {}, result, tensors, Site())  # It may write any of them.
        return result

    return recorded


def _run_compiled(
    recorder: Recorder, function: Callable[..., Any], opaque: Sequence[Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not recorder.listening:  # The block is inside a break.
        return function(*args, **kwargs)
    never_traced = (_Relay.__torch_dispatch__, _SplitAt.__torch_function__, as_break(print, ""), *opaque)
    for one in opaque:
        compat.never_inline(one)
    with recorder.paused(), compat.compiler_settings(never_traced), _Relay(recorder):
        return torch.compile(function, backend=_backend, dynamic=True)(*args, **kwargs)
