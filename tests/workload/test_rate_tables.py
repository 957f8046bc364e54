"""Tables of rates over time, as dashboards export them, and the units of a trace's times."""

import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.errors import InputError
from trilemma.workload.trace_files import read_trace
from trilemma.workload.trace_layout import TraceLayout, parse_rate_unit, parse_trace_columns

START = 1_772_442_000
RATES = [2, 5, 3, 8, 4]  # a second, for a minute each
COUNTS = [60 * rate for rate in RATES]
TIMES = [START + 60 * minute for minute in range(len(RATES))]


def stamp(unix, form="%Y-%m-%d %H:%M:%S"):
    return datetime.fromtimestamp(unix, UTC).strftime(form)


def iso(unix):
    return stamp(unix, "%Y-%m-%dT%H:%M:%S+00:00")


def table(header, row, rates=RATES):
    return header + "\n" + "".join(row(START + 60 * minute, rate) + "\n" for minute, rate in enumerate(rates))


def read(content, columns=None, unit=None, *, seed=0, duration_s=None, speed=1.0, **layout):
    path = Path("export.csv" if isinstance(content, str) else "export.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    stated = TraceLayout(
        parse_trace_columns(columns) if columns else {}, rate_unit=unit and parse_rate_unit(unit), **layout
    )
    return read_trace(path, stated, speed, seed=seed, duration_s=duration_s)


