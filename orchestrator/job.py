"""What the launch command does with its arguments."""

from argparse import Namespace
from concurrent.futures import Future, as_completed
from operator import attrgetter
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from orchestrator_workers.models.pretrained import read_config
from orchestrator_workers.protocol import tree
from orchestrator_workers.protocol.errors import UsageError, first_line
from orchestrator_workers.protocol.messages import Pretrained

from .arguments import unpack
from .command import import_function, names_a_function, quieten_libraries, rank_options
from .config import Options, whole_number
from .controller import Orchestrator, executor_for, options_from
from .executors.spawn import gpus
from .output import Output, show, tell
from .prompts import read_prompts
from .sources import Checkpoint, HubUnreachable, locate
from .tasks.encoder import Encoder
from .tasks.generator import Completion, Generator, Settings, check_sizes
from .tasks.language_model import LanguageModel, load_tokenizer

_STAND_IN = Path(__file__).with_name("stand_in")
_PROMPTS = (
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Write a haiku about a fast computer.",
    "Name three prime numbers.",
)
_CLASSIFIER = "ForSequenceClassification"
_ENCODED_AT_ONCE = 1024
"""Enough to sort by length and fill the buckets, and little to lose to an interrupt."""


def run(arguments: Namespace, default_model: str) -> None:
    quieten_libraries()
    job = _Job(arguments)
    model: Any = import_function(arguments.model) if names_a_function(arguments.model) else arguments.model
    if arguments.example:
        job.run_example(model)
    elif (task := arguments.task or job.task_of(model)) == "generate":
        job.generate(job.default(default_model) if model is None else LanguageModel(model, job.checked))
    elif isinstance(model, str):
        job.encode(model, task)
    else:
        raise UsageError(f"--task {task} needs a Hub id or a folder as its --model.")


def _prompts(arguments: Namespace) -> list[tuple[str, Any]]:
    """Each with what to call it in an error."""
    given = arguments.prompt or ([] if arguments.prompts else _PROMPTS)
    prompts = [(f"Prompt {number}", prompt) for number, prompt in enumerate(given, 1)]
    if path := arguments.prompts:
        prompts += [(f"The prompt on line {line} of {path}", prompt) for line, prompt in read_prompts(path)]
        if arguments.output and arguments.output.exists() and arguments.output.samefile(path):
            raise UsageError(f"--output would overwrite the prompts in {path}.")
    return prompts


