"""What a `Generator` does with requests, on a tiny model."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy
import pytest
import torch

from orchestrator import Generator, OrchestratorError, UsageError
from support import assert_same_logits, byte_tokenizer, greedy, random_prompts, saved, tiny

CONTEXT = 4096
SAMPLED = {"max_new_tokens": 12, "temperature": 1.5, "ignore_eos": True}
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny("llama", vocab_size=257, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def ending(model):
    """A prompt, and its tokens up to one that the saved model takes for an end."""
    return [7, 8, 9], greedy(model, [7, 8, 9], 4)


@pytest.fixture(scope="module")
def folder(model, ending, tmp_path_factory):
    folder = saved(model, tmp_path_factory.mktemp("model"))
    TOKENIZER.save_pretrained(folder)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [256, {ending[1][-1]}]}}')
    return folder


@pytest.fixture(scope="module")
def generator(folder, device):
    with Generator(folder, device=device, max_batch=4, max_prefill_tokens=32) as generator:
        yield generator


@pytest.fixture(scope="module")
def cramped(model, device):
    """Another layout, with four pages of cache and no tokenizer."""
    sizes = {"max_batch": 3, "max_prefill_tokens": 48, "cache_tokens": 128, "context": 200}
    with Generator(model, tp=2, dp=2, device=device, **sizes) as generator:
        yield generator


def tokens(generator, prompts, **settings):
    return [one.token_ids for one in generator.generate(prompts, **settings)]


def steps(generator):
    return generator.ranks.report().generation.steps


def prefills(generator):
    return sum(bucket.hits for bucket in generator.buckets if "tokens" in bucket.shape)


def test_no_prompts_and_no_tokens(generator):
    assert generator.generate([]) == []
    (done,) = generator.generate(["a"], max_new_tokens=0)
    assert (done.text, done.token_ids, done.finish_reason) == ("", [], "length")


def test_results_come_in_the_order_of_the_prompts(generator, cramped, model):
    prompts, counts = random_prompts(11, 50), [20, 1, 9, 2, 14, 3, 1, 7, 18, 2, 5]
    expected = [greedy(model, prompt, count) for prompt, count in zip(prompts, counts, strict=True)]
    for each in (generator, cramped):
        assert tokens(each, prompts, max_new_tokens=counts, ignore_eos=True) == expected
        assert each.ranks.report().generation.replayed_share == 1


def test_every_form_of_a_prompt(generator, model):
    ids = TOKENIZER.encode("héllo")
    forms = [
        ["héllo"],
        "héllo",
        [ids],
        ids,
        iter([tuple(ids)]),
        torch.tensor([ids]),
        torch.tensor(ids),
        numpy.array(ids),
    ]
    for prompts in forms:
        (done,) = generator.generate(prompts, max_new_tokens=4, ignore_eos=True)
        assert done.token_ids == greedy(model, ids, 4)
        assert done.text == TOKENIZER.decode(done.token_ids, skip_special_tokens=True)


def test_a_chat_goes_through_the_template(generator, model):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = greedy(model, TOKENIZER.encode("system: Be brief.<end>user: Hi<end>assistant:"), 6)
    assert tokens(generator, [chat], max_new_tokens=6, ignore_eos=True) == [expected]


def test_a_long_prompt_is_read_in_chunks(generator, model):
    before = prefills(generator)
    assert_same_logits(generator, model, [list(range(200)), [3]])
    assert prefills(generator) - before == 7


def test_a_full_cache_preempts_and_drops_nothing(generator, cramped, model):
    prompts = [[first, 2] for first in range(6)]
    before = prefills(cramped)
    assert tokens(cramped, prompts, max_new_tokens=100) == [greedy(model, prompt, 100) for prompt in prompts]
    assert prefills(cramped) - before > len(prompts), "no sequence was computed again"
    sampled = SAMPLED | {"max_new_tokens": 70, "seed": 5}
    assert tokens(cramped, prompts, **sampled) == tokens(generator, prompts, **sampled)


def test_a_seed_gives_the_same_tokens_in_any_batch_and_layout(generator, cramped):
    prompts, seeds = random_prompts(7, 40), list(range(7))
    alone = [tokens(generator, [prompt], seed=seed, **SAMPLED)[0] for prompt, seed in zip(prompts, seeds, strict=True)]
    assert tokens(generator, prompts, seed=seeds, **SAMPLED) == alone
    assert tokens(cramped, prompts[::-1], seed=seeds[::-1], **SAMPLED) == alone[::-1]


def test_other_seeds_and_no_seed_give_other_tokens(generator):
    drawn = tokens(generator, [[1]] * 6, seed=[0, 1, -2, 2**64 - 1, None, None], **SAMPLED)
    assert len(set(map(tuple, drawn))) == 6


def test_greedy_and_sampled_requests_share_a_batch(generator, model):
    first, second = tokens(generator, [[1], [1]], max_new_tokens=12, temperature=[0, 2], seed=0, ignore_eos=True)
    assert first == greedy(model, [1], 12) != second


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_k": 5}, {"top_p": 0.15}, {"top_k": 8, "top_p": 0.5}], ids=str)
def test_draws_follow_the_distribution_of_transformers(generator, model, cut):
    options = {"do_sample": True, "max_new_tokens": 1, "temperature": 0.7, "top_k": 0} | cut
    scores = model.generate(torch.tensor([[1, 2]]), output_scores=True, return_dict_in_generate=True, **options).scores
    expected = scores[0][0].softmax(-1)
    drawn = tokens(generator, [[1, 2]] * 600, max_new_tokens=1, temperature=0.7, seed=range(600), **cut)
    seen = torch.tensor(drawn).flatten().bincount(minlength=257) / 600
    assert torch.equal(seen > 0, expected > 0)
    assert (seen - expected).abs().max() < 0.07


def test_the_models_own_stop_tokens_end_a_generation(generator, model, ending):
    prompt, expected = ending
    stopped, ignored = generator.generate([prompt] * 2, max_new_tokens=9, ignore_eos=[False, True])
    assert (stopped.token_ids, stopped.finish_reason) == (expected, "stop")
    assert (ignored.token_ids, ignored.finish_reason) == (greedy(model, prompt, 9), "length")


def test_a_stop_string_ends_the_text_before_it(generator):
    settings = {"max_new_tokens": 200, "temperature": 2, "seed": 3, "ignore_eos": True}
    (whole,) = generator.generate(["a"], **settings)
    stop = next(part for at in range(20, 150) if (part := whole.text[at : at + 2]).isascii())
    (done,) = generator.generate(["a"], stop=["never seen", stop], **settings)
    assert (done.text, done.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert done.token_ids == whole.token_ids[: len(done.token_ids)]
    assert TOKENIZER.decode(done.token_ids, skip_special_tokens=True) == done.text + stop
    assert "".join(generator.stream("a", stop=stop, **settings)) == done.text


def test_a_stream_never_splits_a_character(generator):
    settings = {"max_new_tokens": 400, "temperature": 3, "seed": 0, "ignore_eos": True}
    (whole,) = generator.generate(["a"], **settings)
    pieces = list(generator.stream("a", **settings))
    assert any(len(letter.encode()) > 1 for letter in whole.text.replace("\N{REPLACEMENT CHARACTER}", ""))
    assert "".join(pieces) == whole.text
    assert len(pieces) > 100 and all(pieces)


@pytest.mark.parametrize("read", [0, 2])
def test_closing_a_stream_stops_its_generation(generator, read):
    before = steps(generator)
    stream = generator.stream("a", max_new_tokens=CONTEXT, temperature=3, ignore_eos=True)
    for _ in range(read):
        next(stream)
    stream.close()
    generator.ranks.apply(id)  # It waits for every request before it.
    assert steps(generator) - before < CONTEXT - 1


def test_cancelling_a_future_leaves_the_others_alone(generator, model):
    doomed, kept = generator.submit([[1], [2]], max_new_tokens=[CONTEXT, 30], ignore_eos=True)
    assert doomed.cancel()
    assert kept.result().token_ids == greedy(model, [2], 30)
    assert not wait([doomed, kept], timeout=0).not_done


def test_threads_each_get_their_own_results(cramped, model):
    prompts = random_prompts(16, 30, seed=1)
    with ThreadPoolExecutor(8) as threads:
        made = list(threads.map(lambda prompt: tokens(cramped, [prompt], max_new_tokens=6)[0], prompts))
    assert made == [greedy(model, prompt, 6) for prompt in prompts]


def test_a_generation_ends_with_the_context(folder, model, device):
    with Generator(folder, device=device, context=32, max_batch=1, max_prefill_tokens=8) as generator:
        for length in (20, 31):
            (done,) = generator.generate([[5] * length], max_new_tokens=99, ignore_eos=True)
            assert (done.token_ids, done.finish_reason) == (greedy(model, [5] * length, 32 - length), "length")
        with pytest.raises(UsageError, match="32 tokens, which leaves no room in a context of 32"):
            generator.generate([[5] * 32])
    with pytest.raises(OrchestratorError, match="closed"):
        generator.generate([[5]])


def test_token_ids_need_no_tokenizer(cramped):
    assert cramped.generate([[1]], max_new_tokens=1)[0].text is None
    for call in (
        lambda: cramped.generate(["a"]),
        lambda: cramped.generate([[1]], stop="a"),
        lambda: cramped.stream([1]),
    ):
        with pytest.raises(UsageError, match="no tokenizer"):
            call()


def test_a_request_that_the_cache_could_never_hold_is_refused(cramped):
    assert len(tokens(cramped, [[1] * 100], max_new_tokens=29)[0]) == 29
    with pytest.raises(UsageError, match="129 tokens of KV cache"):
        cramped.generate([[1] * 100], max_new_tokens=30)


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a", ""], {}, "Prompt 1 is empty"),
        (["a", []], {}, "Prompt 1 is empty"),
        (["a", [257]], {}, "from 0 to 256"),
        (["a", [-1]], {}, "from 0 to 256"),
        (["a", [1.0]], {}, "from 0 to 256"),
        (["a", None], {}, "not a NoneType"),
        (["a", b"a"], {}, "not a bytes"),
        (["a", "\ud800"], {}, "not valid Unicode"),
        (["a", [{"content": "a"}]], {}, 'without a "role"'),
        ({"role": "user", "content": "a"}, {}, "list of prompts"),
        (b"a", {}, "list of prompts"),
        (None, {}, "list of prompts"),
        (["a"], {"max_new_tokens": -1}, "max_new_tokens"),
        (["a"], {"temperature": float("nan")}, "temperature"),
        (["a"], {"top_p": 0}, "top_p"),
        (["a"], {"top_k": 1.5}, "top_k"),
        (["a"], {"seed": ""}, "seed"),
        (["a"], {"stop": [""]}, "stop"),
        (["a"], {"seed": [1, 2]}, "2 values for 1 prompts"),
        (["a"], {"num_beams": 2}, "Unknown setting 'num_beams'"),
    ],
    ids=ascii,
)
def test_bad_input_is_refused_before_any_prompt_runs(generator, prompts, settings, message):
    generator.ranks.apply(id)
    before = steps(generator)
    with pytest.raises(UsageError, match=message):
        generator.generate(prompts, **settings)
    generator.ranks.apply(id)
    assert steps(generator) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "max_batch"),
        ({"context": CONTEXT + 1}, "beyond the model's own"),
        ({"tp": 7}, "only 6 attention heads"),
        ({"tensor_parallel": 2}, "Unknown option"),
        ({"tokenizer": "gpt2"}, "not a name"),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_the_controller(folder, options, message):
    with pytest.raises(UsageError, match=message) as caught:
        Generator(folder, device="cpu", **options)
    assert caught.value.rank is None
