"""Traces, as people save them."""

import codecs
import gzip
import json
import random
import tracemalloc
from datetime import datetime, timedelta
from unittest import mock

import pytest

from tests.files.saving import save, save_parquet, save_workbook
from trilemma.errors import InputError
from trilemma.workload.trace_files import read_trace
from trilemma.workload.trace_layout import TraceLayout

START = datetime(2024, 1, 31, 23, 59, 58)
ROWS = [(0.0, 374, 44), (1.25, 1396, 109), (2.5, 12000, 1), (4.0, 91, 2000)]
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"


def table(header=AZURE, when="{:%Y-%m-%d %H:%M:%S.%f}0".format, count=str, separator=",", rows=ROWS):
    lines = [separator.join([when(START + timedelta(seconds=t)), count(a), count(b)]) for t, a, b in rows]
    return "\n".join([header.replace(",", separator), *lines]) + "\n"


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
        assert rows_of(read_trace(save(SAME_TRACE[form]), TraceLayout())) == ROWS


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
        read_trace(save(content), TraceLayout())


def test_an_option_settles_what_is_ambiguous():
    dates = save("time,isl,osl\n01/02/2024 10:00,1,1\n01/03/2024 10:00,1,1\n")
    days = [
        read_trace(dates, TraceLayout(date_order=order)).times_s[1] / 86_400 for order in ("day-first", "month-first")
    ]
    numbers = save("time;isl;osl\n1,250;1;1\n2,500;1;1\n")
    assert (days, read_trace(numbers, TraceLayout(decimal="comma")).times_s[1]) == ([29, 1], 1.25)


def test_all_that_was_assumed_or_changed_is_said():
    notes = " ".join(read_trace(save("My log\ntime,isl,osl\n2,5,0\n1,5,1\n"), TraceLayout()).notes)
    assert all(
        phrase in notes for phrase in ("line 1 is above", "as seconds", "sorted", "osl is 0 in 1 row, first on line 3")
    )


@pytest.mark.slow
def test_a_trace_is_not_held_as_python_objects():
    rng = random.Random(0)
    path = save(table(rows=[(n / 7, rng.randint(300, 9999), rng.randint(300, 999)) for n in range(50_000)]))
    read_trace(path, TraceLayout())
    tracemalloc.start()
    before = tracemalloc.take_snapshot()
    trace = read_trace(path, TraceLayout())
    objects = sum(change.count_diff for change in tracemalloc.take_snapshot().compare_to(before, "filename"))
    tracemalloc.stop()
    assert len(trace) == 50_000
    assert objects < 5000


def test_prefix_blocks_are_kept_when_the_first_row_has_none():
    rows = [{"timestamp": 0, "input_length": 9, "output_length": 1} | more for more in ({}, {"hash_ids": [7]})]
    trace = read_trace(save("\n".join(map(json.dumps, rows)), "t.jsonl"), TraceLayout())
    assert [row.blocks for row in trace.replay(0)] == [[], ["7"]]


def test_fractions_under_mooncakes_names_are_seconds():
    trace = read_trace(save("timestamp,input_length,output_length\n0,1,1\n12.5,1,1\n"), TraceLayout())
    assert trace.times_s[1] == 12.5
    assert "taken as seconds" in trace.notes[0]


@pytest.mark.parametrize(
    ("times", "note"), [(["1.7E+12"] * 2, "same time"), ([0, 1.7e9, 1.7e9], "hours before line 3")]
)
def test_times_that_look_damaged_are_pointed_out(times, note):
    assert (
        note in read_trace(save("time,isl,osl\n" + "".join(f"{time},1,1\n" for time in times)), TraceLayout()).notes[-1]
    )


@pytest.mark.parametrize(
    "columns",
    [
        "TIMESTAMP '2024-01-31 23:59:58' + to_microseconds((t * 1e6)::BIGINT) AS TIMESTAMP, a AS isl, b AS osl",
        "to_timestamp(1.7e9 + t) AS created_at, {'prompt_tokens': a, 'completion_tokens': b} AS usage",
        "(t * 1000)::BIGINT AS timestamp, a AS input_length, b AS output_length, range(a // 512) AS hash_ids",
    ],
    ids=["dates", "zones and nested keys", "mooncake"],
)
def test_a_trace_reads_the_same_from_parquet(columns):
    path = save_parquet(f"SELECT {columns} FROM (VALUES {str(ROWS)[1:-1]}) AS trace(t, a, b)")
    assert rows_of(read_trace(path, TraceLayout())) == ROWS


def test_a_trace_reads_the_same_from_a_workbook():
    rows = [(START + timedelta(seconds=time_s), *lengths) for time_s, *lengths in ROWS]
    path = save_workbook([["Export"], [], AZURE.split(","), *rows])
    assert rows_of(read_trace(path, TraceLayout())) == ROWS


def test_rates_are_read_from_parquet_and_from_a_workbook():
    rows = [(0, 0.25), (1, 1.125)]
    parquet = save_parquet(f"FROM (VALUES {str(rows)[1:-1]}) AS rates(minute, rps)")
    workbook = save_workbook([("minute", "rps"), *rows])
    for path in (parquet, workbook):
        trace = read_trace(path, TraceLayout())
        assert (trace.rows_before(60), len(trace)) == (15, 83)
