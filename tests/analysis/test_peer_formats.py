"""The samples under peers/ are runs of those tools against `trilemma sim`, without their texts and paths."""

import copy
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import virtual
from tests.made_up import noisy, stored
from trilemma.analysis.overrides import RunOverrides, StoredTargets
from trilemma.errors import TrilemmaError
from trilemma.report.formats import render_html
from trilemma.report.results import build_document, open_result
from trilemma.report.terminal import render_text
from trilemma.twin.fitted import read_twin

PEERS = Path(__file__).parents[1] / "samples/peers"


def load(name):
    return json.loads((PEERS / name).read_text())


def saved(document, name="result.json"):
    Path(name).write_text(json.dumps(document))
    return name


def vllm(count=300, seed=0, slower=1.0, details=True):
    rng = np.random.default_rng(seed)
    ttfts = rng.lognormal(-2, 0.2, count) * slower
    itls = rng.lognormal(-4, 0.2, (count, 5))
    result = {"model_id": "m", "num_prompts": count, "request_rate": 4.0, "duration": count / 4, "completed": count}
    result |= {"total_input_tokens": 50 * count, "total_output_tokens": 6 * count}
    for name, values in (("ttft", ttfts), ("tpot", itls.mean(axis=1)), ("itl", itls)):
        result |= {f"mean_{name}_ms": values.mean() * 1000, f"median_{name}_ms": np.median(values) * 1000}
        result[f"p99_{name}_ms"] = np.percentile(values, 99) * 1000
    lists = {"ttfts": ttfts.tolist(), "itls": itls.tolist(), "input_lens": [50] * count, "output_lens": [6] * count}
    return result | (lists | {"errors": [""] * count} if details else {})


def sglang(rate, **figures):
    line = {"backend": "sglang", "request_rate": rate, "duration": 100.0, "completed": 100, "total_input_tokens": 5000}
    return line | {"total_output_tokens": 900, "mean_e2e_latency_ms": 800.0, "median_ttft_ms": 70.0} | figures


LLMPERF = [
    {"error_code": 429 if n == 3 else None, "error_msg": "", "inter_token_latency_s": 0.02, "ttft_s": 0.5 + n / 100}
    | {"end_to_end_latency_s": 2 + n / 100, "number_input_tokens": 550, "number_output_tokens": 150}
    for n in range(21)
]


def test_aiperfs_figures_stand_under_our_names(cli):
    stated = load("aiperf/profile_export_aiperf.json")
    result = cli(f"report {PEERS}/aiperf --json")
    names = {
        "ttft": "time_to_first_token",
        "tpot": "inter_token_latency",
        "itl": "inter_chunk_latency",
        "e2e": "request_latency",
    }
    for metric, name in names.items():
        for statistic in ("p50", "p90", "p95", "p99", "max"):
            assert result.at(f"latency_ms.{metric}.{statistic}") == pytest.approx(stated[name][statistic])
    assert (result.at("requests.ok"), result.at("requests.warmup"), result.at("source")) == (20, 2, "imported")
    from_records = cli(f"report {PEERS}/aiperf/profile_export.jsonl --json")
    assert all(
        from_records.at(f"latency_ms.{metric}.mean") == pytest.approx(stated[name]["avg"], rel=1e-4)
        for metric, name in names.items()
    )


def test_guidellms_inter_token_latency_is_our_tpot(cli):
    stated = load("guidellm.json")["benchmarks"][0]["metrics"]
    result = cli(f"report {PEERS}/guidellm.json --json")
    assert result.at("latency_ms.e2e.p90") == pytest.approx(
        stated["request_latency"]["successful"]["percentiles"]["p90"] * 1000
    )
    assert result.at("latency_ms.tpot.mean") == pytest.approx(stated["inter_token_latency_ms"]["successful"]["mean"])
    assert (result.at("latency_ms.itl.p99"), result.at("settings.rate")) == (None, 10)


