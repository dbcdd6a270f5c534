"""What the launch command does with its arguments."""

import json
import os
import re
import sys
from argparse import Namespace
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import transformers

from orchestrator_workers.protocol.errors import UsageError

from .config import Options
from .controller import options_from
from .prompts import read_prompts
from .sources import HubUnreachable
from .tasks.generator import Generator, Settings
from .tasks.language_model import LanguageModel

_STAND_IN = Path(__file__).with_name("stand_in")
_PROMPTS = (
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Write a haiku about a fast computer.",
    "Name three prime numbers.",
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _show(text: str) -> None:
    """Prompts and answers stay text: a terminal is sent none of their control codes."""
    printable = _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)
    print(printable.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)


class Output:
    """Rows are written as they arrive, so an interrupted run keeps them, and are put in order at the end."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._rows = path, dict[int, str]()
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise UsageError(f"Cannot write to {path}.")

    def add(self, index: int, row: dict[str, Any]) -> None:
        if self._path:
            line = json.dumps({"index": index, **row}) + "\n"
            self._write(self._path, "a" if self._rows else "w", line)
            self._rows[index] = line

    def finish(self) -> None:
        if self._path and not self._rows:
            self._write(self._path, "w", "")
        elif self._path and self._path.is_file() and list(self._rows) != sorted(self._rows):
            target = self._path.resolve()
            ordered = target.with_name(f"{target.name}.{os.getpid()}")
            self._write(ordered, "x", "".join(line for _, line in sorted(self._rows.items())))
            ordered.chmod(target.stat().st_mode)
            ordered.replace(target)

    @staticmethod
    def _write(path: Path, mode: str, text: str) -> None:
        try:
            with path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise UsageError(f"Cannot write to {path}: {error.strerror}.") from error


def _prompts(arguments: Namespace) -> list[tuple[str, Any]]:
    """Each with what to call it in an error."""
    given = arguments.prompt or ([] if arguments.prompts else _PROMPTS)
    prompts = [(f"Prompt {number}", prompt) for number, prompt in enumerate(given, 1)]
    if path := arguments.prompts:
        prompts += [(f"The prompt on line {line} of {path}", prompt) for line, prompt in read_prompts(path)]
        if arguments.output and arguments.output.exists() and arguments.output.samefile(path):
            raise UsageError(f"--output would overwrite the prompts in {path}.")
    return prompts


def _model(name: str | None, default: str, options: dict[str, Any]) -> LanguageModel:
    def load(which: str | Path) -> LanguageModel:
        return LanguageModel(which, options_from(options))

    if name is not None:
        return load(name)
    try:
        model = load(default)
        model.model.fetch_weights()
        return model
    except HubUnreachable:
        _tell(
            f"The Hub cannot be reached for {default}. Running a built-in two-layer model with random weights instead."
        )
        options["random_weights"] = True
        return load(_STAND_IN)


def _tokens(model: LanguageModel, label: str, prompt: Any, raw: bool, checked: Options) -> tuple[int, ...]:
    if isinstance(prompt, str) and model.tokenizer is None and checked.random_weights and model.limits:
        prompt = [byte % model.limits.vocabulary for byte in prompt.encode(errors="replace")]
    elif isinstance(prompt, str) and prompt and not raw and getattr(model.tokenizer, "chat_template", None):
        prompt = [{"role": "user", "content": prompt}]
    return model.encode(prompt, label)


def run(arguments: Namespace, default_model: str) -> None:
    transformers.logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    names = ("tp", "dp", "device", "dtype", "executor", "seed", "timeout_s", "random_weights", "trust_remote_code")
    options = {name: getattr(arguments, name) for name in names} | {"progress": True}
    settings = {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_p", "top_k")}
    Settings(**settings)
    prompts, output = _prompts(arguments), Output(arguments.output)
    model = _model(arguments.model, default_model, options)
    checked = options_from(options)
    tokens = [_tokens(model, label, prompt, arguments.raw, checked) for label, prompt in prompts]
    if checked.random_weights:
        _tell("The weights are random, so the answers mean nothing.")
    _tell(f"Starting {checked.tp * checked.dp} rank(s) (tp={checked.tp}, dp={checked.dp}) of {model.model.name}")
    with Generator(model, mode=arguments.mode, max_batch=arguments.max_batch, **options) as generator:
        futures = {future: index for index, future in enumerate(generator.submit(tokens, **settings))}
        ordered, shown, failure = list(futures), 0, None
        for future in as_completed(futures):
            # One request's failure must not cost the others their answers.
            failure = failure or future.exception()
            if not future.exception():
                done, index = future.result(), futures[future]
                row = {"text": done.text, "token_ids": done.token_ids, "finish_reason": done.finish_reason}
                output.add(index, {"prompt": prompts[index][1], **row})
            while shown < len(ordered) and ordered[shown].done():
                ready = None if ordered[shown].exception() else ordered[shown].result()
                answer = "(failed)" if not ready else ready.token_ids if ready.text is None else ready.text
                _show(f"\n> {prompts[shown][1]}\n{answer}")
                shown += 1
        output.finish()
        _show(f"\n{generator.ranks.report()}")
        if failure:
            raise failure
