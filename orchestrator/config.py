"""The options of an `Orchestrator`, checked once."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from orchestrator_workers.protocol.errors import UsageError

MOST_RANKS = 1024
DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "auto": None}


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)


def dtype_name(dtype: Any) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name or "auto", name)
    if name is not None and name not in DTYPES:
        raise UsageError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return name


@dataclass(frozen=True, kw_only=True)
class Options:
    tp: int = 1
    """Ranks that share one copy of the model."""
    dp: int = 1
    """Independent replicas."""
    tp_plan: Mapping[str, str] | None = None
    """Module name pattern to style. By default, the model's own plan."""
    device: str = "auto"
    """"auto", "cpu", "cuda", or "cuda:N" for the GPUs from N on."""
    dtype: str | None = None
    """By default, the model's own."""
    executor: str = "spawn"
    seed: int | None = None
    """For random weights, factories, the ranks' generators and unseeded sampling."""
    debug_dump_path: str | os.PathLike[str] | None = None
    """Where each rank gets a folder for its debug dump. ORCHESTRATOR_DEBUG_DUMP_PATH overrides it."""
    timeout_s: float = 60.0
    """How long a busy rank may go without getting further before it counts as stuck."""
    threads: int | None = None
    """For each rank. By default, the cores are shared out."""
    spare: bool = True
    """For a Hub id or a folder, keep one idle process with the imports done, to replace a rank sooner."""
    random_weights: bool = False
    trust_remote_code: bool = False
    progress: bool = False
    """Show a progress bar during captures."""
    ray_address: str | None = None
    """By default, the caller's own connection, then RAY_ADDRESS, then a cluster that runs on this machine."""
    placement_group: Any = None
    """By default, the one that the caller runs in if that has room, and otherwise a new one."""
    cpus_per_rank: float | None = None
    """What each rank reserves from Ray. By default, one."""
    gpus_per_rank: float | None = None
    """One GPU or a fraction of one. By default, one if the ranks run on GPUs."""
    placement_timeout_s: float = 60.0
    """How long to wait for Ray to find room."""

    def __post_init__(self) -> None:
        if whole_number("tp", self.tp) * whole_number("dp", self.dp) > MOST_RANKS:
            raise UsageError(f"tp x dp is {self.tp * self.dp}, and at most {MOST_RANKS} ranks are supported.")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise UsageError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        if self.executor not in ("spawn", "ray"):
            raise UsageError(f'executor must be "spawn" or "ray", not {self.executor!r}.')
        if self.tp_plan is not None and not (
            isinstance(self.tp_plan, Mapping) and all(isinstance(x, str) for pair in self.tp_plan.items() for x in pair)
        ):
            raise UsageError('tp_plan must map module names to styles, as in {"up": "colwise", "down": "rowwise"}.')
        for name in ("timeout_s", "placement_timeout_s"):
            if not isinstance(seconds := getattr(self, name), Real) or not 0 < float(seconds) < math.inf:
                raise UsageError(f"{name} must be a positive number of seconds, not {seconds!r}.")
        if self.seed is not None:
            whole_number("seed", self.seed, 0, 2**63 - 1)
        if self.threads is not None:
            whole_number("threads", self.threads)
        self._check_ray_options()

    def _check_ray_options(self) -> None:
        for name in ("ray_address", "placement_group", "cpus_per_rank", "gpus_per_rank"):
            if getattr(self, name) is not None and self.executor != "ray":
                raise UsageError(f'{name} needs executor="ray" (--executor ray).')
        if self.executor == "ray" and ":" in self.device:
            raise UsageError(f"Ray picks the GPUs, so device must be auto, cpu or cuda, not {self.device!r}.")
        if not isinstance(self.ray_address, str | None):
            raise UsageError(f'ray_address must be a string such as "10.0.0.1:6379", not {self.ray_address!r}.')
        for name, most in (("cpus_per_rank", 4096), ("gpus_per_rank", 1)):
            amount = getattr(self, name)
            if amount is not None and not (isinstance(amount, Real) and 0.001 <= float(amount) <= most):
                raise UsageError(f"{name} must be a number from 0.001 to {most}, not {amount!r}.")
