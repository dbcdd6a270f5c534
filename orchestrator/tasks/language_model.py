"""What the controller knows of a language model: its limits, its stop tokens and how text becomes tokens."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from orchestrator_workers.decoder import support
from orchestrator_workers.protocol.errors import UsageError, first_line

from ..config import Options, whole_number
from ..sources import Checkpoint

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
_MOST_CHARACTERS_A_TOKEN = 256
_NOT_APPLIED = {
    **dict.fromkeys(("repetition_penalty", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "watermarking_config": None,
}
"""Settings of a generation config that change even the greedy tokens of transformers, and their neutral values."""


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """None without tokenizer files; transformers would make an empty one from the config."""
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises the bare type.
        raise UsageError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error


def _generation_config(folder: Path, skeleton: Any) -> Any:
    try:
        if (folder / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_pretrained(folder)
        # Older models keep these settings in config.json, and the config's own class drops them.
        stated = json.loads((folder / "config.json").read_bytes())
        vars(skeleton.generation_config).update({name: stated[name] for name in stated.keys() & _NOT_APPLIED})
        return skeleton.generation_config
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot use the generation config in {folder}: {first_line(error)}") from error


@dataclass(frozen=True)
class Limits:
    context: int
    vocabulary: int
    stop_tokens: frozenset[int]
    not_applied: tuple[str, ...]
    """What the model's generation config asks for in vain."""


def limits_of(model: Any) -> Limits:
    """Raises if the model cannot generate here."""
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:  # type: ignore[attr-defined]
        raise UsageError(
            f"Only a causal language model of transformers can generate, not a {type(model).__name__}. "
            "Run any other module with Orchestrator.capture (--example)."
        )
    support.check(model)
    asked = vars(model.generation_config)  # type: ignore[attr-defined]
    not_applied = [name for name, neutral in _NOT_APPLIED.items() if asked.get(name) not in (None, neutral, [])]
    stop = asked["eos_token_id"]
    stop_tokens = frozenset(() if stop is None else [stop] if isinstance(stop, int) else stop)
    vocabulary = model.config.get_text_config().vocab_size  # type: ignore[attr-defined]
    return Limits(support.context_length(model), vocabulary, stop_tokens, tuple(not_applied))


class LanguageModel:
    """Making one starts nothing and reads no weights, so prompts can be checked first."""

    def __init__(self, model: Any, options: Options, tokenizer: Any = None, context: int | None = None) -> None:
        if isinstance(tokenizer, (str, os.PathLike)):
            raise UsageError("tokenizer must be a tokenizer, such as AutoTokenizer.from_pretrained(name), not a name.")
        self.model, self.tokenizer = model, tokenizer
        self.context = None if context is None else whole_number("context", context, 2)
        self.limits: Limits | None = None
        """None for a factory, until a rank has built the model."""
        if isinstance(model, (str, os.PathLike)):
            self.model = Checkpoint(model, options, causal=True)
            self.model.skeleton.generation_config = _generation_config(self.model.folder, self.model.skeleton)
            self.learn(limits_of(self.model.skeleton))
            if tokenizer is None:
                self.tokenizer = load_tokenizer(self.model.folder, options.trust_remote_code)
        elif isinstance(model, nn.Module):
            self.learn(limits_of(model))

    def learn(self, limits: Limits) -> None:
        if self.context and self.context > limits.context:
            raise UsageError(f"context={self.context} is beyond the model's own {limits.context} positions.")
        if limits.not_applied:
            warnings.warn(
                f"The model's generation config sets {', '.join(limits.not_applied)}, which a Generator does not "
                "apply. Its tokens can differ from those of transformers' generate().",
                stacklevel=4,
            )
        self.limits, self.context = limits, self.context or limits.context

    def encode(self, prompt: Any, label: str = "The prompt") -> tuple[int, ...]:
        assert self.limits and self.context
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            tokens = self._tokenize(prompt, label, special=True)
        elif not isinstance(prompt, Sequence) or isinstance(prompt, (bytes, bytearray)):
            raise UsageError(f"{label} must be a string, token ids or chat messages, not a {type(prompt).__name__}.")
        elif prompt and all(isinstance(message, Mapping) for message in prompt):
            tokens = self._tokenize(self._render(prompt, label), label, special=False)
        else:
            tokens = list(prompt)
        if not tokens:
            raise UsageError(f"{label} is empty.")
        if len(tokens) >= self.context:
            raise UsageError(f"{label} has {len(tokens)} tokens, which leaves no room in a context of {self.context}.")
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < self.limits.vocabulary:
            return tuple(tokens)
        for token in tokens:
            if (
                isinstance(token, bool)
                or not isinstance(token, Integral)
                or not 0 <= int(token) < self.limits.vocabulary
            ):
                raise UsageError(f"{label} holds {token!r}, but token ids run from 0 to {self.limits.vocabulary - 1}.")
        return tuple(map(int, tokens))

    def encode_message(self, prompt: Any, label: str, raw: bool) -> tuple[int, ...]:
        """As the commands do: text is a user's chat message, or bytes for a made-up model without a tokenizer."""
        assert self.limits
        made_up = callable(self.model) or self.model.source.random_weights
        if isinstance(prompt, str) and self.tokenizer is None and made_up:
            prompt = [byte % self.limits.vocabulary for byte in prompt.encode(errors="replace")]
        elif isinstance(prompt, str) and prompt and not raw and getattr(self.tokenizer, "chat_template", None):
            prompt = [{"role": "user", "content": prompt}]
        return self.encode(prompt, label)

    def need_tokenizer(self, why: str) -> Any:
        if self.tokenizer is None:
            raise UsageError(f"{why}, but the model has no tokenizer. Use token ids, or pass tokenizer=.")
        return self.tokenizer

    def _tokenize(self, text: str, label: str, special: bool) -> list[int]:
        tokenizer = self.need_tokenizer(f"{label} is text")
        if self.context and len(text) > self.context * _MOST_CHARACTERS_A_TOKEN:
            raise UsageError(f"{label} has {len(text)} characters, far beyond a context of {self.context} tokens.")
        try:
            return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        except TypeError as error:
            raise UsageError(f"{label} is not valid Unicode text.") from error

    def _render(self, messages: Sequence[Any], label: str) -> str:
        tokenizer = self.need_tokenizer(f"{label} is a chat")
        if not tokenizer.chat_template:
            raise UsageError(f"{label} is a chat, but the model has no chat template.")
        if not all("role" in message and message.keys() & {"content", "tool_calls"} for message in messages):
            raise UsageError(f'{label} has a message without a "role" or a "content".')
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template can raise anything.
            raise UsageError(f"{label} does not fit the model's chat template: {error}") from error
