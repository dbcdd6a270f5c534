"""A decode step that keeps a KV cache, captured in this process.

python launch/examples/decode_step.py [DEVICE]
"""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import capture


class Decoder(nn.Module):
    def __init__(self, vocabulary=100, width=32, context=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.qkv = nn.Linear(width, 3 * width)
        self.register_buffer("cache", torch.zeros(2, context, width))
        # A tensor that is updated in place. A Python integer would make the step run eagerly.
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, token):
        x = self.embed(token)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        self.cache.index_copy_(1, self.position, torch.stack([k, v]))
        visible = torch.arange(self.cache.shape[1], device=x.device) <= self.position
        self.position += 1
        return self.head(x + F.scaled_dot_product_attention(q, *self.cache, visible[None]))


device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
model, token = Decoder().to(device).eval(), torch.tensor([1], device=device)
eager = copy.deepcopy(model)

step = capture(model, (token,))  # The cache and the position are as they were.
for _ in range(20):
    logits = step(token)
    torch.testing.assert_close(logits, eager(token))
    token = logits.argmax(-1)
print(step.report())
