"""What the commands share: options, recipes and exit codes. It imports no torch, so `--help` answers at once."""

import argparse
import pkgutil
import re
import signal
import sys
import tomllib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from orchestrator_workers.protocol.errors import OrchestratorError, UsageError, first_line

from .ladder import MODES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RECIPE_FORMAT = 1
_OPTIONS: tuple[str, ...] = (
    "tp",
    "dp",
    "device",
    "dtype",
    "executor",
    "seed",
    "timeout_s",
    "random_weights",
    "trust_remote_code",
)
_OPTIONS += ("debug_dump_path", "ray_address", "cpus_per_rank", "gpus_per_rank", "placement_timeout_s")


class Parser(argparse.ArgumentParser):
    """The options of a command that runs a model on ranks. A recipe, which is a TOML file, can give any of them.

    `files` are the options that a recipe gives relative to itself. `lists` are those that may be repeated, in groups:
    any one of a group on the command line takes the place of the recipe's whole group.
    """

    def __init__(self, name: str, purpose: str | None, files: Sequence[str], lists: Sequence[Sequence[str]]) -> None:
        super().__init__(prog=f"python -m orchestrator.{name}", description=purpose, allow_abbrev=False)
        self._files, self._lists = ("debug_dump_path", *files), [("tp_plan",), *lists]
        add = self.add_argument
        add("--config", type=Path, metavar="FILE.toml", help="any of these options; the command line overrides it")
        add = self.add_argument_group("ranks").add_argument
        add("-tp", "--tp", type=int, default=1, help="ranks that share one copy of the model (default 1)")
        add("-dp", "--dp", type=int, default=1, help="independent replicas (default 1)")
        add("--device", default="auto", help="auto, cpu, cuda, or cuda:N for the GPUs from N on")
        add("--executor", default="spawn", help="how ranks are started: spawn or ray")
        add("--timeout-s", type=float, default=60, help="how long a rank may get no further (default 60)")
        add("--seed", type=int, help="for random weights, a model function and sampling")
        add("--debug-dump-path", type=Path, metavar="DIR", help="write each rank's debug dump under this folder")
        add = self.add_argument_group("with --executor ray").add_argument
        add("--ray-address", metavar="HOST:PORT", help="default RAY_ADDRESS, or a cluster that runs on this machine")
        add("--cpus-per-rank", type=float, help="default 1")
        add("--gpus-per-rank", type=float, help="1, which is the default on GPUs, or a fraction")
        add("--placement-timeout-s", type=float, default=60, help="how long to wait for room (default 60)")
        add = self.add_argument_group("model").add_argument
        add("--model", help=f"a Hub id, a folder or package.module:function (default {DEFAULT_MODEL})")
        add("--tp-plan", action="append", metavar="MODULE=STYLE", help="in place of the model's own; may be repeated")
        add("--dtype", help="float32, bfloat16 or float16 (default: the model's own)")
        add("--random-weights", action="store_true", help="run the model's shape; needs only its config.json")
        add("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
        add("--mode", choices=MODES, default="auto", help="the kind of graph to try first")
        add("--max-batch", type=int, help="most sequences in one step (default 256 on a GPU, 16 on the CPU)")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def read(self, words: Sequence[str] | None) -> argparse.Namespace:
        given = self.parse_args(words)
        if not given.config:
            return given
        try:
            defaults = self.parse_args(self._recipe(given.config))
        except UsageError as error:
            raise UsageError(f"{given.config}: {error}") from error
        for names in self._lists:  # Or argparse would add to the file's lists.
            if any(getattr(given, name) for name in names):
                vars(defaults).update(dict.fromkeys(names))
        return self.parse_args(words, defaults)

    def _recipe(self, path: Path) -> list[str]:
        """The file as command-line words, so that both are checked alike."""
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot be read: {getattr(error, 'strerror', error)}") from error
        if (version := table.pop("format", _RECIPE_FORMAT)) != _RECIPE_FORMAT:
            raise UsageError(f"its format is {version!r}, and this release reads format {_RECIPE_FORMAT}.")
        words = []
        for key, value in table.items():
            name, flag = key.replace("-", "_"), f"--{key.replace('_', '-')}"
            is_path = name in self._files or (name == "model" and (path.parent / str(value)).is_dir())
            if is_path and isinstance(value, str):
                value = path.parent / Path(str(value)).expanduser()
            if name == "tp_plan" and isinstance(value, dict):
                value = [f"{module}={style}" for module, style in value.items()]
            repeated = name not in self._files and any(name in names for names in self._lists)
            if name == "config" or isinstance(value, dict) or (isinstance(value, list) and not repeated):
                raise UsageError(f"{key} cannot be {value!r}.")
            for item in value if isinstance(value, list) else [value]:
                words += [flag] * item if isinstance(item, bool) else [f"{flag}={item}"]
        return words


def rank_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """For an `Orchestrator`."""
    if arguments.random_weights and names_a_function(arguments.model):
        raise UsageError("--random-weights is for a Hub id or a model folder, not for a function.")
    for entry in (entry for entry in arguments.tp_plan or () if entry.count("=") != 1):
        raise UsageError(f"--tp-plan takes MODULE=STYLE, such as up=colwise, not {entry!r}.")
    plan = dict(entry.split("=") for entry in arguments.tp_plan or ()) or None
    return {name: getattr(arguments, name) for name in _OPTIONS} | {"progress": True, "tp_plan": plan}


def names_a_function(model: str | None) -> bool:
    return model is not None and bool(re.fullmatch(r"[\w.]+:[\w.]+", model)) and not Path(model).exists()


def import_function(name: str) -> Callable[[], Any]:
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code.
        raise UsageError(f"Cannot import {name}: {type(error).__name__}: {first_line(error)}") from error
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}, not a function.")
    return found


def quieten_libraries() -> None:
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # Those of the Hub too.


def exit_code(command: Callable[[], int | None]) -> int:
    """Run a command. Our own errors and warnings become one message each."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        return command() or 0
    except OrchestratorError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
