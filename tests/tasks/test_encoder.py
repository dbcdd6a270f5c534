import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import save_file

from encoders import add_recipe, bert_folder, texts, word_tokenizer
from modules import assert_same
from orchestrator import Encoder, UsageError
from orchestrator.tasks.recipe import read_recipe
from orchestrator_workers.heads import POOLINGS
from support import published

POOLING = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
DENSE = {"in_features": 64, "out_features": 20, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}


def reference(model):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(model), device="cpu")


def assert_only_replayed(encoder):
    steps = encoder.ranks.report().steps
    assert {bucket.mode for bucket in encoder.buckets} == {"full"} and not any(step.misses for step in steps)
    assert sum(bucket.hits for bucket in encoder.buckets)


@torch.no_grad()
def logits_of(model, tokenizer, inputs, limit):
    parts = ((item,) if isinstance(item, str) else item for item in inputs)
    return torch.cat(
        [model(**tokenizer(*p, truncation=True, max_length=limit, return_tensors="pt")).logits for p in parts]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = bert_folder(tmp_path_factory.mktemp("encoder"))
    add_recipe(
        folder, [("Pooling", POOLING), ("Dense", DENSE), ("Normalize", {})], max_seq_length=30, do_lower_case=True
    )
    save_file(
        {"linear.weight": torch.randn(20, 64) / 8, "linear.bias": torch.randn(20)}, folder / "2_Dense/model.safetensors"
    )
    prompts = {"prompts": {"query": "bala "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


@pytest.fixture(scope="module")
def encoder(folder, device):
    with Encoder(folder, tp=2, dp=2, device=device) as encoder:
        yield encoder


def test_it_follows_the_models_own_recipe_on_several_ranks(encoder, folder):
    inputs = [*texts(700, 12), "", "BALA Bame", "  spaces  ", "bala " * 500]
    assert_same(encoder.embed(inputs), reference(folder).encode(inputs, convert_to_tensor=True), 1e-4)
    assert_only_replayed(encoder)


def test_threads_and_forms_of_input(encoder):
    inputs = texts(40, 8, seed=1)
    whole = encoder.embed(inputs)
    with ThreadPoolExecutor(8) as threads:
        assert_same(torch.stack(list(threads.map(encoder.embed, inputs))), whole, 1e-4)
    assert_same(encoder.embed(iter(inputs[:3])), whole[:3], 1e-4)
    assert_same(encoder.embed([encoder.tokenizer(f"bala {inputs[0]}").input_ids]), whole[:1], 1e-4)
    assert encoder.embed([]).shape == (0, 20)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["a", None], "Input 1 must be a string"),
        ([("a", "b")], "Input 0 must be a string"),
        ([[10**6]], "outside the model's"),
        ([[1] * 31], "the model takes 30"),
        ([[]], "no tokens"),
        (["\ud800"], "tokenizer refused"),
        (3, "must be a list"),
    ],
)
def test_bad_inputs_are_refused(encoder, inputs, message):
    with pytest.raises(UsageError, match=message):
        encoder.embed(inputs)


def test_an_embedding_model_does_not_classify(encoder):
    with pytest.raises(UsageError, match="no classification head"):
        encoder.classify(["a"])


@pytest.mark.parametrize("name", POOLINGS)
def test_each_pooling_is_that_of_sentence_transformers(tmp_path, name):
    add_recipe(bert_folder(tmp_path), [("Pooling", {"word_embedding_dimension": 32, "pooling_mode": name})])
    inputs, theirs = texts(5, 8), reference(tmp_path)
    batch = word_tokenizer()(inputs, padding=True, return_tensors="pt")
    batch["attention_mask"] = batch["attention_mask"].bool()
    got = read_recipe(tmp_path, None).head()(transformers.AutoModel.from_pretrained(tmp_path), **batch)
    assert_same(got, theirs.encode(inputs, convert_to_tensor=True))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("Pooling", POOLING), ("LSTM", {})], "module 2 is a LSTM"),
        ([("Pooling", {"pooling_mode": "median"})], "pools by 'median'"),
        ([("Pooling", POOLING), ("Dense", DENSE)], "2_Dense holds no weights"),
        ([("Pooling", POOLING), ("Dense", {**DENSE, "activation_function": "os.abort"})], "not one of torch.nn"),
        ([("Pooling", POOLING), ("Dense", {**DENSE, "use_residual": True})], "sets use_residual"),
    ],
)
def test_a_recipe_that_it_cannot_follow_is_refused(tmp_path, modules, message):
    with pytest.raises(UsageError, match=message):
        Encoder(add_recipe(bert_folder(tmp_path), modules))


def test_a_length_beyond_the_models_is_refused(folder):
    with pytest.raises(UsageError, match="max_length must be a whole number from 4 to 48"):
        Encoder(folder, max_length=49)


def test_a_cross_encoder(tmp_path, device):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        bert_folder(tmp_path, "BertForSequenceClassification", num_labels=3)
    )
    inputs = [*zip(texts(20, 6), texts(20, 20, seed=1), strict=True), "bala"]
    with Encoder(model, tokenizer=word_tokenizer(), device=device) as encoder:
        assert_same(encoder.classify(inputs), logits_of(model, word_tokenizer(), inputs, 48), 1e-4)
        assert_only_replayed(encoder)
        with pytest.raises(UsageError, match="Use classify"):
            encoder.embed(["bala"])


def test_a_shape_alone_with_a_head_to_leave_out_and_a_length_captured_on_demand(tmp_path, device):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.RobertaConfig(
        **sizes, vocab_size=50, max_position_embeddings=602, architectures=["RobertaForMaskedLM"]
    ).save_pretrained(tmp_path)
    inputs = [[5, 6, 7], [9] * 600]
    with Encoder(tmp_path, random_weights=True, device=device) as encoder:
        assert max(bucket.shape["length"] for bucket in encoder.buckets) < encoder.max_length == 600

        def eager(model):
            rows = (model.base_model(torch.tensor([ids], device=model.device)) for ids in inputs)
            return torch.cat([row.last_hidden_state.mean(1) for row in rows])

        assert_same(encoder.embed(inputs), encoder.ranks.apply(eager)["rank_0"], 1e-4)
        assert_only_replayed(encoder)
        with pytest.raises(UsageError, match="no tokenizer"):
            encoder.embed(["text"])


@pytest.mark.hub
def test_all_minilm_equals_sentence_transformers():
    name = published("sentence-transformers/all-MiniLM-L6-v2")
    inputs = ["A man is eating food.", "", "Graphs replay kernels. " * 9, "Ünïcödé 文字", "Far too long. " * 200]
    with Encoder(name) as encoder:
        assert_same(encoder.embed(inputs), reference(name).encode(inputs, convert_to_tensor=True), 1e-4)
        assert_only_replayed(encoder)


@pytest.mark.hub
def test_ms_marco_equals_eager():
    name = published("cross-encoder/ms-marco-MiniLM-L6-v2")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    pairs = [("How big is Berlin?", text) for text in ("Berlin has 3.5 million people.", "Cats purr. " * 20)]
    with Encoder(name, max_length=24) as encoder:
        assert_same(encoder.classify(pairs), logits_of(model, encoder.tokenizer, pairs, 24), 1e-4)
        assert_only_replayed(encoder)
