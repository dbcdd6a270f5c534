"""Compare each parallel layout, graph mode and dtype with the unsharded eager model, and with its stored score."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .accuracy.gates import Gates
from .accuracy.questions import TEMPLATE
from .command import Parser, exit_code


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("evaluate", __doc__, files=("data", "references", "output"), lists=(("path",), ("stop",)))
    parser.epilog = "The exit code is 1 if a path fails, else 3 if one has no reference, and 2 for bad input."
    add = parser.add_argument_group("paths").add_argument
    add(
        "--path",
        action="append",
        metavar="KEY=VALUE,...",
        help="tp, dp, mode, dtype, compile and split_at, in place of the options of those names; may be repeated",
    )
    add("--compile", action="store_true", help="compile before capturing")
    add("--split-at", metavar="NAME+...", help="where graphs break, such as orchestrator::attention")
    add("--baseline-device", metavar="DEVICE", help="where the unsharded model runs (default: as --device)")
    add = parser.add_argument_group("questions").add_argument
    add("--data", type=Path, metavar="FILE", help="GSM8K's .jsonl, MGSM's .tsv, or a .csv of questions and answers")
    add("--limit", type=int, metavar="N", help="only the first N")
    add("--template", default=TEMPLATE, help="the prompt, with {question} in it")
    add("--raw", action="store_true", help="use the prompt as it is, without the chat template")
    add("--stop", action="append", metavar="TEXT", help="ends an answer; may be repeated")
    add("--max-new-tokens", type=int, default=512, help="default 512")
    add = parser.add_argument_group("gates").add_argument
    add("--references", type=Path, metavar="FILE.json", help="stored scores, by model, dtype and path")
    add("--record", action="store_true", help="store the score of each path that has none and fails no gate")
    add("--min-accuracy", type=float, metavar="FRACTION", help="fail below this, such as 0.80")
    add("--alpha", type=float, default=Gates.alpha, help="the chance of a false alarm (default %(default)s)")
    add("--beta", type=float, default=Gates.beta, help="the chance of missing the stated drop (default %(default)s)")
    add("--sigma", type=float, default=Gates.sigma, help="the spread of an item's score (default %(default)s)")
    add = parser.add_argument_group("results").add_argument
    add("--output", type=Path, metavar="FILE.jsonl", help="write each result as it arrives, and resume from this file")
    add("--json", action="store_true", help="print the verdicts as JSON")
    return parser.read(words)


def main(words: Sequence[str] | None = None) -> int:
    def command() -> int:
        arguments = parse(words)
        from .accuracy.evaluation import Evaluation  # It imports torch, which `--help` should not wait for.

        return Evaluation(arguments).run()

    return exit_code(command)


if __name__ == "__main__":
    sys.exit(main())
