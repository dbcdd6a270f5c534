"""Finds the passage that answers a question.

python launch/examples/embed.py [MODEL] [DEVICE]
"""

import sys

from orchestrator import Encoder

PASSAGES = [
    "A CUDA graph records kernel launches once and replays them.",
    "Sourdough needs a lively starter and a hot oven.",
    "The Danube flows through ten countries.",
]
model = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
device = sys.argv[2] if sys.argv[2:] else "auto"

with Encoder(model, max_length=32, device=device) as encoder:
    scores = encoder.embed(PASSAGES) @ encoder.embed("How do I bake bread?")
    print(f"Best passage: {PASSAGES[scores.argmax()]}\n")
    print(encoder.ranks.report())