def per_minute(trace):
    return np.bincount((trace.times_s // 60).astype(int)).tolist()


def prometheus(*series):
    result = [
        {"metric": labels, "values": [[START + 60 * at, str(value)] for at, value in enumerate(values)]}
        for labels, values in series
    ]
    return {"status": "success", "data": {"resultType": "matrix", "result": result}}


CLOUDWATCH = "Id,m1\nStatusCode,Complete\nMessages,\nFull label,AWS/Bedrock Invocations\nLabel,Invocations"
QUERY = "sum(rate(vllm:request_success_total[5m]))"
FRAME = {
    "schema": {
        "meta": {"executedQueryString": f"Expr: {QUERY}\nStep: 1m0s"},
        "fields": [{"name": "Time", "type": "time"}, {"name": "Value", "type": "number"}],
    },
    "data": {"values": [[time * 1000 for time in TIMES], RATES]},
}
EXPORTS = {
    "per second": table("Time,requests_per_s", lambda t, r: f"{stamp(t)},{r}"),
    "per minute": table("timestamp,RPM", lambda t, r: f"{t},{r * 60}"),
    "per hour": table("Time,Requests/hour", lambda t, r: f"{stamp(t)},{r * 3600}"),
    "minutes from 0": table("minute,qps", lambda t, r: f"{(t - START) // 60},{r}"),
    "counts": table("time,request_count", lambda t, r: f"{iso(t)},{r * 60}"),
    "date and time": table("date,time,requests", lambda t, r: f"{stamp(t, '%Y-%m-%d,%H:%M')},{r * 60}"),
    "formatted": table('"Time","chat"', lambda t, r: f"{stamp(t)},{r}.00 req/s"),
    "formatted in thousands": table('"Time","chat"', lambda t, r: f"{stamp(t)},{r * 0.06:.2f}K req/min"),
    "for Excel": table('sep=;\n"Time";"req/s"', lambda t, r: f"{stamp(t, '%d.%m.%Y %H:%M')};{r},0"),
    "a query": table(f'"Time","{QUERY}"', lambda t, r: f"{t * 1000},{r}"),
    "a query times 60": table(f'"Time","{QUERY} * 60"', lambda t, r: f"{t * 1000},{r * 60}"),
    "an increase": table("Time,sum(increase(http_requests_total[5m]))", lambda t, r: f"{t * 1000},{r * 300}"),
    "series": table("Time,pod-a,pod-b", lambda t, r: f"{stamp(t)},{r - 1} req/s,1 req/s"),
    "a series called code": table("Time,chat,code", lambda t, r: f"{stamp(t)},{r - 1} req/s,1000 mreq/s"),
    "by outcome": table("Time,success,error", lambda t, r: f"{stamp(t)},{r - 1} req/s,1 req/s"),
    "a last row of totals": table("Time,requests", lambda t, r: f"{stamp(t)},{r * 60}") + "Total,1320\n",
    "a named total": table("Time,a rps,total rps", lambda t, r: f"{stamp(t)},1,{r}"),
    "an unnamed total": table("Time,a rps,b rps,c rps", lambda t, r: f"{stamp(t)},1,{r},{r - 1}"),
    "other quantities": table("Time,rps,p95 latency,errors/s,x", lambda t, r: f"{stamp(t)},{r},300,1,20 ms"),
    "a row a series": table("time,model,rps", lambda t, r: f"{iso(t)},a,{r - 1}\n{iso(t)},b,1"),
    "by status": table("time,code,requests", lambda t, r: f"{iso(t)},200,{r * 50}\n{iso(t)},429,{r * 10}"),
    "CloudWatch": table(CLOUDWATCH, lambda t, r: f"{stamp(t, '%Y/%m/%d %H:%M:%S')},{r * 60}.0"),
    "Datadog": table("query,group,time,value", lambda t, r: f"sum:web.hits{{*}}.as_count(),*,{iso(t)},{r * 60}"),
    "JSON rows": [{"time": iso(time), "rps": rate} for time, rate in zip(TIMES, RATES, strict=True)],
    "a counter": prometheus(({"__name__": "vllm:request_success_total"}, (9000 + np.cumsum([0, *COUNTS])).tolist())),
    "a restart": prometheus(({"__name__": "requests_total"}, [9000, 9120, 9420, 180, 660, 900])),
    "metric data": {
        "MetricDataResults": [
            {"Id": "m1", "Label": "RequestCount", "Timestamps": list(map(iso, TIMES))[::-1], "Values": COUNTS[::-1]}
        ]
    },
    "metric statistics": {
        "Label": "Invocations",
        "Datapoints": [{"Timestamp": iso(TIMES[at]), "Sum": COUNTS[at], "Unit": "Count"} for at in (3, 0, 4, 1, 2)],
    },
    "Datadog's API": {
        "series": [
            {
                "expression": "sum:web.hits{*}.as_rate()",
                "pointlist": [[time * 1000.0, rate] for time, rate in zip(TIMES, RATES, strict=True)],
            }
        ]
    },
    "Datadog's second API": {
        "data": {
            "type": "timeseries_response",
            "attributes": {
                "series": [{"group_tags": [], "query_index": 0, "unit": [{"name": "request"}, {"name": "second"}]}],
                "times": [time * 1000 for time in TIMES],
                "values": [RATES],
            },
        }
    },
    "data frames": {"results": {"A": {"frames": [FRAME]}}},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_load(name):
    trace = read(EXPORTS[name])
    assert per_minute(trace) == COUNTS
    assert "peak of 8.00 a second" in trace.notes[-1]


@pytest.mark.parametrize(
    ("content", "unit", "place"),
    [
        (table("Time,Value", lambda t, r: f"{stamp(t)},{r}"), "s", "line 5: Value is 8"),
        (table("Time,api-1,api-2", lambda t, r: f"{stamp(t)},{r * 30},{r * 30}"), "min", "line 5: api-1 is 240"),
        (table("Time,requests_s", lambda t, r: f"{stamp(t)},{r}"), "s", "line 5: requests_s is 8"),
        (table("Time,rate", lambda t, r: f"{stamp(t)},{r * 300}"), "5m", "line 5: rate is 2400"),
        (table("Time,requests", lambda t, r: f"{stamp(t)},{r / 2}"), "0.5s", "line 5: requests is 4"),
        (table(f"Time,{QUERY} / 2", lambda t, r: f"{stamp(t)},{r * 60}"), "interval", "line 5"),
        (prometheus(({"pod": "a"}, RATES)), "s", "line 1"),
    ],
)
def test_an_unknown_unit_stops_with_the_line_and_the_flag(content, unit, place):
    with pytest.raises(InputError, match=f"{place}.*--trace-rate-unit"):
        read(content)
    assert per_minute(read(content, unit=unit)) == COUNTS


def test_series_that_overlap_are_not_added_up():
    content = table("Time,rps avg,rps max", lambda t, r: f"{stamp(t)},1,{r}")
    with pytest.raises(InputError, match=r"may count the same requests.*rate=NAME"):
        read(content)
    assert per_minute(read(content, "rate=*max")) == COUNTS
    assert per_minute(read(content, "rate=rps avg+rps max")) == [count + 60 for count in COUNTS]


@pytest.mark.parametrize(("name", "segment"), [("series", "series"), ("a row a series", "model")])
def test_series_can_be_segments(name, segment):
    trace = read(EXPORTS[name], f"segment={segment}")
    assert [name[-1] for name in trace.segment_names] == ["a", "b"]
    assert np.bincount(trace.segments).tolist() == [sum(COUNTS) - 300, 300]


def test_a_missing_count_is_no_traffic_and_a_missing_rate_goes_on_briefly():
    def with_gaps(header, scale):
        rows = [(0, scale), (1, 2 * scale), (2, ""), (4, scale), (5, scale), (15, 3 * scale)]
        return header + "\n" + "".join(f"{stamp(START + 60 * minute)},{value}\n" for minute, value in rows)

    counts = read(with_gaps("Time,requests", 60))
    rates = read(with_gaps("Time,rps", 1))
    assert per_minute(counts) == [60, 120, 0, 0, 60, 60, *[0] * 9, 180]
    assert sum(per_minute(rates)[1:4]) == 360
    assert per_minute(rates)[4:] == [60, 60, *[0] * 9, 180]
    assert "2 gaps of 11 minutes" in counts.notes[0]
    assert "1 gap of 2 minutes" in rates.notes[0]


def test_uneven_rows_are_a_schedule_of_rates_or_counts_without_their_zeros():
    rates = read("minute,rps\n0,1\n1,2\n10,3\n12,0\n")
    assert [rates.rows_before(60 * minute) for minute in (1, 10, 12)] == [60, 1140, 1500]
    assert per_minute(read("minute,requests\n0,50\n2,60\n5,70\n")) == [50, 0, 60, 0, 0, 70]


def test_a_series_that_ends_adds_nothing():
    content = table("Time,old,new", lambda t, r: f"{stamp(t)},{r}," if t < TIMES[2] else f"{stamp(t)},null,{r}")
    assert per_minute(read(content, unit="s")) == COUNTS


def test_tokens_beside_a_count_may_be_means_or_totals():
    content = table("time,requests,input_tokens,avg_output_tokens", lambda t, r: f"{t},{r * 60},{r * 6000},{r}")
    with pytest.raises(InputError, match=r"line 2: input_tokens .* two ways.*input_total="):
        read(content)
    trace = read(content, "input_total=input_tokens")
    assert set(trace.input_tokens) == {100}
    assert trace.output_tokens.tolist() == np.repeat(RATES, COUNTS).tolist()
    assert read(content, optional=("input",)).input_tokens is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("Time,rps", lambda t, r: f"{stamp(t)},{r - 3}"), "line 2: rps is -1"),
        (table("Time,rps", lambda t, r: f"{stamp(t)},{'lots' if r == 8 else r}"), "line 5: rps is 'lots'"),
        (table("Time;rps", lambda t, r: f"{stamp(t)};{r},250"), "line 2.*--decimal"),
        (table("Time,rps", lambda t, r: f"{stamp(min(t, TIMES[3]))},{r}"), "line 6.*already has"),
        (table("Time,rps", lambda t, r: f"{stamp(t)},0"), "no request"),
        (table("Time,rps", lambda t, r: f"{stamp(t)},1e9"), "limit is 50 million"),
        (table("Time,rps", lambda t, r: f"{t - START},{r}"), "line 6.*--trace-time-unit"),
        (table("Time,latency", lambda t, r: f"{stamp(t)},{r}"), "none of its series"),
        (table("Time,rps", lambda t, r: f"{stamp(t)},{r}", [1]), "two times"),
        ({"data": {"resultType": "vector", "result": []}}, "query_range"),
        ({"MetricDataResults": [{"Id": "m1"}]}, "has no 'Timestamps'"),
        ({"Datapoints": [{"Timestamp": iso(START), "Average": 1.0}]}, "--statistics Sum"),
    ],
)
def test_a_bad_table_names_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_log_of_requests_is_not_taken_for_rates():
    seconds = np.sort(np.random.default_rng(0).integers(0, 300, 200))
    log = "time,status,latency_ms,retry_count\n" + "".join(f"{stamp(START + int(at))},200,31,0\n" for at in seconds)
    assert len(read(log, optional=("input", "output"))) == 200
    assert len(read(EXPORTS["counts"], "rate=none", optional=("input", "output"))) == len(RATES)


