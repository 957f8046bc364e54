import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.comparison_power import Setup, study
from tests.made_up import noisy, record, stored
from tests.quality.test_scoring import doubling, saying, sums
from tests.servers import closed_port
from trilemma.loadgen.comparison import variant_order
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import SegmentEntry
from trilemma.records.reading import AnswerScore
from trilemma.records.record import Failure

LIVE = "--model m --warmup 0 --blocks 4 --json"


def verdicts(result):
    return {
        name: change["verdict"] for name, change in result.json["changes"].items() if change["verdict"] != "unclear"
    }


@pytest.fixture
def compare(cli):
    def run(first, second, flags="", **fields):
        stored("a", first, **fields.pop("of_a", {}), **fields)
        stored("b", second, **fields)
        return cli(f"compare a b --json {flags}")

    return run


@pytest.mark.parametrize(
    ("slower", "flags", "code", "verdict"),
    [(1, "", 0, "unclear"), (1.2, "", 1, "worse"), (0.8, "", 0, "better"), (1.2, "--least-change 30%", 0, "unclear")],
)
def test_a_change_must_be_significant_and_large(compare, slower, flags, code, verdict):
    result = compare(noisy(seed=1), noisy(seed=2, slower=slower), flags)
    change = result.json["changes"]["ttft.p50"]
    assert (result.code, result.at("verdict"), change["verdict"]) == (code, verdict, verdict)
    assert change["low"] < slower < change["high"]


def test_a_real_change_that_is_small_is_no_regression(compare):
    result = compare(noisy(5000, seed=1), noisy(5000, seed=2, slower=1.03), "--drift 0")
    assert result.code == 0
    assert result.json["changes"]["ttft.p50"]["low"] > 1


def test_fewer_figures_give_narrower_intervals(compare, cli):
    all_figures = compare(noisy(seed=1), noisy(seed=2))
    single = cli("compare a b --metric ttft.p50 --json")
    assert (list(single.json["changes"]), single.at("figures_tested")) == (["ttft.p50"], 1)
    assert single.json["changes"]["ttft.p50"]["high"] < all_figures.json["changes"]["ttft.p50"]["high"]


@pytest.mark.parametrize("same_seed", [True, False])
@pytest.mark.slow
def test_equal_loaded_queues_raise_few_false_alarms(same_seed):
    found = study(Setup(0.8, 1, 1000, same_seed, allowed=0), pairs=100)
    assert found["false alarm"] <= 0.05
    assert found["power"] > (0.9 if same_seed else 0.05)


def test_a_server_that_drops_its_slow_requests_is_not_faster(compare):
    dying = [
        record(request.index, error=Failure.TIMEOUT) if request.ttft_ms > 100 else request for request in noisy(seed=2)
    ]
    result = compare(noisy(seed=1), dying)
    assert result.code == 1
    assert verdicts(result)["errors"] == "worse"
    assert result.json["changes"]["ttft.p95"]["ratio"] < 0.9
    assert "better" not in verdicts(result).values()


def test_a_faster_and_cheaper_run_that_answers_worse_is_a_regression(cli):
    for name, slower, price, right in (("a", 1, 10, 95), ("b", 0.5, 1, 70)):
        scores = [AnswerScore(n, n % 100, float(n % 100 < right)) for n in range(400)]
        stored(
            name, noisy(slower=slower), prices=Prices.flat(price, price), scores=scores, settings={"golden_cases": 100}
        )
    result = cli("compare a b --json")
    assert (result.code, [verdicts(result)[name] for name in ("ttft.p50", "cost.mean", "quality")]) == (
        1,
        ["better", "better", "worse"],
    )


def test_an_edit_to_the_golden_set_does_not_hide_a_collapse(cli):
    for name, cases, score in (("a", 40, 1.0), ("b", 41, 0.0)):
        stored(
            name,
            noisy(cases),
            scores=[AnswerScore(n, n, score) for n in range(cases)],
            settings={"golden_digest": name},
        )
    result = cli("compare a b --json")
    assert result.code == 1
    assert verdicts(result) == {"quality": "worse"}
    assert "golden_digest" in result.warnings["conditions_differ"]


@pytest.mark.slow
def test_a_files_keys_do_not_follow_a_flag_to_another_server(serve, cli, monkeypatch):
    monkeypatch.setenv("FILED", "for-the-files-server")
    server = serve()
    judge = serve()
    Path("golden.jsonl").write_text('{"prompt": "p", "judge": "r"}')
    lines = [
        "[endpoint]",
        'url = "http://127.0.0.1:9"',
        "[golden]",
        'file = "golden.jsonl"',
        'judge = "http://127.0.0.1:9"',
    ]
    lines += [
        'judge_key_env = "FILED"',
        "[variants.one]",
        'api_key_env = "FILED"',
        'body = { api_key = "for-the-files-server" }',
    ]
    Path("trilemma.toml").write_text("\n".join(lines))
    cli(f"compare {server.url} --judge {judge.url} --requests 8 {LIVE}")
    calls = [*server.calls, *judge.calls]
    assert (len(server.calls), bool(judge.calls)) == (16, True)
    assert not any("for-the-files" in f"{call.headers}{call.body}" for call in calls)


