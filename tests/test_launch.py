"""The launch command, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from orchestrator import launch
from orchestrator.config import Options
from orchestrator.tasks.language_model import LanguageModel
from support import byte_tokenizer, greedy, saved, tiny

ROOT = Path(__file__).parents[1]
TOKENIZER = byte_tokenizer()
SMALL = ["--max-batch", "2", "--max-new-tokens", "5"]
USERS_CODE = """
import torch
import transformers

def language_model():
    return transformers.AutoModelForCausalLM.from_pretrained({folder!r})

def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.ReLU(), torch.nn.Linear(9, 2))

def example():
    return (torch.arange(12.0).view(3, 4),)
"""


@pytest.fixture(scope="module")
def model():
    return tiny("llama", vocab_size=257, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = saved(model, tmp_path_factory.mktemp("model"))
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture
def here(tmp_path, folder, monkeypatch):
    """The user's folder."""
    (tmp_path / "model").symlink_to(folder)
    (tmp_path / "users_code.py").write_text(USERS_CODE.format(folder=str(folder)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def run(here, capfd, monkeypatch):
    """The command in this process, which saves importing torch again. It gives the exit code and both streams."""

    def run(*words):
        capfd.readouterr()
        return launch.main(["--device", "cpu", *map(str, words)]), *capfd.readouterr()

    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    handler, verbosity = signal.getsignal(signal.SIGTERM), transformers.logging.get_verbosity()
    yield run
    signal.signal(signal.SIGTERM, handler)
    transformers.logging.set_verbosity(verbosity)


def start(*words, **variables):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'workers'}", **variables}
    command = [sys.executable, "-m", "orchestrator.launch", *words]
    # A shell makes its background jobs ignore SIGINT, and children inherit that.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    )


def rows(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def as_chat(text):
    return TOKENIZER.encode(f"user: {text}<end>assistant:")


def test_the_main_job_runs_without_the_hub(here, device, executor):
    words = ["-tp", "2", "-dp", "2", "--executor", executor, "--device", device, "--output", "out.jsonl", *SMALL]
    with start(*words, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(here / "empty")) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert "built-in two-layer model with random weights" in err and "Capturing" in err
    assert all(f"rank_{i}_dp_{j} | {device}" in out for i in range(2) for j in range(2))
    assert "tokens per second; 100% of" in out
    assert [(row["index"], len(row["token_ids"])) for row in rows()] == [(index, 5) for index in range(4)]


def test_prompts_go_as_chats_and_rows_end_up_in_order(run, here, model, executor):
    prompts = ["long " * 60, "é\x1b[2J", "c"]
    (here / "in.txt").write_text("\r\n".join(prompts[1:]), encoding="utf-8-sig")
    code, out, err = run(
        "--executor",
        executor,
        "--model",
        "model",
        "--prompt",
        prompts[0],
        "--prompts",
        "in.txt",
        "--output",
        "out.jsonl",
        *SMALL,
    )
    assert code == 0, err
    expected = [greedy(model, as_chat(prompt), 5) for prompt in prompts]
    assert [(row["prompt"], row["token_ids"]) for row in rows()] == list(zip(prompts, expected, strict=True))
    assert [row["text"] for row in rows()] == TOKENIZER.batch_decode(expected, skip_special_tokens=True)
    assert "> é\\x1b[2J" in out and "\x1b" not in out


def test_a_config_file_gives_defaults_with_paths_relative_to_itself(run, here, model):
    (here / "recipes").mkdir()
    recipe = 'model = "../model"\nraw = true\nprompt = ["a", "b"]\nmax_new_tokens = 9\noutput = "out.jsonl"'
    (here / "recipes/job.toml").write_text(recipe)
    code, _, err = run("--config", "recipes/job.toml", "--prompt", "c", *SMALL)
    assert code == 0, err
    assert [row["token_ids"] for row in rows("recipes/out.jsonl")] == [greedy(model, TOKENIZER.encode("c"), 5)]


@pytest.mark.parametrize("recipe", sorted((ROOT / "launch").glob("*.toml")), ids=lambda path: path.name)
def test_the_recipes_are_valid(recipe):
    arguments = launch.parse(["--config", str(recipe)])
    assert not arguments.random_weights or Path(arguments.model, "config.json").is_file()


@pytest.mark.parametrize(("name", "parameters"), [("qwen3-0.6b", 596_049_920), ("qwen3-8b", 8_190_735_360)])
def test_the_shapes_have_the_published_sizes(name, parameters):
    shape = LanguageModel(ROOT / "launch/models" / name, Options(tp=2, random_weights=True))
    assert shape.model.skeleton.num_parameters() == parameters


def test_random_weights_need_only_a_config(run, here):
    tiny("qwen3").config.save_pretrained(here / "shape")
    code, _, err = run("--model", "shape", "--random-weights", "--prompt", "ÿ", "--output", "out.jsonl", *SMALL)
    assert code == 0 and "The weights are random" in err
    assert [(row["text"], len(row["token_ids"])) for row in rows()] == [(None, 5)]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda ending: ending.name)
def test_an_interrupted_run_keeps_what_it_finished(here, ending):
    # The first prompt nearly fills the context, so it ends long before the others.
    (here / "in.jsonl").write_text("\n".join(map(json.dumps, [[1] * 8190] + [[2]] * 50)))
    words = ["--model", "model", "--device", "cpu", "--max-batch", "1", "--max-new-tokens", "8000"]
    with start(*words, "--prompts", "in.jsonl", "--output", "out.jsonl") as process:
        next(line for line in process.stdout if line.startswith(">"))
        rank, spare = (
            child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())
        )
        process.send_signal(ending)
        _, err = process.communicate()
    assert process.returncode == 130 and err.endswith("interrupted\n") and "Traceback" not in err
    assert len(rows()[0]["token_ids"]) == 2 and len(rows()) < 51
    assert not rank.is_running() and not spare.is_running()