def test_inference_perfs_gaps_are_read_only_if_they_are_tokens(cli):
    stated = load("inference-perf/stage_0_lifecycle_metrics.json")
    latency = stated["successes"]["latency"]
    result = cli(f"report {PEERS}/inference-perf --json")
    assert result.at("latency_ms.itl.p999") == pytest.approx(latency["inter_token_latency"]["p99.9"] * 1000)
    assert result.at("latency_ms.ttft.p50") == pytest.approx(latency["time_to_first_token"]["median"] * 1000)
    assert result.at("latency_ms.ttft.tm90") is not None
    latency["inter_token_latency"]["mean"] /= 2
    older = cli(f"report {saved(stated)} --json")
    assert older.at("latency_ms.itl.p50") is None
    assert "not tokens" in older.warnings["imported"]


def test_vllms_percentiles_stand_and_its_lists_give_the_verdict(cli):
    flags = "--json --target ttft.p95<1s --target e2e.p50<9s --price-input 1 --price-output 1"
    stated = vllm()
    result = cli(f"report {saved(stated)} {flags}")
    for metric in ("ttft", "tpot", "itl"):
        assert result.at(f"latency_ms.{metric}.p99") == pytest.approx(stated[f"p99_{metric}_ms"])
        assert result.at(f"latency_ms.{metric}.p50") == pytest.approx(stated[f"median_{metric}_ms"])
    assert [target["verdict"] for target in result.at("targets")] == ["pass", "undecided"]
    assert (result.at("latency_ms.e2e.p50"), result.at("generator.send_lag_ms.p99")) == (None, None)
    assert result.at("cost_usd.month") == pytest.approx(56e-6 * 4 * 730 * 3600)


def test_empty_replies_that_vllm_counts_as_instant_pass_nothing(cli):
    stated = vllm()
    stated["ttfts"][:100] = [0.0] * 100
    result = cli(f"report {saved(stated)} --json --target ttft.p50<1s --target errors<5%")
    assert [target["verdict"] for target in result.at("targets")] == ["undecided"] * 2
    assert "too good" in result.err


def test_a_summary_stays_a_summary(cli):
    result = cli(f"report {saved(sglang(1.0))} --json --target ttft.p50<1s")
    assert (result.code, result.at("targets.0.measured"), result.at("targets.0.low")) == (3, 70, None)
    assert [
        result.at(key) for key in ("requests.failed", "latency_ms.ttft.p99", "latency_ms.tpot.mean", "cost_usd.total")
    ] == [None] * 4
    assert cli("report result.json --requests-csv rows.csv").code == 2


def test_llmperfs_requests_have_no_times_and_no_gaps(cli):
    Path("result.json.gz").write_bytes(gzip.compress(json.dumps(LLMPERF).encode()))
    result = cli("report result.json.gz --json --html page.html")
    assert (result.at("requests.failures"), result.at("latency_ms.ttft.max")) == ({"quota": 1}, 700)
    assert [result.at(key) for key in ("latency_ms.itl.p50", "latency_ms.tpot.p50", "throughput.requests.per_s")] == [
        None
    ] * 3
    assert "Over time" not in Path("page.html").read_text()


def test_several_runs_are_never_blended(cli):
    Path("runs.jsonl").write_text(
        "".join(json.dumps(sglang(rate, median_ttft_ms=rate)) + "\n" for rate in (1, 2, float("inf")))
    )
    every = cli("report runs.jsonl --json")
    second = cli("report runs.jsonl#2 --json")
    assert (every.at("requests.ok"), every.at("latency_ms.ttft.p50"), every.at("runs.1.latency_ms.ttft.p50")) == (
        300,
        None,
        2,
    )
    assert (second.at("latency_ms.ttft.p50"), every.at("runs.2.disclosure.arrival.value")) == (2, "closed loop")
    assert "runs.jsonl#1" in cli("compare runs.jsonl runs.jsonl#2").err
    assert "from 1 to 3" in cli("report runs.jsonl#4").err


@pytest.mark.parametrize(("details", "code", "verdict"), [(True, 1, "worse"), (False, 0, "unclear")])
def test_imports_are_compared(cli, details, code, verdict):
    result = cli(
        f"compare {saved(vllm(), 'a.json')} {saved(vllm(seed=1, slower=1.3, details=details), 'b.json')} --json"
    )
    change = result.json["changes"]["ttft.p50"]
    assert (result.code, change["verdict"], change["ratio"]) == (code, verdict, pytest.approx(1.3, abs=0.08))
    assert "source (measured against imported)" in cli(f"compare {stored('ours', noisy())} a.json").err


