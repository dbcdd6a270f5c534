"""The model under test, as far as it can be known before a rank starts."""

import inspect
from pathlib import Path
from typing import Any

from orchestrator_workers.models import loading, pretrained
from orchestrator_workers.parallel.plan import lay_out

from ..command import import_function, names_a_function
from ..config import Options
from ..sources import locate
from ..tasks.language_model import LanguageModel, limits_of, load_tokenizer
from .baseline import build
from .results import digest

_BESIDE_THE_WEIGHTS = ("config.json", "generation_config.json", "tokenizer*", "chat_template*", "modeling*.py")


class Subject:
    def __init__(self, name: str, options: Options, tp_sizes: set[int]) -> None:
        self._function = import_function(name) if names_a_function(name) else None
        self.model = LanguageModel(self._function or name, options)
        if self._function:
            built = build(self._function, options.seed or 0)
            self.model.learn(limits_of(built))
            if built.name_or_path:
                self.model.tokenizer = load_tokenizer(locate(built.name_or_path, options), options.trust_remote_code)
            self._checksum = loading.checksum(built)
        else:
            built = self.model.model.skeleton
        for tp in tp_sizes:
            lay_out(built, options.tp_plan, tp)
        self.dtype = str(built.dtype).removeprefix("torch.")

    def identity(self) -> str:
        """It changes with the weights and the tokenizer, so that the results of others are never resumed."""
        facts: list[Any] = []
        if self._function:
            facts.append(self._checksum)
            files = [Path(getattr(inspect.getmodule(self._function), "__file__", None) or "")]
        else:
            checkpoint = self.model.model
            checkpoint.fetch_weights()
            named = sorted(file for pattern in _BESIDE_THE_WEIGHTS for file in checkpoint.folder.glob(pattern))
            files = [*named, *pretrained.weight_files(checkpoint.source.folder)]
        return digest([*facts, *((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file())])
