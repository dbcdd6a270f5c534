"""Every causal model type of `transformers` against `Generator`, at tp=1 and tp=2.

    PYTHONPATH=tests python tests/models/sweep.py [TYPE ...]

Without types it rewrites the table in docs/coverage.md. It exits with 1 if any type is wrong or crashes.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from orchestrator import UsageError
from orchestrator_workers.protocol.errors import first_line
from shrink import random_model, tiny_config
from support import SharedRanks, assert_same_logits, greedy, random_prompts

PAGE = Path(__file__).parents[2] / "docs/coverage.md"
PROMPTS = [[3], *random_prompts(2, 30), list(range(4, 74))]
MATCHES, FAULT = "Matches", "FAULT"


def verdict(ranks, model_type):
    with tempfile.TemporaryDirectory() as folder:
        config, model, unbuilt = transformers.PreTrainedConfig(), None, None
        try:
            config = tiny_config(model_type)
            model = random_model(config)
            model.save_pretrained(folder)
        except Exception as error:  # Its configuration may still show that it is refused.
            unbuilt = f"Not checked: `transformers` cannot build it ({first_line(error).split(' but ')[0][:80]})"
        if unbuilt or type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            config.save_pretrained(folder)
        try:
            generator = ranks.generator(folder, max_batch=2, max_prefill_tokens=32)
            assert_same_logits(generator, model, PROMPTS)
            # The cache of transformers has rules of its own, which a single pass does not show.
            model.generation_config = transformers.GenerationConfig()
            (done,) = generator.generate(PROMPTS[-1:], max_new_tokens=8, ignore_eos=True)
            assert done.token_ids == greedy(model, PROMPTS[-1], 8), "the tokens are not those of generate()"
        except UsageError as error:
            if unbuilt and "cannot generate here" not in str(error):
                return unbuilt
            reason = re.sub(r".*cannot generate here: (our paged attention does not implement )?", "", str(error))
            reason = re.sub(rf"{type(model).__name__}|^{model_type}\b", "this type", reason)
            return "Refused: " + re.sub(r"\.( [A-Z].*|$)| by \d.*", "", reason)
        except Exception as error:
            return f"{FAULT}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        lower = {bucket.mode for bucket in generator.buckets} - {"full"}
        return MATCHES + (f", with {' and '.join(sorted(lower))} buckets" if lower else "")


def table(verdicts):
    groups = defaultdict(list)
    for model_type, (whole, split) in sorted(verdicts.items()):
        groups[whole, "The same" if split == whole else split].append(model_type)
    ordered = sorted(groups.items(), key=lambda group: (not group[0][0].startswith(MATCHES), -len(group[1])))
    whole, split = (sum(pair[side].startswith(MATCHES) for pair in verdicts.values()) for side in (0, 1))
    return "\n".join(
        [
            f"Of the {len(verdicts)} types in `transformers` {transformers.__version__}, {whole} match at tp=1 "
            f"and {split} at tp=2.\n\n| Types | tp=1 | tp=2 |\n|---|---|---|",
            *(f"| {', '.join(types)} | {one} | {two} |" for (one, two), types in ordered),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--device", default="cpu")
    arguments, verdicts = parser.parse_args(), defaultdict(list)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for tp in (1, 2):
        with SharedRanks(tp=tp, device=arguments.device, threads=1) as ranks:
            for model_type in arguments.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
                whole = verdicts[model_type][0] if tp > 1 else MATCHES
                verdicts[model_type].append(verdict(ranks, model_type) if whole.startswith(MATCHES) else whole)
                print(f"{model_type} tp={tp}: {verdicts[model_type][-1]}", flush=True)
    if not arguments.types:
        text, heading, _ = PAGE.read_text().partition("## Results\n")
        PAGE.write_text(f"{text}{heading}\n{table(verdicts)}\n")
    return any(text.startswith(FAULT) for pair in verdicts.values() for text in pair)


if __name__ == "__main__":
    sys.exit(main())
