"""Runs one bucket under the recorder, to learn what it writes and what a graph of it could not repeat."""

import dis
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ..dumping import journal
from ..patching import override
from ..protocol import tree
from ..protocol.votes import BREAK
from .attributes import Attributes, Change
from .bounds import check_indices
from .breaks import Interruption, handled_by
from .checkpoint import host_random_state
from .ragged import Ragged
from .recorder import Hazard, Recorder
from .runner import Runner, planned
from .tape import Site, Tape


@dataclass
class Recording:
    tape: Tape = field(default_factory=Tape)
    hazards: list[Hazard] = field(default_factory=list)
    breaks: list[str] = field(default_factory=list)
    written: set[UntypedStorage] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    """Made outside breaks."""
    volatile: dict[str, Change] = field(default_factory=dict)
    """Made inside breaks, by path."""
    harmless: set[str] = field(default_factory=set)
    """Attributes that every run changes, but that no result depends on."""
    result: Any = None


def record(
    runner: Runner, inputs: Sequence[Tensor], listen: bool = True, unread: Iterable[Change] = (), locate: bool = False
) -> Recording:
    """Run the step once, and leave its effects in place. Whatever it writes is saved to the checkpoint first.

    `unread` are attributes that only breaks may read. With `locate`, each operator has its site.
    """
    with planned(runner.program, runner.plan):
        return _record(runner, inputs, listen, unread, locate)


def _record(
    runner: Runner, inputs: Sequence[Tensor], listen: bool, unread: Iterable[Change], locate: bool
) -> Recording:
    program, checkpoint, seen = runner.program, runner.checkpoint, Recording()
    recorder = Recorder(runner.device, seen.hazards.append, program.modules)
    recorder.listening, recorder.locating, seen.tape = listen, locate, recorder.tape
    own = {tensor.untyped_storage() for tensor in (*inputs, *program.scratch)}
    attributes, chance = Attributes(program.root), host_random_state()
    surroundings = attributes.surroundings()
    log = dump.claim_operators() if (dump := journal.current()) else None

    def before_op(op: Any, arguments: list[Any], written: list[Tensor]) -> None:
        if log:
            log.operator(op, arguments)
        for generator in (argument for argument in arguments if isinstance(argument, torch.Generator)):
            checkpoint.keep_generator(generator)
        for tensor in written:
            if tensor.layout == torch.strided and not recorder.made(tensor):
                seen.written.add(storage := tensor.untyped_storage())
                if storage not in own:
                    checkpoint.keep(storage)
                    program.written.add(storage)

    def note_changes() -> None:
        seen.changes += attributes.changes()
        if host_random_state() != chance:
            seen.hazards.append(Hazard("it draws from Python's or NumPy's random generator", Site()))

    def interrupt(call: Interruption) -> Any:
        nonlocal attributes, chance
        seen.breaks.append(call.name)
        with recorder.deaf(), log.aside() if log else nullcontext():
            if listen:  # Eager ranks need not agree on their breaks.
                runner.group.announce(BREAK + call.name.partition(" (")[0])
            note_changes()
            before = Attributes(program.root) if seen.changes else attributes
            with log.in_break(call.name) if log else nullcontext():
                result = call.run()
            if changes := before.changes():
                seen.volatile |= {change.path: change for change in changes}
            attributes = Attributes(program.root) if changes or seen.changes else attributes
            chance = host_random_state()
            for tensor in tree.flatten(result)[1]:
                if recorder.made(tensor):
                    recorder.tape.window(tensor, new=True)
        return result

    recorder.before_op = before_op
    recorder.check = check_indices if runner.device.type == "cuda" and program.given(runner.shape) else None
    with recorder.running(), handled_by(interrupt), _reporting_reads(runner, recorder, unread):
        seen.result = program.run(runner.shape, inputs)
    note_changes()
    seen.harmless = {change.path for change in seen.changes if _is_tally(change)}
    seen.changes = [change for change in seen.changes if change.path not in seen.harmless]
    if not seen.breaks:
        kept = holding_results(surroundings.changes(), seen.tape, inputs)
        seen.hazards += [Hazard(f"it keeps a tensor in {change.path}", Site()) for change in kept]
    if program.hazard:
        seen.hazards.append(Hazard(program.hazard, Site()))
    if kind := tree.opaque_type(tree.flatten(seen.result)[0]):
        seen.hazards.append(Hazard(f"it returns a {kind}, which cannot be rebuilt from a graph's outputs", Site()))
    if log:
        log.finish([(hazard.what, hazard.site.where) for hazard in seen.hazards])
    return seen


def holding_results(changes: Sequence[Change], tape: Tape, inputs: Sequence[Tensor]) -> list[Change]:
    """The changes that hold a tensor which another call would give other values."""
    tainted = tape.derived_from(list(inputs)) if changes else set()
    return [change for change in changes if any(tape.number(t) in tainted for t in tree.flatten(change.value)[1])]


@contextmanager
def _reporting_reads(runner: Runner, recorder: Recorder, changes: Iterable[Change]) -> Iterator[None]:
    """A graph would bake in what it reads of an attribute that a break rebinds. Containers it may just pass along."""
    modules, thread = runner.program.modules, threading.get_ident()
    paths = {
        (id(modules[change.owner]), change.path.rpartition(".")[2]): change.path
        for change in changes
        if change.owner == change.path.rpartition(".")[0]
        and change.owner in modules
        and not isinstance(change.value, (list, set, dict, deque))
    }
    ordinary: Callable[[Any, str], Any] = nn.Module.__getattribute__

    def watched(module: nn.Module, name: str) -> Any:
        if (id(module), name) in paths and recorder.listening and threading.get_ident() == thread:
            recorder.report(f"it reads the attribute {paths[id(module), name]}, which a break changes")
        return ordinary(module, name)

    with override(nn.Module, "__getattribute__", watched) if paths else ExitStack():
        yield


def _is_tally(change: Change) -> bool:
    """Whether a function only ever adds to an outside variable, as a call counter does. No result depends on that."""
    if change.function is None or tree.flatten(change.value)[1]:
        return False
    lines = defaultdict(list)
    for instruction in dis.get_instructions(change.function):
        lines[instruction.positions and instruction.positions.lineno].append(instruction.argrepr.split(" + ")[-1])
    variable = change.path.partition(".")[0]
    return all(
        line.count(variable) <= 2 and {"+=", "append"} & set(line) for line in lines.values() if variable in line
    )


def ancestors(module: str) -> tuple[str, ...]:
    parts = module.split(".")
    return tuple(".".join(parts[:length]) for length in range(len(parts), 0, -1))


def attribute_hazards(changes: Iterable[Change]) -> list[Hazard]:
    return [Hazard(f"it changes the attribute {change.path}", Site("", ancestors(change.owner))) for change in changes]


def choose_breaks(runner: Runner, sites: Sequence[Site], variants: Iterable[Sequence[Tensor]]) -> frozenset[str]:
    """For each site, the smallest module around it whose results keep their form. Empty if one site has none.

    Every rank runs every variant, with sites or without, because the runs hold collectives.
    """
    forms: dict[str, list[list[Any]]] = {name: [] for site in sites for name in site.modules if name}

    ragged = Ragged()

    def run(inputs: Sequence[Tensor]) -> list[Any]:
        with ragged:
            return [runner.call(inputs)]

    def note(name: str, module: Any, arguments: Any, result: Any) -> None:
        spec, tensors = tree.flatten(result)
        forms[name][-1].append(
            _is_fixed(spec) and not any(map(ragged.lengths, tensors)) and (spec, [tensor.shape for tensor in tensors])
        )

    for inputs in variants:  # Making one may run the model too, which the hooks must not see.
        with ExitStack() as hooks:
            for name, runs in forms.items():
                runs.append([])
                hooks.enter_context(runner.program.modules[name].register_forward_hook(partial(note, name)))
            if runner.group.attempt(partial(run, inputs)) is None:
                for runs in forms.values():
                    runs.pop()
        runner.checkpoint.restore_tensors()

    def fits(name: str) -> bool:
        return (
            bool(name)
            and name not in runner.plan.breaks
            and all(all(run) and run == forms[name][0] for run in forms[name])
        )

    chosen = [next(filter(fits, site.modules), None) for site in sites]
    return frozenset() if None in chosen else frozenset(chosen)  # type: ignore[arg-type]


def _is_fixed(spec: tree.Spec) -> bool:
    """A number that comes out of a break may be one that it read from a tensor."""
    if spec[0] in ("plain", "opaque"):
        return spec[0] == "plain" and not isinstance(spec[1], (int, float, complex))
    return all(map(_is_fixed, spec[2:]))
