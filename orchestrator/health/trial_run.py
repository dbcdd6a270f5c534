"""A tiny capture on real ranks, which tries all that a launch needs: processes, collectives, graphs and replay."""

import warnings
from typing import Any

from .check import Check, attempt

_ADVICE = "Mend any problem above first. Then add --debug-dump-path DIR, and run python -m orchestrator.inspect DIR."


def check(options: dict[str, Any]) -> Check:
    return attempt("capture", _ADVICE, lambda: _run(options))


def _run(options: dict[str, Any]) -> str:
    import torch
    from torch import nn

    from ..controller import Orchestrator

    tp = options["tp"]
    model, x = nn.Sequential(nn.Linear(8, 4 * tp), nn.GELU(), nn.Linear(4 * tp, 8)), torch.randn(4, 8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*for checking, not for speed")
        with Orchestrator(model, tp_plan={"0": "colwise", "2": "rowwise"}, **options) as ranks:
            step = ranks.capture((x,), batch=[4], strict=True)
            torch.testing.assert_close(step(x), model(x), atol=1e-2, rtol=1e-2)  # A GPU may be set to TF32.
            devices = ", ".join(dict.fromkeys(rank.device for rank in ranks.report().ranks))
    return f"{tp} rank(s) on {devices} captured a graph, and its replay matches eager"
