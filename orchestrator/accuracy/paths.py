"""A path is one way to run a model: a layout, a graph mode and a dtype, compiled or not."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from orchestrator_workers.protocol.errors import UsageError

from ..config import dtype_name, whole_number
from ..ladder import Policy


@dataclass(frozen=True)
class RunPath:
    tp: int = 1
    dp: int = 1
    mode: str = "auto"
    dtype: str | None = None
    """None is the model's own."""
    compile: bool = False
    split_at: str | None = None
    """Names joined by "+"."""

    @classmethod
    def parse(cls, text: str, defaults: Mapping[str, Any]) -> Self:
        """From text such as "tp=2,mode=eager,compile"."""
        keys, given = [field.name for field in fields(cls)], dict[str, Any]()
        for key, has_value, value in (part.partition("=") for part in text.replace(",", " ").split()):
            key = key.replace("-", "_")
            if key not in keys or key in given or not (has_value or key == "compile"):
                raise UsageError(
                    f"The path {text!r} must be KEY=VALUE pairs, with at most one each of {', '.join(keys)}."
                )
            flags = {"": True, "true": True, "false": False}
            given[key] = int(value) if value.isdecimal() and len(value) < 9 else flags.get(value.lower(), value)
        found = {key: defaults[key] for key in keys if key in defaults} | given
        found["dtype"] = dtype_name(found.get("dtype"))
        path = cls(**found)
        whole_number("tp", path.tp), whole_number("dp", path.dp), Policy(path.mode)
        if not isinstance(path.compile, bool) or not isinstance(path.split_at, str | None):
            raise UsageError(f"In the path {text!r}, compile must be true or false, and split_at a name.")
        return path

    @property
    def name(self) -> str:
        """Without the dtype. Stored files hold this text."""
        split = f",split_at={'+'.join(sorted(self.split_at.split('+')))}" if self.split_at else ""
        return f"tp={self.tp},dp={self.dp},mode={self.mode}{',compile=true' * self.compile}{split}"

    def __str__(self) -> str:
        return f"{self.name},dtype={self.dtype}"

    def options(self) -> dict[str, Any]:
        """For a `Generator`. A mode that was asked for by name must not step down, or another path would be scored."""
        options = {"tp": self.tp, "dp": self.dp, "dtype": self.dtype, "mode": self.mode, "strict": self.mode != "auto"}
        return options | {"compile": self.compile, "split_at": self.split_at.split("+") if self.split_at else ()}