@pytest.mark.slow
def test_a_twin_is_fitted_to_imported_summaries(cli):
    twin = virtual.bare(step_ms=10, decode_ms=0.2, prefill_ms=0.05, ttft_offset_ms=5)
    lines = []
    for clients, input_tokens in ((1, 200), (8, 200), (32, 200), (1, 1500), (8, 1500), (24, 1500)):
        lengths = {"input_tokens": f"{input_tokens * 9 // 10}..{input_tokens * 11 // 10}", "output_tokens": "35..65"}
        run = virtual.summary(twin, concurrency=clients, requests=300, **lengths)
        line = {
            "request_rate": "inf",
            "max_concurrency": clients,
            "completed": 300,
            "duration": run.throughput.window_s,
        }
        line |= {"total_input_tokens": run.tokens.input, "total_output_tokens": run.tokens.output}
        lines.append(line | {f"mean_{name}_ms": run.latency_ms[name].mean for name in ("ttft", "tpot")})
    assert cli(f"fit {saved(lines)}").code == 0
    load = {"concurrency": 16, "requests": 300, "input_tokens": "720..880", "output_tokens": "35..65"}
    real, predicted = (virtual.summary(model, **load).latency_ms for model in (twin, read_twin(Path("twin.json"))))
    assert (predicted["tpot"].mean, predicted["e2e"].mean) == pytest.approx(
        (real["tpot"].mean, real["e2e"].mean), rel=0.15
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"results": []}', "has the keys results; expected a run's folder, or a JSON result of vLLM"),
        ("ttft,e2e\n1,2\n", "is not JSON"),
        ("[]", "holds no result"),
        (json.dumps(vllm())[:-9], "not valid JSON"),
        (json.dumps(vllm() | {"p99_ttft_ms": "slow"}), "expected a number under p99_ttft_ms"),
        (json.dumps(vllm() | {"ttfts": [0.1]}), "lists of one length"),
        (json.dumps(sglang(1)) + "\n" + json.dumps(LLMPERF[0]), "line 2"),
    ],
)
def test_a_damaged_or_unknown_file_says_what_was_expected(cli, text, message):
    Path("result.json").write_text(text)
    result = cli("report result.json")
    assert result.code == 2, result.err
    assert message in result.err, result.err


def places_in(value, path=()):
    """The path of every value in a JSON document, with only the first two items of each list."""
    places = [path] if path else []
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:2]):
            places += places_in(item, (*path, key))
    return places


DOCUMENTS = [vllm(12), sglang(1), LLMPERF, load("guidellm.json"), load("aiperf/profile_export_aiperf.json")]
DOCUMENTS += [load(f"inference-perf/{name}_lifecycle_metrics.json") for name in ("stage_0", "per_request")]
DOCUMENTS.append([json.loads(line) for line in (PEERS / "aiperf/profile_export.jsonl").read_text().splitlines()[1:]])
ODD = [None, -1, 0, 1e300, 10**40, float("nan"), "x", "", [], [None], {}, {"a": 1}, True, 1e-300, 1e11]


@pytest.mark.parametrize("document", DOCUMENTS, ids=range(len(DOCUMENTS)))
@given(data=st.data())
@pytest.mark.slow
def test_any_odd_value_gives_a_report_or_a_message(tmp_path_factory, document, data):
    *path, last = data.draw(st.sampled_from(places_in(document)))
    changed = copy.deepcopy(document)
    inner = changed
    for key in path:
        inner = inner[key]
    inner[last] = data.draw(st.sampled_from(ODD))
    file = Path(saved(changed, tmp_path_factory.mktemp("odd") / "result.json"))
    try:
        opened = open_result(file, RunOverrides(None, StoredTargets(["ttft.p50<1ms", "e2e.p50<1ms", "errors<1%"])))
    except TrilemmaError as error:
        assert str(file) in str(error)
    else:
        assert render_text(build_document(opened))
        assert "nan" not in render_html(build_document(opened)).replace("tenant", "").split("</style>")[1].replace(
            str(file), ""
        )