def test_a_function_that_loads_a_language_model_brings_its_tokenizer(run, model):
    code, _, err = run("--model", "users_code:language_model", "--prompt", "Hi", "--output", "out.jsonl", *SMALL)
    assert code == 0, err
    assert [row["token_ids"] for row in rows()] == [greedy(model, as_chat("Hi"), 5)]


def test_any_other_module_runs_on_its_example(run):
    import users_code

    words = ["-tp", 2, "--tp-plan", "0=colwise", "--tp-plan", "2=rowwise", "--batch", 1, "--batch", 4]
    code, out, err = run(
        "--model", "users_code:mlp", "--example", "users_code:example", "--output", "out.jsonl", *words
    )
    assert code == 0, err
    torch.testing.assert_close(torch.tensor(rows()[0]["results"][0]), users_code.mlp()(*users_code.example()))
    assert "[3, 2]: " in out and "batch=4 | full" in out
    code, _, err = run("--model", "users_code:mlp")
    assert code == 2 and "--example" in err.splitlines()[-1]


def bert(kind, folder):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "max_position_embeddings": 16}
    model = kind(transformers.BertConfig(vocab_size=7, num_hidden_layers=1, initializer_range=0.3, **sizes)).eval()
    (saved(model, folder) / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb")
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def test_an_encoder_embeds(run, here):
    (model, tokenizer), texts = bert(transformers.BertModel, here / "bert"), ["a b b a", "b"]
    code, _, err = run("--model", "bert", "--prompt", texts[0], "--prompt", texts[1], "--output", "out.jsonl")
    assert code == 0, err
    for row, text in zip(rows(), texts, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(row["embedding"]), mean, atol=1e-4, rtol=0)


def test_a_classifier_takes_texts_and_pairs(run, here):
    model, tokenizer = bert(transformers.BertForSequenceClassification, here / "bert")
    for prompt, texts in (('"a b"', ["a b"]), ('["a", "b a"]', ["a", "b a"])):
        (here / "in.jsonl").write_text(prompt)
        code, _, err = run("--model", "bert", "--prompts", "in.jsonl", "--output", "out.jsonl")
        assert code == 0, err
        expected = model(**tokenizer(*texts, return_tensors="pt")).logits[0]
        torch.testing.assert_close(torch.tensor(rows()[0]["logits"]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tensor-parallel 2", "unrecognized arguments"),
        ("-tp 0", "tp must be"),
        ("-tp 7", "only 6 attention heads"),
        ("--dtype int8", "dtype must be"),
        ("--device cuda:99", "torch sees"),
        ("--max-batch 0", "max_batch must be"),
        ("--max-new-tokens -1", "max_new_tokens must be"),
        ("--tp-plan up", "MODULE=STYLE"),
        ("--tp-plan up=colwise", "no such module"),
        ("--model ./nowhere", "no such folder"),
        ("--model .", "no config.json"),
        ("--model a/b/c", "Unknown model"),
        (f"--model {ROOT}/launch/models/qwen3-0.6b --prompts ids.jsonl", "--random-weights"),
        ("--model users_code:absent", "Cannot import"),
        ("--model users_code:mlp --random-weights", "not for a function"),
        ("--model users_code:mlp --example users_code:example --prompt a", "takes the place"),
        ("--batch 2", "goes with --example"),
        ("--task embed --prompts ids.jsonl", "line 1 of ids.jsonl must be a text"),
        ("--task classify", "A LlamaForCausalLM cannot classify"),
        ("--prompt=", "Prompt 1 is empty"),
        ("--prompts long.txt", "line 2 of long.txt has 9017 tokens"),
        ("--prompts absent.txt", "Cannot read absent.txt"),
        ("--prompts ids.jsonl --output ids.jsonl", "would overwrite"),
        ("--output absent/out.jsonl", "no folder absent"),
        ("--config absent.toml", "absent.toml: cannot be read"),
        ("--config bad.toml", "bad.toml: unrecognized arguments: --ranks=2"),
    ],
    ids=lambda text: text.replace(str(ROOT), ""),
)
def test_bad_input_gets_one_line_before_anything_starts(run, here, words, message):
    files = {"long.txt": "a\n" + "a" * 9000, "ids.jsonl": "[1, 2]", "bad.toml": "ranks = 2", "out.jsonl": "kept"}
    for name, text in files.items():
        (here / name).write_text(text)
    code, out, err = run("--model", "model", "--output", "out.jsonl", *words.split())
    assert (code, out) == (2, "")
    assert err.startswith("error: ") and err.count("\n") == 1 and message in err
    assert {name: (here / name).read_text() for name in files} == files