@given(st.lists(st.floats(0, 5), min_size=2, max_size=30), st.integers(0, 9))
def test_arrivals_never_stray_a_whole_request_from_the_table(tmp_path_factory, rates, seed):
    rates = [1.0, *rates]
    path = tmp_path_factory.mktemp("rates") / "rates.csv"
    path.write_text(table("time,rps", lambda t, r: f"{t},{r!r}", rates))
    trace = read_trace(path, TraceLayout(), seed=seed)
    so_far = [trace.rows_before(60 * (minute + 1)) for minute in range(len(rates))]
    assert so_far == pytest.approx(np.cumsum(rates) * 60, abs=0.51)


def test_arrivals_are_poisson_within_a_row_and_follow_the_seed_and_the_speed():
    content = table("time,rps", lambda t, r: f"{t},{r}", [20] * 10)
    trace = read(content)
    pauses = np.diff(trace.times_s)
    assert pauses.std() / pauses.mean() == pytest.approx(1, abs=0.05)
    assert read(content, seed=1).digest != trace.digest == read(content).digest
    assert read(content, speed=2).times_s == pytest.approx(trace.times_s / 2)
    part = read(content, duration_s=90)
    assert 90 < part.times_s[-1] < 200
    assert part.times_s.tolist() == trace.times_s[: len(part)].tolist()


