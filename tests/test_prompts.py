"""Files of prompts, as people save them."""

import pytest

from orchestrator import UsageError
from orchestrator.prompts import read_prompts

PROMPTS = ["Why?", 'Grüße, "Welt"; ja', "a\u2028b"]
FILES = {
    "plain.txt": 'Why?\n\n  \nGrüße, "Welt"; ja\na\u2028b',
    "keys.jsonl": '{"id": 1, "prompt": "Why?"}\n\n{"question": "Grüße, \\"Welt\\"; ja"}\n"a\u2028b"\n',
    "commas.CSV": 'id,Prompt\n1,Why?\n,\n2,"Grüße, ""Welt""; ja"\n3,a\u2028b,\n',
    "spaced.csv": 'id, prompt\n1, Why?\n2, "Grüße, ""Welt""; ja"\n3, a\u2028b\n',
    "semicolons.csv": 'prompt;id\nWhy?;1\n"Grüße, ""Welt""; ja";2\na\u2028b;3\n',
    "one-column.csv": '\nprompt\nWhy?\nGrüße, "Welt"; ja\na\u2028b\n',
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert [prompt for _, prompt in read_prompts(tmp_path / name)] == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", b'prompt\r\n"two\r\nlines"\r\n\r\nnext', [(3, "two\nlines"), (5, "next")]),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}\n[1, 2]', [(1, [{"role": "user"}]), (2, [1, 2])]),
        *((name, b"\r\n", []) for name in ("a.txt", "a.jsonl", "a.csv")),
    ],
)
def test_prompts_come_with_their_lines(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"", "must be in a .txt, .jsonl or .csv"),
        ("a.txt", "Why?".encode("utf-16"), "not UTF-8"),
        ("a.txt", "Grüße".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'"a"\n{"prompt": "b",}', "line 2 is not JSON"),
        ("a.jsonl", b'{"input": "a"}', "line 1 holds no prompt"),
        ("a.csv", b"Why?\nHow?", "must be a header"),
        ("a.csv", b"prompt,prompt\na,b", "two columns"),
        ("a.csv", b"id,prompt\n1,Well, why?", "line 2 has more cells"),
        ("a.csv", b"id,prompt\n1,", "line 2 has nothing"),
        ("a.csv", b'prompt\n"Why?\nHow?', "quote out of place"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / name)
