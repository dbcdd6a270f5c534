"""Start the ranks, capture their graphs, run prompts or an example through them and print a report."""

import argparse
import signal
import sys
import tomllib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from orchestrator_workers.protocol.errors import OrchestratorError, UsageError

from .ladder import MODES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REPEATED = ("--prompt", "--tp-plan", "--batch")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> _Parser:
    parser = _Parser(prog="python -m orchestrator.launch", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE.toml", help="any of these options; the command line overrides it")
    add = parser.add_argument_group("ranks").add_argument
    add("-tp", "--tp", type=int, default=1, help="ranks that share one copy of the model (default 1)")
    add("-dp", "--dp", type=int, default=1, help="independent replicas (default 1)")
    add("--device", default="auto", help="auto, cpu, cuda, or cuda:N for the GPUs from N on")
    add("--executor", default="spawn", help="how ranks are started (spawn)")
    add(
        "--timeout-s", type=float, default=60, help="how long a rank may get no further before it is stuck (default 60)"
    )
    add = parser.add_argument_group("model").add_argument
    add("--model", help=f"a Hub id, a folder or package.module:function (default {DEFAULT_MODEL})")
    add("--task", choices=("generate", "embed", "classify"), help="by default, what the model's files say it is for")
    add("--tp-plan", action="append", metavar="MODULE=STYLE", help="in place of the model's own plan; may be repeated")
    add("--dtype", help="float32, bfloat16 or float16 (default: the model's own)")
    add("--random-weights", action="store_true", help="run the model's shape; needs only its config.json")
    add("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    add("--mode", choices=MODES, default="auto", help="the kind of graph to try first")
    add("--max-batch", type=int, help="most sequences in one step (default 256 on a GPU, 16 on the CPU)")
    add = parser.add_argument_group("prompts").add_argument
    add("--prompt", action="append", help="a prompt; may be repeated")
    add("--prompts", type=Path, metavar="FILE", help="a .txt, .jsonl or .csv file of prompts")
    add("--raw", action="store_true", help="use the prompts as they are, without the chat template")
    add("--max-new-tokens", type=int, default=64, help="default 64")
    add("--temperature", type=float, default=0, help="default 0, which is greedy")
    add("--top-p", type=float)
    add("--top-k", type=int)
    add("--seed", type=int)
    add("--output", type=Path, metavar="FILE.jsonl", help="write each result as it arrives")
    add = parser.add_argument_group("any other module, in place of prompts").add_argument
    add("--example", metavar="package.module:function", help="returns the model's arguments, as a tuple or a dict")
    add("--batch", action="append", type=int, metavar="SIZE", help="a bucket for dimension 0; may be repeated")
    return parser


def _from_config(path: Path) -> list[str]:
    """The file as command-line words, so that both are checked alike. Paths in it are relative to the file."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot be read: {getattr(error, 'strerror', error)}") from error
    words = []
    for key, value in table.items():
        is_path = key in ("prompts", "output") or (key == "model" and (path.parent / str(value)).is_dir())
        if is_path and isinstance(value, str):
            value = path.parent / Path(str(value)).expanduser()
        flag = f"--{key.replace('_', '-')}"
        if flag == "--tp-plan" and isinstance(value, dict):
            value = [f"{name}={style}" for name, style in value.items()]
        if flag == "--config" or isinstance(value, dict) or (isinstance(value, list) and flag not in _REPEATED):
            raise UsageError(f"{key} cannot be {value!r}.")
        for item in value if isinstance(value, list) else [value]:
            words += [flag] * item if isinstance(item, bool) else [f"{flag}={item}"]
    return words


def parse(words: Sequence[str]) -> argparse.Namespace:
    given = _parser().parse_args(words)
    if not given.config:
        return given
    try:
        defaults = _parser().parse_args(_from_config(given.config))
    except UsageError as error:
        raise UsageError(f"{given.config}: {error}") from error
    for names in (("prompt", "prompts"), ("tp_plan",), ("batch",)):  # Or argparse would add to the file's lists.
        if any(getattr(given, name) for name in names):
            vars(defaults).update(dict.fromkeys(names))
    return _parser().parse_args(words, defaults)


def main(words: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        arguments = parse(sys.argv[1:] if words is None else words)
        from .job import run  # It imports torch, which `--help` should not wait for.

        run(arguments, DEFAULT_MODEL)
    except OrchestratorError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
