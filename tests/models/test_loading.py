"""What a rank takes from a checkpoint."""

import json
import re
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from orchestrator import UsageError
from orchestrator.config import Options
from orchestrator.sources import Checkpoint
from orchestrator.tasks.language_model import LanguageModel
from orchestrator_workers.models import loading, pretrained
from orchestrator_workers.parallel.shard import take
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import Source
from support import saved, tiny

WHOLE = Rank()


def load(folder, dtype=None, rank=WHOLE, **options):
    checkpoint = Checkpoint(folder, Options(**options), causal=True)
    checkpoint.fetch_weights()
    return loading.load(Source(checkpoint.source, dtype, None, 0), rank, torch.device("cpu"))[0]


def assert_loads_as_transformers_does(folder, dtype=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype or "auto")
    expected = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    torch.testing.assert_close(load(folder, dtype).tensors(), expected, rtol=0, atol=0)


def configure(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def as_bin(folder, weights):
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")


@pytest.mark.parametrize("stated", ["bfloat16", "float32", None])
@pytest.mark.parametrize("asked", [None, "float32", "float16"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_any_type_is_loaded_as_any_other(stored, stated, asked, tmp_path):
    configure(saved(tiny("gemma2").to(stored), tmp_path), dtype=stated)
    assert_loads_as_transformers_does(tmp_path, asked)


@pytest.mark.parametrize("prefix", ["model.", ""])
def test_a_few_wider_tensors_stay_exact(prefix, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    weights = {prefix + name: t if t.ndim == 1 else t.bfloat16() for name, t in model.model.state_dict().items()}
    save_file(weights, saved(model, tmp_path) / "model.safetensors")
    assert_loads_as_transformers_does(tmp_path, "float32")


def test_sharded_files(tmp_path):
    saved(tiny("mixtral"), tmp_path, max_shard_size="500KB")
    assert_loads_as_transformers_does(tmp_path)
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(UsageError, match="lacks the file model-00002"):
        load(tmp_path)


def test_a_bin_file(tmp_path):
    model = tiny("gpt2").half()
    as_bin(saved(model, tmp_path), model.state_dict())
    configure(tmp_path, dtype=None)
    assert_loads_as_transformers_does(tmp_path)


def test_weights_that_are_built_off_the_meta_device_are_loaded_too(tmp_path):
    assert_loads_as_transformers_does(saved(tiny("diffllama", num_key_value_heads=2), tmp_path))


def test_the_checkpoint_decides_whether_weights_are_tied(tmp_path):
    configure(saved(tiny("llama"), tmp_path), tie_word_embeddings=True)
    assert_loads_as_transformers_does(tmp_path)


def mapped_files():
    rows = re.findall(r"^(\w+)-(\w+) .* (/.*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return [(range(int(start, 16), int(stop, 16)), Path(path)) for start, stop, path in rows]


@pytest.mark.parametrize("form", ["safetensors", "bin", "with an unused float32 tensor"])
def test_a_rank_copies_only_its_slice_out_of_the_mapped_file(form, tmp_path):
    model = tiny("llama").bfloat16()
    folder, weights = saved(model, tmp_path), model.state_dict()
    if form == "bin":
        as_bin(folder, weights)
    elif form != "safetensors":
        save_file(
            weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}, folder / "model.safetensors"
        )
    stored = pretrained.stored_weights(Checkpoint(folder, Options()).source)
    mapped = [addresses for addresses, path in mapped_files() if path.parent == folder.resolve()]
    assert [name for name, t in stored.items() if not any(t.data_ptr() in addresses for addresses in mapped)] == []
    shard = load(folder, "float32", Rank(2, 0, 3, 1))
    for name, own in shard.model.named_parameters():
        assert torch.equal(own, take(weights[name], shard.cut(name)).float())
        assert own.untyped_storage().nbytes() == own.nbytes
    assert shard.model.model.layers.get_submodule("0.mlp.down_proj").weight.shape == (96, 46)


def test_random_weights_are_one_model_on_every_layout(tmp_path):
    tiny("qwen3").config.save_pretrained(tmp_path)
    whole, part = (load(tmp_path, rank=rank, random_weights=True) for rank in (WHOLE, Rank(1, 0, 2, 1)))
    for name, own in part.tensors().items():
        assert torch.equal(own, take(whole.tensors()[name], part.cut(name))) and own.std() > 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no weights"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
            "Cannot read the weights",
        ),
        (lambda folder: as_bin(folder, {"lm_head.weight": Fraction(1)}), "more than tensors"),
        (lambda folder: configure(folder, num_hidden_layers=3), "lacks 9 weights"),
        (lambda folder: configure(folder, vocab_size=212), r"makes it \[212, 96\]"),
        (lambda folder: configure(folder, hidden_size="wide"), "Cannot use the config.json"),
        (lambda folder: configure(folder, hidden_act="novel"), "cannot build the model"),
        (lambda folder: configure(folder, model_type="novel"), "Cannot use the config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot use the config.json"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "Cannot use the generation config"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "Cannot load the tokenizer"),
    ],
)
def test_a_spoilt_folder_gets_one_line(spoil, message, tmp_path):
    spoil(saved(tiny("llama"), tmp_path))
    with pytest.raises(UsageError, match=message) as caught:
        LanguageModel(tmp_path, Options())
        load(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_that_would_change_the_tokens_of_transformers_are_pointed_out(file, tmp_path, recwarn):
    saved(tiny("llama"), tmp_path)
    if file == "config.json":
        (tmp_path / "generation_config.json").unlink()
    configure(tmp_path, file, repetition_penalty=1.0, num_beams=1, do_sample=True, temperature=0.6, eos_token_id=[4, 5])
    assert LanguageModel(tmp_path, Options()).limits.stop_tokens == {4, 5}
    assert not [warning for warning in recwarn if "does not apply" in str(warning.message)]
    configure(tmp_path, file, repetition_penalty=1.1, suppress_tokens=[3])
    with pytest.warns(UserWarning, match="sets repetition_penalty, suppress_tokens, which a Generator does not apply"):
        LanguageModel(tmp_path, Options())


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({mark!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    model, mark = tiny("llama"), tmp_path / "ran"
    folder = saved(model, tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    configure(folder, model_type="own", architectures=["OwnModel"], auto_map=classes)
    with pytest.raises(UsageError, match="--trust-remote-code"):
        load(folder)
    assert not mark.exists()
    own = load(folder, trust_remote_code=True).model
    assert mark.exists() and type(own).__name__ == "OwnModel"
    torch.testing.assert_close(own.state_dict(), model.state_dict())