def test_a_small_segment_is_not_hidden_by_the_blend(compare):
    def mix(seed, slower):
        rare = noisy(2000, seed, slower, segment="rare")
        return [rare[n] if n % 50 == 0 else usual for n, usual in enumerate(noisy(2000, seed, 3, segment="usual"))]

    result = compare(mix(1, 1), mix(2, 1.5), segments=[SegmentEntry(name="rare"), SegmentEntry(name="usual")])
    assert verdicts(result) == {"rare:ttft.p50": "worse"}


def test_other_conditions_are_warned_of(compare):
    result = compare(noisy(), noisy(input_tokens=900), of_a={"settings": {"rate": 5, "model": "x"}})
    assert all(word in result.warnings["conditions_differ"] for word in ("rate (5", "model (x", "mean input tokens"))
    assert "load" in result.json["changes"]["throughput.requests"]["note"]


@pytest.mark.parametrize(("fields", "code"), [({"send_lag_ms": 5000}, 3), ({"error": Failure.CONNECT}, 4)])
def test_a_run_without_a_result_is_not_compared(compare, fields, code):
    result = compare(noisy(), noisy(slower=2, **fields))
    assert result.code == code
    assert "ttft.p50" not in verdicts(result)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("a", "from 2 to 8"),
        ("a b --rate 3", "live"),
        ("a http://127.0.0.1:9", "runs with runs"),
        ("a b --metric ttft.max", "no interval"),
        ("a b --metric x:ttft.p50", "do not both have"),
        ("a none", "does not exist"),
        ("http://127.0.0.1:9", "--variant"),
    ],
)
def test_bad_comparisons_name_the_fix(compare, cli, line, fix):
    compare(noisy(30), noisy(30))
    result = cli(f"compare {line}")
    assert result.code == 2, result.err
    assert fix in result.err, result.err


@given(st.integers(2, 8))
def test_every_variant_has_the_same_mean_place_in_two_rounds(count):
    for first in (0, 2, 4):
        order = variant_order(count, first) + variant_order(count, first + 1)
        assert {sum(at for at, turn in enumerate(order) if turn == variant) for variant in range(count)} == {
            2 * count - 1
        }


@pytest.mark.slow
def test_variants_take_turns_with_the_same_cases(serve, cli):
    sums(40)
    server = serve(saying(lambda call: doubling(call) if call.json["model"] == "m" or call.number % 2 else "0.5"))
    result = cli(
        f"compare {server.url} --golden golden.jsonl --requests 40 {LIVE} --out live", "--variant", "small model=s"
    )
    asked = {model: [call.prompt for call in server.calls if call.json["model"] == model] for model in "ms"}
    assert "".join(call.json["model"] for call in server.calls[::10]) == "mssmsmms"
    assert asked["m"] == asked["s"] == [f"Double {n}" for n in range(40)]
    assert (result.json["changes"]["quality"]["ratio"], verdicts(result)["quality"]) == (0.5, "worse")
    assert cli("report live --json").json["changes"] == result.json["changes"]


@pytest.mark.slow
def test_a_shared_key_goes_only_to_the_first_endpoint(serve, cli, monkeypatch):
    monkeypatch.setenv("TRILEMMA_API_KEY", "for-the-first")
    first = serve()
    second = serve()
    cli(f"compare {first.url} {second.url} --requests 8 --input-tokens 10..90 --header x-team:ours {LIVE}")
    assert {(call.headers.get("authorization"), call.headers.get("x-team")) for call in first.calls} == {
        ("Bearer for-the-first", "ours")
    }
    assert not any({"authorization", "x-team"} & set(call.headers) for call in (*second.calls, *second.gets))
    lengths = [[len(call.prompt.split()) for call in server.calls] for server in (first, second)]
    assert lengths[0] == lengths[1] != lengths[0][:2] * 4


@pytest.mark.slow
def test_an_endpoint_that_is_down_ends_a_live_comparison(serve, cli):
    with closed_port() as port:
        result = cli(f"compare {serve().url} http://127.0.0.1:{port} --requests 8 {LIVE}")
    assert result.code == 4
    assert result.at("sides.1.ok") == 0
    assert "connect" in result.warnings


@pytest.mark.slow
def test_max_spend_bounds_a_whole_live_comparison(serve, cli):
    server = serve(lambda call: saying(lambda _: "x")(call))
    flags = "--input-tokens 7 --output-tokens 3 --price-input 1000 --price-output 0 --max-spend 0.3usd --requests 40"
    result = cli(f"compare {server.url} {flags} {LIVE}", "--variant", "other model=o")
    assert result.code in (1, 3)
    assert "run_incomplete" in result.warnings
    assert 20 <= len(server.calls) <= 0.3 / 0.007


def test_the_ci_recipe_works(serve, cli, monkeypatch):
    Path("trilemma.toml").write_text(
        f'targets = ["errors<=0"]\n[endpoint]\nurl = "{serve().url}"\n[traffic]\nrequests = 5\nwarmup = 0\n'
    )
    text = (Path(__file__).parents[2] / "docs/guides/compare.md").read_text()
    lines = re.findall(
        r"run: trilemma (.*)", text.replace("$GITHUB_SHA", "abc").replace("$GITHUB_STEP_SUMMARY", "summary.md")
    )
    assert [cli("", *shlex.split(line)).code for line in lines] == [0, 0]
    assert ElementTree.parse("out/targets.xml").find("*/testcase[@name='errors<=0']") is not None
    assert ElementTree.parse("out/history.xml").find("testsuite").get("failures") == "0"
    assert "abc" in Path("summary.md").read_text()
    assert json.loads(next(Path("runs").glob("*/run.json")).read_text())["label"] == "abc"
