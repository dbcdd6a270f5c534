"""What the evaluate command does with its arguments."""

import gc
from argparse import Namespace
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

import psutil
import torch

from orchestrator_workers import fingerprint
from orchestrator_workers.protocol.errors import CaptureError, OrchestratorError, UsageError, first_line

from ..command import DEFAULT_MODEL, quieten_libraries, rank_options
from ..config import Options, whole_number
from ..controller import options_from
from ..executors.spawn import gpus
from ..output import check_writable, tell
from ..progress import in_batches
from ..tasks.generator import Generator, Settings, check_sizes
from ..tasks.text import decode
from .baseline import Baseline
from .gates import Gates, score
from .paths import RunPath
from .questions import final_number, read_questions
from .references import References
from .results import Result, Results, digest
from .subject import Subject
from .verdicts import Status, Verdict, report

_COPIES_OF_LOGITS = 3
"""A row is held as bytes, as a tensor, and in its completion's stack."""


def _check(arguments: Namespace) -> None:
    if not arguments.data:
        raise UsageError("--data must name a file of questions and answers.")
    if "{question}" not in arguments.template:
        raise UsageError("--template must hold {question}.")
    if arguments.record and not arguments.references:
        raise UsageError("--record needs --references.")
    if arguments.record:
        check_writable(arguments.references)
    elif arguments.references and not arguments.references.exists():
        raise UsageError(f"There is no file {arguments.references}. --record creates it.")
    if arguments.output and arguments.references and arguments.output.resolve() == arguments.references.resolve():
        raise UsageError("--output and --references must be two files.")
    if arguments.limit is not None:
        whole_number("limit", arguments.limit)
    Settings(max_new_tokens=whole_number("max_new_tokens", arguments.max_new_tokens), stop=arguments.stop)
    check_sizes(max_batch=arguments.max_batch)


def _baseline_name(path: RunPath) -> str:
    return f"baseline,dtype={path.dtype}"


