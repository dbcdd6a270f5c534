"""A module of your own on two replicas of two ranks each.

python launch/examples/plain_module.py [DEVICE]
"""

import sys

import torch
from torch import nn

from orchestrator import Orchestrator


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


model, x = FeedForward(64).eval(), torch.randn(100, 64)
device = sys.argv[1] if sys.argv[1:] else "auto"

with Orchestrator(model, tp=2, dp=2, tp_plan={"up": "colwise", "down": "rowwise"}, device=device) as ranks:
    step = ranks.capture((x[:8],), batch=[1, 8, 32])
    torch.testing.assert_close(step(x[:5]), model(x[:5]))  # Padded to 8 rows.
    torch.testing.assert_close(step(x), model(x))  # Split over buckets and replicas.
    print(ranks.report())
