"""Text from tokens as they arrive."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from orchestrator.tasks.text import TextStream, decode
from support import byte_tokenizer

BYTES = byte_tokenizer()


def pieces(tokenizer, tokens, stop=()):
    stream, made = TextStream(tokenizer, stop), []
    for count, token in enumerate(tokens, 1):
        made.append(stream.push(token, last=count == len(tokens)))
        if stream.stopped:
            break
    return made


def test_a_character_comes_whole_with_its_last_byte():
    assert pieces(BYTES, BYTES.encode("aé€🙂")) == ["a", "", "é", "", "", "€", "", "", "", "🙂"]


def test_half_a_character_at_the_end_is_not_lost():
    assert "".join(pieces(BYTES, BYTES.encode("a€")[:-1])) == "a\N{REPLACEMENT CHARACTER}"


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    core = Tokenizer(models.BPE({"▁one": 0, "▁two": 1, "▁": 2, "s": 3}, []))
    core.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    chance = random.Random(0)
    for tokens in (chance.choices(range(5), k=8) for _ in range(200)):
        assert "".join(pieces(tokenizer, tokens)) == decode(tokenizer, tokens)


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("abcd", ["bc"], ["a", "", ""]),
        ("abd", ["bc"], ["a", "", "bd"]),
        ("ab", ["bc"], ["a", "b"]),
        ("aaabx", ["aab"], ["", "", "a", ""]),
        ("xé!", ["zz", "é"], ["x", "", ""]),
    ],
)
def test_the_start_of_a_stop_string_is_held_back(text, stop, expected):
    assert pieces(BYTES, BYTES.encode(text), stop) == expected
