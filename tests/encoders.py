"""Encoder folders with random weights and a tokenizer of their own, so that no download is needed."""

import itertools
import json
import random
import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.2,
    "max_position_embeddings": 48,
}
WORDS = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", "lmnrst", "aeiouy")]


def word_tokenizer():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    core = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer(lowercase=False)
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    )


def texts(count, median_words, seed=0):
    """Lengths are log-normal, as those of real sentences and passages roughly are."""
    chance = random.Random(seed)
    lengths = (max(1, round(median_words * chance.lognormvariate(0, 0.8))) for _ in range(count))
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


def bert_folder(folder, kind="BertModel", sizes=TINY, **changes):
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    getattr(transformers, kind)(transformers.BertConfig(vocab_size=len(tokenizer), **sizes, **changes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder


def add_recipe(folder, modules, **settings):
    """`modules` are the kinds and settings of what follows the transformer, as sentence-transformers stores them."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        (folder / path).mkdir()
        if config:
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder
