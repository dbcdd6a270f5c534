"""Start the ranks, capture their graphs, run prompts or an example through them and print a report."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .command import DEFAULT_MODEL, Parser, exit_code


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(
        "launch", __doc__, files=("prompts", "output"), lists=(("prompt", "prompts"), ("batch",), ("split_at",))
    )
    add = parser.add_argument_group("prompts").add_argument
    add("--task", choices=("generate", "embed", "classify"), help="by default, what the model's files say it is for")
    add("--prompt", action="append", help="a prompt; may be repeated")
    add("--prompts", type=Path, metavar="FILE", help="a .txt, .jsonl or .csv file of prompts")
    add("--raw", action="store_true", help="use the prompts as they are, without the chat template")
    add("--max-new-tokens", type=int, default=64, help="default 64")
    add("--temperature", type=float, default=0, help="default 0, which is greedy")
    add("--top-p", type=float)
    add("--top-k", type=int)
    add("--compile", action="store_true", help="compile the model with Inductor before it is captured")
    add("--split-at", action="append", metavar="NAME", help="a module or operator to run eagerly; may be repeated")
    add("--output", type=Path, metavar="FILE.jsonl", help="write each result as it arrives")
    add = parser.add_argument_group("any other module, in place of prompts").add_argument
    add("--example", metavar="package.module:function", help="returns the model's arguments, as a tuple or a dict")
    add("--batch", action="append", type=int, metavar="SIZE", help="a bucket for dimension 0; may be repeated")
    return parser.read(words)


def main(words: Sequence[str] | None = None) -> int:
    def command() -> None:
        arguments = parse(words)
        from .job import run  # It imports torch, which `--help` should not wait for.

        run(arguments, DEFAULT_MODEL)

    return exit_code(command)


if __name__ == "__main__":
    sys.exit(main())