def test_bench_sends_a_tables_requests(serve, bench):
    Path("rates.csv").write_text("time_ms,requests\n0,3\n100,0\n200,5\n")
    run = bench(serve().url, "--trace rates.csv --input-tokens 5 --output-tokens 2 --warmup 0")
    assert run.at("requests.ok") == 8


def requests(times, **more):
    return [{"timestamp": time, "input_length": 9, "output_length": 1, **more} for time in times]


@pytest.mark.parametrize(
    ("rows", "layout", "length_s"),
    [
        (requests([0, 3000, 7200], hash_ids=[1]), {}, 7.2),
        (requests([0, 3000, 7200], hash_ids=[1], chat_id=1, parent_chat_id=-1), {"block_tokens": 16}, 7200),
        (requests([0, 0.25, 0.5, 1], hash_ids=[1]), {}, 1),
        (requests([0, 0, 1, 1, 2]), {}, 2),
        (requests([START * 1000, START * 1000 + 500]), {}, 0.5),
        (requests([0, 3000, 7200]), {"time_unit": "s"}, 7200),
    ],
)
def test_a_time_unit_is_taken_where_something_settles_it(rows, layout, length_s):
    assert read(rows, **layout).times_s[-1] == pytest.approx(length_s)


@pytest.mark.parametrize(
    ("rows", "layout"),
    [
        (requests([0, 3000, 7200]), {}),
        (requests([0, 3000.5, 7200], hash_ids=[1]), {}),
        (requests([0, 30, 72], hash_ids=[1]), {"block_tokens": 16}),
        (requests([0, 0, 1, 1, 2], hash_ids=[1]), {}),
        (requests([46095.25, 46095.5]), {}),  # a spreadsheet's days
        (requests([5e8, 1.8e9, 3.6e9]), {}),  # microseconds of an hour, most of them as large as Unix times
    ],
)
def test_a_time_unit_is_never_guessed(rows, layout):
    with pytest.raises(InputError, match=r"line \d+: timestamp is .*--trace-time-unit s .* or --trace-time-unit ms"):
        read(rows, **layout)


def test_an_increase_over_grafanas_interval_is_a_count_for_each_row():
    def export(window):
        header = f'"Time","sum(increase(http_requests_total[{window}]))"'
        return table(header, lambda unix, count: f"{stamp(unix)},{count}", COUNTS)

    assert len(read(export("$__interval"))) == len(read(export("1m")))
    with pytest.raises(InputError, match="--trace-rate-unit"):
        read(export("$__rate_interval"))