class Evaluation:
    """Making one checks all that can be checked without a rank."""

    def __init__(self, arguments: Namespace) -> None:
        _check(arguments)
        quieten_libraries()
        self._arguments, name = arguments, arguments.model or DEFAULT_MODEL
        # The baseline and every path must build the same weights.
        self._options = rank_options(arguments) | {"seed": arguments.seed or 0}
        paths = [RunPath.parse(text, vars(arguments)) for text in arguments.path or [""]]
        options, *_ = [options_from(self._options | {"tp": path.tp, "dp": path.dp}) for path in paths]
        gates = Gates(**{key: getattr(arguments, key) for key in ("alpha", "beta", "sigma", "min_accuracy")})
        elsewhere = options.executor == "ray" and options.device == "cuda"  # This machine need not have a GPU.
        cards = gpus(Options(device=arguments.baseline_device or ("auto" if elsewhere else options.device)))
        self._device = torch.device(f"cuda:{cards[0]}" if cards else "cpu")
        every_question = read_questions(arguments.data)
        self._questions = every_question[: arguments.limit]

        subject = Subject(name, options, {path.tp for path in paths})
        self._model = subject.model
        self._paths = list({str(p): p for p in (replace(p, dtype=p.dtype or subject.dtype) for p in paths)}.values())
        self._gates = replace(gates, paths=len(self._paths))
        self._prompts = [
            self._model.encode_message(
                arguments.template.replace("{question}", question.text),
                f"The question on line {question.line} of {arguments.data}",
                arguments.raw,
            )
            for question in self._questions
        ]
        if arguments.stop:
            self._model.need_tokenizer("--stop is text")

        asking = {
            key: getattr(arguments, key) for key in ("template", "raw", "stop", "max_new_tokens", "random_weights")
        }
        items = [(question.text, f"{question.answer.normalize():f}") for question in every_question]
        task = digest([items[: arguments.limit], asking])
        self._references = arguments.references and References(arguments.references, name, task)
        self._scores = {path: self._references.score(path) for path in self._paths} if self._references else {}
        run = {"model": name, "weights": subject.identity(), "questions": digest(items), **asking}
        run |= {key: self._options[key] for key in ("device", "executor", "seed", "tp_plan")}
        run |= {"baseline_device": self._device.type, "max_batch": arguments.max_batch}
        run |= fingerprint.take()
        self._results = Results(arguments.output, run)
        self._baseline: Baseline | None = None

    def run(self) -> int:
        if not self._arguments.output:
            tell("There is no --output, so this run cannot be resumed.")
        verdicts = {}
        for dtype in dict.fromkeys(path.dtype for path in self._paths):
            for path in (path for path in self._paths if path.dtype == dtype):
                try:
                    verdicts[path] = self._evaluate(path)
                except torch.OutOfMemoryError as error:
                    raise UsageError(
                        f"The baseline does not fit on {self._device}. Lower --max-batch, or use --baseline-device cpu."
                    ) from error
            self._baseline = None
            gc.collect()
            torch.cuda.empty_cache()
        return report([verdicts[path] for path in self._paths], self._arguments.json)

    def _evaluate(self, path: RunPath) -> Verdict:
        count = len(self._questions)
        items, for_baseline = (self._results.missing(name, count) for name in (str(path), _baseline_name(path)))
        if len(items) < count:
            tell(f"{path}: {count - len(items)} of {count} results come from {self._arguments.output}")
        if not self._baseline and (items or for_baseline):
            self._baseline = Baseline(self._model, str(path.dtype), self._device, self._options["seed"])
        if for_baseline:
            self._run_baseline(path, for_baseline)
        try:
            if items:
                self._run_path(path, items)
        except OrchestratorError as error:  # The other paths still get their verdicts.
            if isinstance(error, UsageError) and not error.rank:
                raise
            tell(f"{path}: {error}")
            return Verdict(path, Status.FAILED, notes={"error": first_line(error)})
        return self._judge(path)

    def _at_once(self, replicas: int, dtype: str | None) -> int:
        """Enough items to fill the replicas' batches, if their logits fit in a quarter of the free memory."""
        assert self._model.limits
        row_bytes = self._model.limits.vocabulary * getattr(torch, str(dtype)).itemsize * _COPIES_OF_LOGITS
        affordable = psutil.virtual_memory().available // 4 // (row_bytes * self._arguments.max_new_tokens)
        batch = self._arguments.max_batch or (16 if self._device.type == "cpu" else 64)
        return max(1, min(batch * replicas, affordable))

    def _run_baseline(self, path: RunPath, items: list[int]) -> None:
        assert self._baseline
        name, tokenizer = _baseline_name(path), self._model.tokenizer
        with closing(in_batches(name, items, self._at_once(1, path.dtype), len(self._questions))) as batches:
            for batch in batches:
                prompts = [self._prompts[item] for item in batch]
                replies = self._baseline.generate(prompts, self._arguments.max_new_tokens)
                for item, tokens in zip(batch, replies, strict=True):
                    text = "" if tokenizer is None else decode(tokenizer, tokens)
                    stops = [text.index(stop) for stop in self._arguments.stop or () if stop in text]
                    self._keep(name, item, text[: min(stops, default=None)])

    def _run_path(self, path: RunPath, items: list[int]) -> None:
        assert self._baseline
        settings = {"max_new_tokens": self._arguments.max_new_tokens, "stop": self._arguments.stop, "logits": True}
        options: dict[str, Any] = self._options | path.options() | {"max_batch": self._arguments.max_batch}
        if self._arguments.debug_dump_path:
            options["debug_dump_path"] = self._arguments.debug_dump_path / str(path).replace("/", "_")
        with (
            Generator(self._model, **options) as generator,
            closing(in_batches(str(path), items, self._at_once(path.dp, path.dtype), len(self._questions))) as batches,
        ):
            for bucket in (bucket for bucket in generator.buckets if path.compile and not bucket.optimised):
                raise CaptureError(f"A bucket runs uncompiled, so this is another path: {bucket.reason}")
            device = generator.ranks.report().ranks[0].device
            if self._arguments.random_weights and not device.startswith(self._device.type):
                raise UsageError(
                    f"Random weights differ between the ranks' {device} and the baseline's {self._device}."
                )
            for batch in batches:
                completions = generator.generate([self._prompts[item] for item in batch], **settings)
                modes = Counter(bucket.mode for bucket in generator.buckets)
                graphs = ", ".join(f"{count} {mode}" for mode, count in sorted(modes.items()))
                for item in batch:
                    done = completions.pop(0)  # So that no two batches' logits are held at once.
                    assert done.logits is not None
                    figures = self._baseline.compare(self._prompts[item], done.token_ids, done.logits)
                    self._keep(str(path), item, done.text or "", graphs=graphs, **figures)

    def _keep(self, name: str, item: int, text: str, **figures: Any) -> None:
        number = final_number(text)
        answer, correct = "" if number is None else str(number), number == self._questions[item].answer
        self._results.add(Result(path=name, item=item, text=text, answer=answer, correct=correct, **figures))

    def _judge(self, path: RunPath) -> Verdict:
        results, baseline = (self._results.of(name, len(self._questions)) for name in (str(path), _baseline_name(path)))
        checks = self._gates.check(results, baseline, reference := self._scores.get(path))
        notes = {"buckets": "; then ".join(dict.fromkeys(result.graphs for result in results))}
        if any(check.failed for check in checks):
            return Verdict(path, Status.FAILED, checks, notes)
        if reference is not None:
            return Verdict(path, Status.PASSED, checks, notes)
        if self._arguments.record:
            self._references.record(path, score(results), len(results), self._arguments.data.name)
            return Verdict(path, Status.RECORDED, checks, notes)
        if self._references and self._references.has_another_task(path):
            notes["note"] = "its stored score is for other questions, another --limit or another way of asking"
        return Verdict(
            path, Status.NO_REFERENCE if self._gates.min_accuracy is None else Status.ABOVE_MINIMUM, checks, notes
        )