class _Job:
    """Making one checks all that can be checked without the model."""

    def __init__(self, arguments: Namespace) -> None:
        if arguments.example and (arguments.prompt or arguments.prompts or arguments.task):
            raise UsageError("--example takes the place of --prompt, --prompts and --task.")
        if arguments.example and not arguments.model:
            raise UsageError("--example needs a --model.")
        if arguments.batch and not arguments.example:
            raise UsageError("--batch goes with --example. For prompts, use --max-batch.")
        for size in arguments.batch or ():
            whole_number("batch", size)
        self._arguments = arguments
        self._options = rank_options(arguments)
        self._compiling = {"compile": arguments.compile, "split_at": arguments.split_at or ()}
        self._settings = {
            name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_p", "top_k")
        }
        Settings(**self._settings)
        check_sizes(max_batch=arguments.max_batch)
        gpus(self.checked) if self.checked.executor == "spawn" else executor_for(self.checked)
        self._prompts, self._output = _prompts(arguments), Output(arguments.output)

    @property
    def checked(self) -> Options:
        return options_from(self._options)

    def task_of(self, model: Any) -> str:
        if not isinstance(model, str):
            return "generate"
        folder = locate(model, self.checked)
        config = read_config(Pretrained(str(folder), trust_remote_code=self.checked.trust_remote_code))
        name = (config.architectures or [""])[0]
        if name.endswith(_CLASSIFIER):
            return "classify"
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        encoder = masked and not getattr(config, "is_decoder", False)
        return "embed" if encoder or (folder / "modules.json").is_file() else "generate"

    def default(self, name: str) -> LanguageModel:
        try:
            model = LanguageModel(name, self.checked)
            model.model.fetch_weights()
            return model
        except HubUnreachable:
            tell(
                f"The Hub cannot be reached for {name}. Running a built-in two-layer model with random weights instead."
            )
            self._options["random_weights"] = True
            return LanguageModel(_STAND_IN, self.checked)

    def _announce(self, model: Any) -> None:
        options = self.checked
        if isinstance(model, Checkpoint):
            model.fetch_weights()
        if options.random_weights:
            tell("The weights are random, so the answers mean nothing.")
        name = model.name if isinstance(model, Checkpoint) else self._arguments.model
        tell(f"Starting {options.tp * options.dp} rank(s) (tp={options.tp}, dp={options.dp}) of {name}")

    def _finish(self, ranks: Orchestrator) -> None:
        self._output.finish()
        show(f"\n{ranks.report()}")

    def _check_prompts(self, model: LanguageModel) -> list[tuple[int, ...]]:
        return [model.encode_message(prompt, label, self._arguments.raw) for label, prompt in self._prompts]

    def generate(self, model: LanguageModel) -> None:
        # What a function builds is known only once a rank has called it.
        tokens = self._check_prompts(model) if model.limits else None
        self._announce(model.model)
        sizes = {"mode": self._arguments.mode, "max_batch": self._arguments.max_batch}
        with Generator(model, **sizes, **self._compiling, **self._options) as generator:
            if tokens is None:
                model.tokenizer = self._tokenizer_on(generator.ranks)
                tokens = self._check_prompts(model)
            futures = generator.submit(tokens, **self._settings)
            self._collect(futures)
            self._finish(generator.ranks)
            for future in futures:  # Only now, so that one request's failure costs no other its answer.
                future.result()

    def _tokenizer_on(self, ranks: Orchestrator) -> Any:
        """That of the checkpoint which a function loaded its model from."""
        origin, options = next(iter(ranks.apply(attrgetter("name_or_path")).values())), self.checked
        tokenizer = load_tokenizer(locate(origin, options), options.trust_remote_code) if origin else None
        if tokenizer is None:
            tell("The model names no tokenizer, so text goes in as bytes, and the answers are token ids.")
        return tokenizer

    def _collect(self, futures: list[Future[Completion]]) -> None:
        """Rows are written as they arrive, and answers are shown in order."""
        indices, shown = {future: index for index, future in enumerate(futures)}, 0
        written: dict[int, Any] = {}
        for future in as_completed(futures):
            index = indices[future]
            written[index] = "(failed)"
            if not future.exception():
                done = future.result()
                row = {"text": done.text, "token_ids": done.token_ids, "finish_reason": done.finish_reason}
                self._output.add(index, {"prompt": self._prompts[index][1], **row})
                written[index] = done.token_ids if done.text is None else done.text
            while shown in written:
                show(f"\n> {self._prompts[shown][1]}\n{written.pop(shown)}")
                shown += 1

    def encode(self, name: str, task: str) -> None:
        if any(self._compiling.values()):
            raise UsageError(f"--compile and --split-at are for generation and --example, not to {task}.")
        for label, prompt in self._prompts:
            pair = task == "classify" and len(prompt) == 2 and all(isinstance(part, str) for part in prompt)
            if not (isinstance(prompt, str) or pair):
                raise UsageError(f"{label} must be a text{' or a pair of texts' * (task == 'classify')} to {task}.")
        checkpoint = Checkpoint(name, self.checked, base=True)
        kind = (checkpoint.skeleton.config.architectures or [type(checkpoint.skeleton).__name__])[0]
        if (task == "classify") != kind.endswith(_CLASSIFIER):
            raise UsageError(f"A {kind} cannot {task}. Leave --task out.")
        self._announce(checkpoint)
        with Encoder(name, mode=self._arguments.mode, **self._options) as encoder:
            method, column = (encoder.embed, "embedding") if task == "embed" else (encoder.classify, "logits")
            for start in range(0, len(self._prompts), _ENCODED_AT_ONCE):
                prompts = [prompt for _, prompt in self._prompts[start : start + _ENCODED_AT_ONCE]]
                for index, (prompt, values) in enumerate(zip(prompts, method(prompts), strict=True), start):
                    self._output.add(index, {"prompt": prompt, column: values.tolist()})
                    show(f"\n> {prompt}\n{_glimpse(values)}")
            self._finish(encoder.ranks)

    def run_example(self, model: Any) -> None:
        make_example = import_function(self._arguments.example)
        try:
            example = make_example()
        except Exception as error:
            raise UsageError(f"{self._arguments.example} raised {type(error).__name__}: {first_line(error)}") from error
        model = Checkpoint(model, self.checked) if isinstance(model, str) else model
        self._announce(model)
        with Orchestrator(model, **self._options) as ranks:
            step = ranks.capture(example, batch=self._arguments.batch, mode=self._arguments.mode, **self._compiling)
            args, kwargs = unpack(example)
            results = tree.flatten(step(*args, **kwargs))[1]
            self._output.add(0, {"results": [result.tolist() for result in results]})
            show("\n".join(map(_glimpse, results)))
            self._finish(ranks)


def _glimpse(values: Tensor, most: int = 6) -> str:
    first = ", ".join(f"{value:.4g}" for value in values.flatten()[:most].tolist())
    return f"{list(values.shape)}: {first}{', ...' * (values.numel() > most)}"
