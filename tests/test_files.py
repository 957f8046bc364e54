"""Prompts and traces, as people save them."""

import codecs
import gzip
import itertools
import json
import random
import tracemalloc
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.errors import InputError
from trilemma.tables.documents import documents
from trilemma.tables.files import Limits, TextFile
from trilemma.workload.prompt_files import read_prompts
from trilemma.workload.tokenizer import estimate_tokens
from trilemma.workload.trace_files import read_trace
from trilemma.workload.trace_layout import Layout

START = datetime(2024, 1, 31, 23, 59, 58)
ROWS = [(0.0, 374, 44), (1.25, 1396, 109), (2.5, 12000, 1), (4.0, 91, 2000)]
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"
PNG = b"\x89PNG\r\n\x1a\n"


def table(header=AZURE, when="{:%Y-%m-%d %H:%M:%S.%f}0".format, count=str, separator=",", rows=ROWS):
    lines = [separator.join([when(START + timedelta(seconds=t)), count(a), count(b)]) for t, a, b in rows]
    return "\n".join([header.replace(",", separator), *lines]) + "\n"


def saved(content, name="file.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def rows_of(trace):
    return [(round(row.due_s, 5), row.input_tokens, row.output_tokens) for row in trace.replay(0)]


def seconds(moment):
    return (moment - START).total_seconds()


SAME_TRACE = {
    "clean": table(),
    "bom": codecs.BOM_UTF8 + table().encode(),
    "utf-16": table(separator="\t").encode("utf-16"),
    "utf-16 unmarked": table().encode("utf-16-be"),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "gzip": gzip.compress(table().encode("utf-16")),
    "title and blank rows": "Export of time and tokens\n\n" + table().replace("\n", "\n,,\n \n"),
    "other case": table("timestamp,context tokens,GENERATED_TOKENS"),
    "out of order": table(rows=ROWS[::-1]),
    "quoted, with thousands": table(count='"{:,}"'.format),
    "german": table(
        when=lambda t: f"{t:%d.%m.%Y %H:%M:%S,%f}", count=lambda n: f"{n:,}".replace(",", "."), separator=";"
    ),
    "decimal commas": table(
        "time (s),input_tokens,output_tokens", lambda t: str(seconds(t)).replace(".", ","), str, ";"
    ),
    "american": table(when=lambda t: f"{t.month}/{t.day}/{t:%y} {t:%I:%M:%S.%f %p}"),
    "month names": table(when='"{:%a, %d %b %Y %H:%M:%S.%f} GMT"'.format),
    "zones": table(when=lambda t: f"{t + timedelta(hours=t.second % 2):%Y-%m-%dT%H:%M:%S.%f}+0{t.second % 2}:00"),
    "epoch ms": table(when=lambda t: f"{1.7e12 + 1000 * seconds(t):.0f}"),
    "burstgpt": table("Timestamp,Request tokens,Response tokens", lambda t: str(5 + seconds(t))),
    "mooncake": "".join(
        json.dumps({"timestamp": t * 1000, "input_length": a, "output_length": b, "hash_ids": []}) + "\n\n"
        for t, a, b in ROWS
    ),
    "date and time apart": table("Date,Time,isl,osl", "{:%d/%m/%Y,%H:%M:%S.%f}".format),
    "nested keys": "\n".join(
        json.dumps({"created": 1.7e9 + t, "usage": {"prompt_tokens": a, "completion_tokens": b}}) for t, a, b in ROWS
    ),
    "json array": json.dumps([{"Time_ms": str(t * 1000), "isl": a, "osl": float(b)} for t, a, b in ROWS], indent=1),
}


@pytest.mark.parametrize("chunk", [2**20, 16])
@pytest.mark.parametrize("form", SAME_TRACE)
def test_a_trace_reads_the_same_however_it_was_saved(form, chunk):
    with mock.patch("trilemma.files.text.CHUNK_BYTES", chunk):
        assert rows_of(read_trace(saved(SAME_TRACE[form]), Layout())) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table().replace("1396", "n/a"), "line 3: ContextTokens is 'n/a'"),
        (table().replace("1396", "-4"), "line 3: ContextTokens is '-4'"),
        (table().replace("1396", "1.396"), "line 3: ContextTokens is '1.396'"),
        (table().replace("1396", "1,396"), "line 3: the row has 4 cells"),
        (table().replace("1396", '"1396'), "line 3: a quote is unclosed"),
        (table().replace(",109", ","), "line 3: GeneratedTokens is empty"),
        (table().replace("02-01", "02-30"), "line 4: TIMESTAMP"),
        (table().replace("59.2500000", "59.25Z"), "line 3: TIMESTAMP"),
        (table(when="{:%H:%M:%S}".format), "line 4: .* pass midnight"),
        (table() + "Total,13861,2154\n", "line 6: TIMESTAMP is 'Total'"),
        (table().encode().replace(b"109", b"\x81"), "line 3: this is not UTF-8"),
        (table("TIMESTAMP,a,GeneratedTokens"), "line 1: .* --trace-columns input=NAME"),
        (table("TIMESTAMP,time,GeneratedTokens"), "could each be the time"),
        ("time;isl;osl\n1,250;1;1\n2,500;1;1\n", "line 2: .* add --decimal point or --decimal comma"),
        ("time,isl,osl\n01/02/2024 10:00,1,1\n01/03/2024 10:00,1,1\n", "line 2: .* add --date-order day-first or"),
        (
            '{"timestamp": 0, "input_length": 9, "output_length": 1}\n\n{"timestamp": 1}\n',
            "line 3: input_length is empty",
        ),
        ('{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [1, 2]}', "line 1: 2 blocks of 512"),
        (
            '{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [[1]]}',
            "line 1: hash_ids must be a list",
        ),
        (gzip.compress(table().encode(), mtime=0)[:-9], "cut short"),
        (b"PK\x03\x04", "workbook"),
        (AZURE, "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_a_bad_or_ambiguous_trace_names_the_line_and_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read_trace(saved(content), Layout())


def test_an_option_settles_what_is_ambiguous():
    dates = saved("time,isl,osl\n01/02/2024 10:00,1,1\n01/03/2024 10:00,1,1\n")
    days = [read_trace(dates, Layout(date_order=order)).times_s[1] / 86_400 for order in ("day-first", "month-first")]
    numbers = saved("time;isl;osl\n1,250;1;1\n2,500;1;1\n")
    assert (days, read_trace(numbers, Layout(decimal="comma")).times_s[1]) == ([29, 1], 1.25)


def test_all_that_was_assumed_or_changed_is_said():
    notes = " ".join(read_trace(saved("My log\ntime,isl,osl\n2,5,0\n1,5,1\n"), Layout()).notes)
    assert all(
        said in notes for said in ("line 1 is above", "as seconds", "sorted", "osl is 0 in 1 row, first on line 3")
    )


def test_a_trace_is_not_held_as_python_objects():
    rng = random.Random(0)
    path = saved(table(rows=[(n / 7, rng.randint(300, 9999), rng.randint(300, 999)) for n in range(50_000)]))
    read_trace(path, Layout())
    tracemalloc.start()
    before = tracemalloc.take_snapshot()
    trace = read_trace(path, Layout())
    objects = sum(change.count_diff for change in tracemalloc.take_snapshot().compare_to(before, "filename"))
    tracemalloc.stop()
    assert (len(trace), objects < 5000) == (50_000, True)


@given(st.lists(st.dictionaries(st.text(max_size=9), st.text() | st.integers() | st.none()), max_size=6), st.data())
def test_json_rows_keep_their_lines_wherever_the_reads_fall(tmp_path_factory, rows, data):
    texts = [json.dumps(row, indent=data.draw(st.sampled_from([None, 1]))) for row in rows]
    text = data.draw(st.sampled_from(["\n".join(texts), "[" + ",\n".join(texts) + "]"]))
    path = saved(text, tmp_path_factory.mktemp("json") / "rows.json")
    lines = itertools.accumulate((one.count("\n") + 1 for one in texts), initial=1)
    with mock.patch("trilemma.files.text.CHUNK_BYTES", data.draw(st.integers(8, 40))):
        assert list(documents(TextFile(path, Limits(10**6, 10**6, 99)))) == list(zip(lines, rows, strict=False))


def prompts_in(content, name, column=None):
    return read_prompts(saved(content, name), estimate_tokens, column)


QUESTIONS = ['Why, "é"; how?', "a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\r\n\r\n".join(QUESTIONS).encode("utf-16")),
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
    found = [prompt.parts() for prompt in prompts_in(content, name).prompts]
    assert found == [([{"role": "user", "content": text}], {}) for text in QUESTIONS]


def test_a_row_brings_its_system_message_image_length_and_reply():
    saved(PNG, "cat.png")
    said = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "x" * 40}]
    rows = [{"prompt": "hi", "system": "s", "image": "cat.png", "max_tokens": 7, "label": 1}, {"messages": said}]
    found = prompts_in(json.dumps(rows), "p.json")
    (system, user), _ = found.prompts[0].parts()
    assert (system["role"], user["content"][1]["image_url"]["url"]) == ("system", "data:image/png;base64,iVBORw0KGgo=")
    assert ([prompt.output_tokens for prompt in found.prompts], found.prompts[1].parts()[0]) == ([7, 10], said[:1])
    assert "not sent: label" in found.notes[0]


