"""A Ray Serve deployment that owns its ranks. It needs ray[serve] and a running cluster.

python launch/examples/ray_serve.py [MODEL]
"""

import asyncio
import sys

import ray
from ray import serve

from orchestrator import Generator


@serve.deployment(max_ongoing_requests=64)
class Writer:
    def __init__(self, model: str) -> None:
        self.generator = Generator(model, executor="ray", dp=2)

    async def write(self, prompt: str) -> str:
        (future,) = self.generator.submit([prompt], max_new_tokens=16)
        return (await asyncio.wrap_future(future)).text


ray.init(address="auto")
writer = serve.run(Writer.bind(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"))
print(writer.write.remote("The capital of France is").result())
serve.delete("default")
