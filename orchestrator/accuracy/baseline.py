"""The unsharded eager model, as `transformers` runs it in this process, with none of our kernels or caches."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from orchestrator_workers.capture.verification import Jitter
from orchestrator_workers.models import loading
from orchestrator_workers.protocol.errors import UsageError, first_line
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import Source

from ..tasks.language_model import LanguageModel

_ROWS_AT_ONCE = 32
_NOT_FINITE = 1e30


def build(function: Callable[[], Any], seed: int) -> Any:
    loading.seed_everything(seed)
    try:
        return function()
    except Exception as error:
        raise UsageError(f"The model function raised {type(error).__name__}: {first_line(error)}") from error


def _load(model: LanguageModel, dtype: str, device: torch.device, seed: int) -> Any:
    if callable(model.model):
        return build(model.model, seed).to(getattr(torch, dtype))
    source = model.model.source
    if source.random_weights:
        return loading.load(Source(source, dtype, None, seed), Rank(), device)[0].model
    model.model.fetch_weights()
    return transformers.AutoModelForCausalLM.from_pretrained(
        source.folder, dtype=getattr(torch, dtype), trust_remote_code=source.trust_remote_code
    )


class Baseline:
    def __init__(self, model: LanguageModel, dtype: str, device: torch.device, seed: int) -> None:
        assert model.limits and model.context
        self._device, self._context, self._stop_tokens = device, model.context, model.limits.stop_tokens
        self._model = _load(model, dtype, device, seed).to(device).eval()
        self._model.set_attn_implementation("eager")  # The others leave soft-capping out.
        # Like a Generator, it takes only the stop tokens from the model's own generation config.
        stop = sorted(self._stop_tokens)
        self._model.generation_config = transformers.GenerationConfig(eos_token_id=stop or None, pad_token_id=0)
        self._keeps_logits = "logits_to_keep" in inspect.signature(self._model.forward).parameters

    def generate(self, prompts: Sequence[Sequence[int]], most: int) -> list[list[int]]:
        """Greedy. A batch ends with its context, so a prompt that leaves less room goes in another."""
        by_room, replies = defaultdict(list), {}
        for index, prompt in enumerate(prompts):
            by_room[min(most, self._context - len(prompt))].append(index)
        for room, indices in by_room.items():
            width = max(len(prompts[index]) for index in indices)
            padded = [[-1] * (width - len(prompts[index])) + list(prompts[index]) for index in indices]
            ids = torch.tensor(padded, device=self._device)
            made = self._model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=room)
            for index, tokens in zip(indices, made[:, width:].tolist(), strict=True):
                end = next((at for at, token in enumerate(tokens, 1) if token in self._stop_tokens), None)
                replies[index] = tokens[:end]
        return [replies[index] for index in range(len(prompts))]

    @torch.no_grad()
    def compare(self, prompt: Sequence[int], tokens: list[int], logits: Tensor) -> dict[str, Any]:
        """The fields of a `Result`, for a path that drew `tokens` from `logits`."""
        ids = torch.tensor([[*prompt, *tokens[:-1]]], device=self._device)
        keep = {"logits_to_keep": len(tokens)} if self._keeps_logits else {}

        def run() -> Tensor:
            return self._model(ids, use_cache=False, **keep).logits[0, -len(tokens) :]

        expected = run()
        with Jitter():
            rounded = run()
        rounding = _divergence(expected, rounded)
        return {
            "tokens": len(tokens),
            "flips": _flips(expected, torch.tensor(tokens, device=self._device)),
            "divergence": _divergence(expected, logits),
            "rounding_flips": _flips(expected, rounded.argmax(-1)),
            "rounding_divergence": rounding if rounding < _NOT_FINITE else 0.0,  # An overflow excuses nothing.
        }


def _flips(expected: Tensor, tokens: Tensor) -> int:
    """Either token of an exact tie is the top one."""
    return int((expected.gather(1, tokens[:, None])[:, 0] != expected.amax(-1)).sum())


def _divergence(expected: Tensor, logits: Tensor) -> float:
    """In float64, since that of two float32 paths is far below what float32 resolves."""
    total = 0.0
    for pair in zip(expected.split(_ROWS_AT_ONCE), logits.split(_ROWS_AT_ONCE), strict=True):
        p, q = (rows.to(expected.device).double().log_softmax(-1) for rows in pair)
        total += float((p.exp() * (p - q)).masked_fill(p == -torch.inf, 0).sum())
    return max(total, 0.0) if total < _NOT_FINITE else _NOT_FINITE