def test_a_conversation_with_no_user_is_left_out_aloud():
    rows = [{"conversations": [{"from": who, "value": "hi"}]} for who in ("human", "gpt")]
    found = prompts_in("\n".join(map(json.dumps, rows)), "p.jsonl")
    assert (len(found.prompts), "1 conversation" in found.notes[0], "line 2" in found.notes[0]) == (1, True, True)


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
        mock.patch("trilemma.workload.prompt_files.LIMITS", Limits(5000, 1000, 10)),
        mock.patch("trilemma.files.text.CHUNK_BYTES", 256),
        pytest.raises(InputError, match=message),
    ):
        prompts_in(content, name)


def test_prefix_blocks_are_kept_when_the_first_row_has_none():
    rows = [{"timestamp": 0, "input_length": 9, "output_length": 1} | more for more in ({}, {"hash_ids": [7]})]
    trace = read_trace(saved("\n".join(map(json.dumps, rows)), "t.jsonl"), Layout())
    assert [row.blocks for row in trace.replay(0)] == [[], ["7"]]


def test_fractions_under_mooncakes_names_are_seconds():
    trace = read_trace(saved("timestamp,input_length,output_length\n0,1,1\n12.5,1,1\n"), Layout())
    assert (trace.times_s[1], "taken as seconds" in trace.notes[0]) == (12.5, True)


def test_a_row_in_googles_form_keeps_its_own_limit():
    row = {"contents": [{"parts": [{"text": "a"}]}], "generationConfig": {"maxOutputTokens": 2000}}
    assert prompts_in(json.dumps(row), "p.jsonl").prompts[0].output_tokens == 2000


@pytest.mark.parametrize(
    ("times", "note"), [(["1.7E+12"] * 2, "same time"), ([0, 1.7e9, 1.7e9], "hours before line 3")]
)
def test_times_that_look_damaged_are_pointed_out(times, note):
    assert note in read_trace(saved("time,isl,osl\n" + "".join(f"{time},1,1\n" for time in times)), Layout()).notes[-1]
