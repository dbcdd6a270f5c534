"""Files of questions as they are published and as people save them, and the numbers in replies."""

from decimal import Decimal

import pytest

from orchestrator import UsageError
from orchestrator.accuracy.questions import final_number, read_questions

QUESTIONS = [('"Big" bags hold 2,125 g. How much, in g?', 2125), ("一个苹果减四个是多少。", -3)]
FILES = {
    "gsm8k.jsonl": '{"question": "\\"Big\\" bags hold 2,125 g. How much, in g?", "answer": "1 <<1=1>>1\\n#### 2,125"}\n'
    '\n{"question": "一个苹果减四个是多少。", "answer": -3}',
    "mgsm.tsv": '"Big" bags hold 2,125 g. How much, in g?\t2,125\n一个苹果减四个是多少。\t-3\n',
    "saved.tsv": '"""Big"" bags hold 2,125 g. How much, in g?"\t"2,125"\t\n\t\t\n一个苹果减四个是多少。\t-3.0\t\n',
    "header.tsv": 'Answer\tQuestion\n2125\t"""Big"" bags hold 2,125 g. How much, in g?"\n-3\t一个苹果减四个是多少。\n',
    "semicolons.csv": 'question;answer\n"""Big"" bags hold 2,125 g. How much, in g?";2.125E+03\n'
    "一个苹果减四个是多少。;-3\n",
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_questions(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert [(question.text, question.answer) for question in read_questions(tmp_path / name)] == QUESTIONS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "must be in a .jsonl, .tsv or .csv"),
        ("a.tsv", "\n", "holds no questions"),
        ("a.tsv", "How many?\t1\nHow many? 2", "line 2 must be a question, one tab"),
        ("a.tsv", "How many?\t1,5", "the answer on line 1 is '1,5'"),
        ("a.tsv", "How many?\t70.000", "Write 70000 or 70.0000"),
        ("a.jsonl", '{"question": "How many?"}', "line 1 needs"),
        ("a.jsonl", '{"question": "Why?", "answer": "For 2 reasons"}', "Write it as a number"),
        ("a.csv", "question,answer\nHow many?,2,125", "more cells"),
        ("a.csv", "question,answer\nHow many?,1\nGrand Total:,7\nAnd now?,2", "line 3, 'Grand Total:', looks like a"),
        ("a.tsv", "Wie viele?\t1\nUnd jetzt?\t2\nSumme\t3", "line 3, 'Summe', looks like a total"),
        ("a.csv", "How many?,1", 'a column named "question" and a column named "answer"'),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read_questions(tmp_path / name)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("So 3 + 4 = 7.", "7"),
        ("Answer: 5\nNo: that is wrong.\n**Answer:** $1,250.50 for 3 days", "1250.5"),
        ("The answer is -4, after 2 steps.", "-4"),
        ("Answer: \\boxed{70{,}000} over 2 years", "70000"),
        ("#### 18\nQuestion 2", "18"),
        ("#### 1. Add\nThat makes 9", "9"),
        ("It takes 10-12", "12"),
        ("The sides are 3,4,5", "5"),
        ("答案是18个", "18"),
        ("উত্তর ১৮", "18"),
        ("I cannot say.", None),
    ],
)
def test_the_number_in_a_reply(reply, number):
    assert final_number(reply) == (number and Decimal(number))
