"""Prompts, as people save them."""

import gzip
import json
from unittest import mock

import pytest

from tests.files.saving import save, save_parquet, save_workbook
from trilemma.errors import InputError
from trilemma.files.text import FileLimits
from trilemma.workload.prompt_files import read_prompts
from trilemma.workload.requests import estimate_tokens

PNG = b"\x89PNG\r\n\x1a\n"


def prompts_in(content, name, column=None):
    return read_prompts(save(content, name), estimate_tokens, column)


QUESTIONS = ['Why, "é"; how?', "a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\r\n\r\n".join(QUESTIONS).encode("utf-16")),
        ("p.txt", "\n".join(QUESTIONS).encode("utf-32")),
        ("p.txt.gz", gzip.compress("\n".join(QUESTIONS).encode(), mtime=0)),
        ("p.CSV", 'Our questions\nid;Question\n1;"Why, ""é""; how?"\n\n2;a\u2028b'),
        ("p.csv", 'prompt\n"Why, ""é""; how?"\na\u2028b\n'),
        ("p.csv", "\n".join(["prompt", *QUESTIONS])),
        ("p.txt", "\n".join(["id\tprompt", *(f"1\t{text}" for text in QUESTIONS)]).encode("utf-16")),
        ("p.tsv", "\n".join(["Prompt", "id\tprompt", *(f"1\t{text}" for text in QUESTIONS)])),
        ("p.json", json.dumps(QUESTIONS)),
        ("p.json", json.dumps({"prompts": QUESTIONS})),
        ("p", "\n".join(json.dumps({"Prompt": text}) for text in QUESTIONS)),
        ("p.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in QUESTIONS)),
        ("p.json", json.dumps([{"conversations": [{"from": "human", "value": text}]} for text in QUESTIONS], indent=2)),
        ("p.jsonl", "\n".join(json.dumps({"custom_id": "a", "body": {"input": text}}) for text in QUESTIONS)),
    ],
)
def test_prompts_read_the_same_in_every_form(name, content):
    found = [prompt.messages_and_fields() for prompt in prompts_in(content, name).prompts]
    assert found == [([{"role": "user", "content": text}], {}) for text in QUESTIONS]


def test_a_row_brings_its_system_message_image_length_and_reply():
    save(PNG, "cat.png")
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "x" * 40}]
    rows = [{"prompt": "hi", "system": "s", "image": "cat.png", "max_tokens": 7, "label": 1}, {"messages": messages}]
    found = prompts_in(json.dumps(rows), "p.json")
    (system, user), _ = found.prompts[0].messages_and_fields()
    assert (system["role"], user["content"][1]["image_url"]["url"]) == ("system", "data:image/png;base64,iVBORw0KGgo=")
    assert ([prompt.output_tokens for prompt in found.prompts], found.prompts[1].messages_and_fields()[0]) == (
        [7, 10],
        messages[:1],
    )
    assert "not sent: label" in found.notes[0]


def test_a_conversation_with_no_user_is_left_out_aloud():
    rows = [{"conversations": [{"from": who, "value": "hi"}]} for who in ("human", "gpt")]
    found = prompts_in("\n".join(map(json.dumps, rows)), "p.jsonl")
    assert len(found.prompts) == 1
    assert "1 conversation" in found.notes[0]
    assert "line 2" in found.notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": ""}', "empty or missing"),
        ('{"prompt": 5}', "must be a text"),
        ('{"prompt": "a", "max_tokens": "1.5"}', "output length"),
        ('{"prompt": "a", "image": "p.jsonl"}', "not a PNG"),
        ('{"prompt": "a", "image": "/dev/zero"}', "is missing"),
        ('{"prompt": "\\ud800"}', "half a character"),
        ('{"prompt": "a", "temperature": Infinity}', "cannot be sent"),
        ('{"messages": [{"content": "a"}]}', "no role"),
        ('{"messages": ["a"]}', "needs content"),
        ('{"body": {"messages": [{"role": "user", "content": "a"}], "n": 2}}', "n must be 1"),
        ('{"prompt": "a"', "not valid JSON"),
        pytest.param('{"prompt": "a", "tools": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64", id="deep"),
        pytest.param("[" * 10**6, "nested more than 64", id="endless"),
    ],
)
def test_a_bad_prompt_names_the_line_and_the_cause(row, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        prompts_in(f'{{"prompt": "fine"}}\n\n{row}\n{{"prompt": "fine"}}\n', "p.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "a\n" * 3000, "limit of 0 MB"),
        ("p.txt", "a\n" + "b" * 1500, "line 2: the row passes"),
        ("p.json", f'["a",\n"{"b" * 1500}"]', "line 2: the row passes"),
        ("p.csv", "prompt\n" + "a\n" * 11, "limit of 10 rows"),
        ("p.txt", "a\n" * 11, "10 rows"),
        ("p.txt", gzip.compress(b"\n" * 6000, mtime=0), "limit of 0 MB"),
    ],
    ids=range(6),
)
def test_limits_hold(name, content, message):
    with (
        mock.patch("trilemma.workload.prompt_files.PROMPT_FILE_LIMITS", FileLimits(5000, 1000, 10)),
        mock.patch("trilemma.files.text.CHUNK_BYTES", 256),
        pytest.raises(InputError, match=message),
    ):
        prompts_in(content, name)


def test_a_row_in_googles_form_keeps_its_own_limit():
    row = {"contents": [{"parts": [{"text": "a"}]}], "generationConfig": {"maxOutputTokens": 2000}}
    assert prompts_in(json.dumps(row), "p.jsonl").prompts[0].output_tokens == 2000


def test_prompts_read_the_same_from_parquet_and_from_a_workbook():
    questions = [*QUESTIONS, "#1\nof two lines"]
    expected = prompts_in(json.dumps(questions), "p.json").digest
    texts = "unnest(['" + "', '".join(questions) + "'])"
    paths = [
        save_parquet(f"SELECT {texts} AS prompt, NULL AS system", "texts.parquet"),
        save_parquet(f"SELECT [{{'role': 'user', 'content': text}}] AS messages FROM {texts} AS texts(text)"),
        save_workbook([["Question"], *([text] for text in questions)]),
    ]
    assert [read_prompts(path, estimate_tokens).digest for path in paths] == [expected] * 3
