"""The loads and tables of vLLM's and SGLang's benchmarks, other tools' other files, and what a pack keeps of them."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from tests.analysis.test_peer_formats import DOCUMENTS, PEERS, saved, sglang, vllm
from trilemma.analysis.opening import read_result_file, sanitized_excerpt
from trilemma.errors import InputError
from trilemma.records.storage import encode_document
from trilemma.report import evidence
from trilemma.twin.level_tables import read_table_levels
from trilemma.twin.settings import LevelTableSettings, parse_column_names

RAMP = {"request_rate": "inf", "ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 9}
SPREAD = {"start_times": (1000 + np.arange(300) / 4).tolist()}
KEY = "made-up-key-123"


@pytest.mark.parametrize(
    ("fields", "rate", "concurrency", "arrival"),
    [
        ({"burstiness": 1.0}, 4, None, "poisson, 4"),
        ({"burstiness": 0.25}, 4, None, "gamma:2, 4"),
        ({"burstiness": math.inf}, 4, None, "constant, 4"),
        ({"burstiness": "inf", "request_rate": "4.0"}, 4, None, "constant, 4"),
        (
            {"request_rate": "inf", "max_concurrency": 8} | SPREAD | {"queue_times": (np.arange(300) / 4).tolist()},
            None,
            8,
            "closed",
        ),
        ({"request_rate": math.inf}, None, 300, "closed"),
        (RAMP, None, None, "a linear ramp from 1 to 9"),
        (RAMP | SPREAD | {"max_concurrency": 8, "ramp_up_strategy": "exponential"}, None, None, "an exponential ramp"),
        ({"request_rate": "trace"}, None, None, "a trace"),
        ({"request_rate": 4, "dataset_name": "mooncake"}, None, None, "a trace"),
        ({"request_rate": "inf"} | SPREAD, None, None, "a trace"),
        ({"request_rate": "inf", "max_concurrent_requests": 7}, None, None, "a trace"),
    ],
)
def test_each_load_is_read_as_it_was_sent(cli, fields, rate, concurrency, arrival):
    result = cli(f"report {saved(vllm() | fields)} --json --html page.html")
    settings = result.at("settings")
    assert (settings.get("rate"), settings.get("concurrency")) == (rate, concurrency)
    assert result.at("disclosure.arrival.value").startswith(arrival)


def test_a_ramps_summary_is_not_fitted_as_one_load(cli):
    result = cli(f"fit {saved(vllm(details=False) | RAMP)}")
    assert result.code == 2
    assert "its load was a linear ramp" in result.err


@pytest.mark.parametrize("details", [True, False])
def test_latencies_give_the_total_time(cli, details):
    latencies = np.linspace(1, 2, 300)
    result = cli(f"report {saved(vllm(details=details) | {'latencies': latencies.tolist()})} --json")
    assert result.at("latency_ms.e2e.mean") == pytest.approx(1500)
    assert result.at("latency_ms.e2e.max") == pytest.approx(2000)


@pytest.mark.parametrize(("wait_s", "verdict"), [(0.0001, "pass"), (5.0, "undecided")])
def test_latency_that_leaves_out_a_wait_in_the_client_passes_nothing(cli, wait_s, verdict):
    name = saved(vllm() | {"max_concurrency": 2, "queue_times": [wait_s] * 300})
    assert cli(f"report {name} --json --target ttft.p95<1s").at("verdict") == verdict


def levels(text, columns=None, time_unit=None):
    Path("table.csv").write_text(text)
    settings = LevelTableSettings(columns=parse_column_names(columns) if columns else (), time_unit=time_unit)
    return read_table_levels(Path("table.csv"), settings, replicas=1, max_requests=300)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("isl,osl,max_concurrency,mean_ttft_ms,mean_tpot_ms\n200,50,4,100,20", {}),
        ("isl,osl,conc,Mean TTFT (s),tpot_s_avg\n200,50,4,0.1,0.02", {}),
        ("isl,osl,conc,mean_ttft,mean_tpot\n200,50,4,0.1,0.02", {"time_unit": "s"}),
        (
            "a,b,c,first (s),gap_ms\n200,50,4,0.1,20",
            {"columns": "isl=a,osl=b,concurrency=c,ttft=first (s),tpot=gap_ms"},
        ),
        (
            "osl,request_rate,max_concurrency,concurrency,completed,total_input_tokens,total_output_tokens,"
            "mean_ttft_ms,mean_tpot_ms\n2048,inf,4,3.8,100,20000,5000,100,20",
            {},
        ),
        ("isl,osl,request_rate,max_concurrency,mean_ttft_ms,mean_tpot_ms\n200,50,30,4,100,20", {}),
    ],
)
def test_a_table_is_read_under_other_names(text, flags):
    (level,) = levels(text, **flags).levels
    assert (level.concurrency, level.rate) == (4, None)
    assert level.measured == pytest.approx({"ttft.mean": 100, "tpot.mean": 20})
    assert (level.mean_input, level.mean_output) == pytest.approx((200, 50), rel=0.01)


def test_a_tables_even_gaps_are_kept_and_its_ramps_left_out():
    header = "isl,osl,request_rate,burstiness,ramp_up_strategy,median_e2el_ms\n"
    found = levels(header + "200,50,2,inf,,900\n200,50,inf,1,linear,900\n")
    (level,) = found.levels
    assert np.diff(level.send_ms) == pytest.approx(500)
    assert "line 3 is left out" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("isl,osl,conc,mean_ttft,mean_tpot\n200,50,4,0.1,0.02", "line 2: mean_ttft is '0.1'.*--time-unit"),
        ("a,osl,conc,e2e_ms\n200,50,4,900", "--columns input_mean=NAME"),
        ("isl,input_len,osl,conc,e2e_ms\n200,300,50,4,900", "two columns give input_mean.*--columns"),
        ("Metric,avg,min\nTime to First Token (ms),1,1", "AIPerf"),
    ],
)
def test_a_table_in_doubt_names_the_flag(text, message):
    with pytest.raises(InputError, match=message):
        levels(text)


@pytest.mark.parametrize(
    ("text", "what", "instead"),
    [
        (
            "[INFO] Traffic request rate: 4\n==== Serving Benchmark Result ====\nSuccessful requests: 9",
            "vLLM's benchmark",
            "--save-result",
        ),
        ("==== Serving Benchmark Result ====\nBackend: sglang", "SGLang's benchmark", "--output-file"),
        ('[{"benchmark": {"name": "vLLM benchmark", "extra_info": {}}}]', "PyTorch", "--save-result"),
        ('{"elapsed_time": 3, "total_num_tokens": 9}', "offline throughput", "vllm bench serve"),
        (",completed,mean_ttft_ms\n0,9,80\n", "a table of results", "trilemma fit"),
        ("Run Info,Run Info,Benchmark\nRun ID,Run Index,Type\n", "GuideLLM report as CSV", "benchmarks.json"),
        ("metadata:\n  guidellm_version: 0.8.1\n", "GuideLLM report as YAML", "benchmarks.json"),
        ("<!doctype html><title>GuideLLM</title>", "GuideLLM report as HTML", "benchmarks.json"),
        ("Metric,avg,min,max\nRequest Latency (ms),1,1,1\n", "AIPerf or GenAI-Perf as CSV", "profile_export.jsonl"),
        ('{"timeslices": []}', "time slices", "profile_export_aiperf.json"),
        ('{"experiments": [{"experiment": {}}]}', "GenAI-Perf", "AIPerf"),
        ("Type,Name,Request Count,Failure Count\n", "Locust", "trilemma bench"),
    ],
)
def test_another_export_is_named_with_what_to_give(cli, text, what, instead):
    Path("results").mkdir()
    Path("results/export").write_text(text)
    for name in ("results/export", "results"):
        result = cli(f"report {name}")
        message = " ".join(result.err.split())
        assert result.code == 2, message
        assert what in message, message
        assert instead in message, message


def with_keys(value):
    """With a key in a field that no importer knows, in every object."""
    if isinstance(value, dict):
        return {name: with_keys(inner) for name, inner in value.items()} | {"launch": {"args": f"--api-key {KEY}"}}
    return [with_keys(inner) for inner in value] if isinstance(value, list) else value


def comparable(runs):
    for run in runs:
        run.url = None
        for record in run.records:
            record.error_message = None
    return repr(runs)


@pytest.mark.parametrize("document", DOCUMENTS, ids=range(len(DOCUMENTS)))
def test_an_excerpt_gives_the_same_runs_and_holds_nothing_else(document):
    original = Path(saved(with_keys(document)))
    excerpt = Path("excerpt.jsonl")
    excerpt.write_bytes(b"".join(sanitized_excerpt(original)))
    assert KEY not in excerpt.read_text()
    assert comparable(read_result_file(excerpt)) == comparable(read_result_file(original))


def test_a_pack_holds_no_key_from_a_url_or_an_error_and_verifies(cli):
    failing = vllm() | {"completed": 299, "failed": 1}
    failing["errors"][0] = f"Unauthorized: the key {KEY} is wrong"
    guidellm = json.loads((PEERS / "guidellm.json").read_text())
    guidellm["benchmarks"][0]["config"]["backend"]["target"] = f"http://me:{KEY}@127.0.0.1:9/v1?api_key={KEY}"
    others = [saved(guidellm, "guidellm.json"), saved(sglang(1, server_info={"api_key": KEY}), "sglang.json")]
    others += [PEERS / "aiperf", PEERS / "inference-perf"]
    cli(f"report {saved(failing)} --evidence pack " + " ".join(f"--include {other}" for other in others))
    assert not [path for path in Path("pack").rglob("*") if path.is_file() and KEY in path.read_text()]
    assert json.loads(Path("pack/summary-1.json").read_text())["requests"]["failures"] == {"auth": 1}
    assert cli("verify pack").code == 0


def test_a_pack_from_before_latencies_were_read_still_verifies(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(evidence, "sanitized_excerpt", lambda path: [path.read_bytes()])
        patch.setattr(evidence, "write_document", lambda path, file: path.write_bytes(without_rules(file)))
        recompute_pack = evidence.recompute_pack
        patch.setattr(evidence, "recompute_pack", lambda pack, file: recompute_pack(pack, as_first(file)))
        cli(f"report {saved(vllm() | RAMP | {'latencies': [1.0] * 300})} --evidence pack")
    assert json.loads(Path("pack/summary-1.json").read_text())["latency_ms"]["e2e"]["mean"] is None
    assert cli("verify pack").code == 0


def as_first(file):
    file.import_rules = 1
    return file


def without_rules(file):
    fields = json.loads(encode_document(file))
    del fields["import_rules"]
    return json.dumps(fields).encode()
