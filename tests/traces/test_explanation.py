"""`explain`, on traces whose right answers are known."""

import csv
import random
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.made_up_traces import CHAT, assistant, call, critical_path, draws, lay, names_in, rooted, span, stages, write
from tests.plans import ONE_SLOT, write_test_twin
from trilemma.errors import InputError
from trilemma.traces.settings import evaluate_formula, format_formula, parse_formula

THREE_PATHS = ("+", "socket", ("max", "route", ("+", "context", ("max", "cache", "guard"))), "plugin", "answer")


def value_of(formula, ms):
    return evaluate_formula(parse_formula(formula), lambda name: ms.get(name, 0), lambda a, b: a + b, max)


def figure(values, share):
    return sorted(values)[-(-len(values) * round(share * 100) // 100) - 1]


@st.composite
def plans(draw, depth=3, numbers=None):
    numbers = numbers or iter(range(1000))
    kinds = ["+", "max", "leaf", "in"] if depth < 3 else ["+", "max"]
    kind = draw(st.sampled_from(kinds)) if depth else "leaf"
    if kind == "leaf":
        return f"s{next(numbers)}"
    parts = [draw(plans(depth - 1, numbers)) for _ in range(1 if kind == "in" else draw(st.integers(2, 3)))]
    return ("in", f"p{next(numbers)}", *parts) if kind == "in" else (kind, *parts)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(plans(), st.integers(0, 99), st.sampled_from([0.0, 0.5, 2.0]), st.sampled_from([0.0, 0.01]))
def test_any_series_parallel_pipeline_is_recovered_and_replayed(explain, plan, seed, factor, gap):
    check_recovered_and_replayed(explain, plan, seed, factor, gap)


@pytest.mark.parametrize(("seed", "factor", "gap"), [(0, 0.0, 0.0), (1, 0.5, 0.01), (2, 2.0, 0.0)])
def test_a_nested_pipeline_is_recovered_and_replayed(explain, seed, factor, gap):
    plan = ("+", "a", ("max", ("in", "p", ("+", "b", ("max", "c", "d"))), ("+", "e", "f")), "g")
    check_recovered_and_replayed(explain, plan, seed, factor, gap)


def check_recovered_and_replayed(explain, plan, seed, factor, gap):
    times = draws(plan, 300, seed)
    changed = random.Random(seed).choice(names_in(plan))
    found = explain([rooted(plan, ms, gap) for ms in times], "--what-if", f"{changed}={factor}x")
    lengths = [lay(plan, ms, gap=gap)[1] for ms in times]
    assert [value_of(found.at("formula"), ms) for ms in times] == pytest.approx(lengths, abs=0.6)
    after = [lay(plan, ms | {changed: ms[changed] * factor}, gap=gap)[1] for ms in times]
    assert found.at("what_if.e2e_ms.p50") == pytest.approx(figure(after, 0.5), rel=0.01)
    assert found.at("what_if.e2e_ms.mean") == pytest.approx(sum(after) / len(after), rel=0.01)
    assert sum(line["all"]["ms"] for line in found.at("types.0.critical_path")) == pytest.approx(
        found.at("e2e_ms.mean"), abs=0.01
    )


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False), st.integers(1, 25))
def test_any_heap_of_spans_has_a_path_that_adds_up_and_replays_as_it_was(explain, rng, count):
    def heap():
        starts = [rng.choice([0, rng.randint(-20, 200)]) for _ in range(rng.randint(0, 12))]
        loose = [
            span(rng.choice("abcd"), at, at + rng.choice([0, 1, rng.randint(0, 150)]), id=rng.randint(2, 13))
            | {"parent": rng.randint(1, 15), "service": rng.choice("xy"), "kind": rng.randint(1, 5)}
            | {"attributes": rng.choice([{}, call(5, 5)])}
            for at in starts
        ]
        return span("turn", 0, 200, *loose, id=1)

    found = explain([heap() for _ in range(count)], "--what-if", "turn=1x", "--html", "page.html")
    lines = found.at("types.0.critical_path")
    assert (sum(line["all"]["ms"] for line in lines), found.at("traces")) == (pytest.approx(200), count)
    assert min(line["all"]["ms"] for line in lines) > 0
    assert (found.at("what_if.e2e_ms.max"), found.at("what_if.e2e_ms.mean")) == (200, 200)


def test_the_formula_on_percentiles_stands_beside_the_true_figure(explain):
    times = draws(THREE_PATHS, 500)
    found = explain([rooted(THREE_PATHS, ms) for ms in times])
    assert found.at("formula") == "socket + max(context + max(cache, guard), route) + plugin + answer"
    tails = {name: figure([ms[name] for ms in times], 0.99) for name in times[0]}
    assert found.at("types.0.formula_ms.p99") == pytest.approx(lay(THREE_PATHS, tails)[1], abs=0.02)
    assert found.at("e2e_ms.p99") == pytest.approx(figure([lay(THREE_PATHS, ms)[1] for ms in times], 0.99), abs=0.02)
    lowest = sorted(ms["plugin"] for ms in times)[:450]
    assert stages(found)["plugin"]["time_ms"]["tm90"] == pytest.approx(sum(lowest) / 450, abs=0.01)


def test_the_slowest_have_their_own_path_and_uncovered_time_its_own_line(explain):
    usual = span("turn", 0, 100, span("a", 0, 30), span("b", 0, 10), span("llm", 40, 100, attributes=CHAT))
    slow = span("turn", 0, 1000, span("a", 0, 30), span("b", 0, 930), span("llm", 940, 1000, attributes=CHAT))
    found = explain([usual] * 198 + [slow] * 2)
    assert critical_path(found, "typical") == {"a": 30, "b": 0, "llm": 60, "turn": 10}
    assert critical_path(found, "slowest") == {"a": 0, "b": 930, "llm": 60, "turn": 10}
    assert [found.at(f"types.0.{side}.typical.share") for side in ("model", "orchestration", "uncovered")] == [
        0.6,
        0.4,
        0.1,
    ]
    assert found.at("formula") == "max(a, b) + llm + turn_own"


def test_optional_stages_loops_and_request_types_are_shown_as_such(explain):
    def agent(number):
        steps = ["plan", *["llm", "tool"] * (1 + number % 3)]
        if number % 4 == 0:
            steps.append("review")
        return span("agent", 0, 10 * len(steps), *(span(name, 10 * n, 10 * n + 10) for n, name in enumerate(steps)))

    found = explain([*map(agent, range(120)), *[span("GET /health", 0, 1)] * 300])
    assert [(request_type["name"], request_type["traces"]) for request_type in found.at("types")] == [
        ("agent", 120),
        ("GET /health", 300),
    ]
    listed = stages(found)
    assert (found.at("formula"), listed["llm"]["repeats"], listed["tool"]["most_repeats"]) == (
        "plan + llm + tool + review",
        2,
        3,
    )
    assert [name for name, stage in listed.items() if stage["optional"]] == ["review"]
    assert [(route["stages"], route["traces"]) for route in found.at("types.0.routes")] == [([], 90), (["review"], 30)]


def test_a_fan_out_and_rounds_side_by_side_are_single_terms(explain):
    rng = random.Random(0)

    def turn():
        spans = [span("search", 0, rng.uniform(10, 50)) for _ in range(rng.randint(2, 6))]
        for _ in range(rng.randint(2, 6)):
            at = max(child["end"] for child in spans)
            spans += [span(name, at, at + rng.uniform(10, 90)) for name in "ab"]
        return span("turn", 0, max(child["end"] for child in spans), *spans)

    found = explain([turn() for _ in range(100)], "--what-if", "a=removed")
    assert (found.at("formula"), found.at("types.0.formula_fit")) == ("search + a_and_b", 1)
    left = sum(stages(found)[name]["time_ms"]["mean"] for name in ("search", "b"))
    assert found.at("what_if.e2e_ms.mean") == pytest.approx(left, abs=0.1)


def test_a_name_in_two_places_is_two_stages(explain):
    plan = ("+", ("max", "guard", "search"), ("in", "a", "llm"), "x", ("in", "b", "y"))
    roots = [rooted(plan, ms) for ms in draws(plan, 100)]
    for root in roots:
        root["children"][3]["name"] = "guard"
        root["children"][4]["children"][0]["name"] = "llm"
    found = explain(roots, "--what-if", "llm=0x", "--what-if", "b/llm=0x")
    assert found.at("formula") == "max(guard_1, search) + a_llm + guard_2 + b_llm"
    gains = [found.at("e2e_ms.mean") - result["e2e_ms"]["mean"] for result in found.at("what_if.each")]
    means = [stages(found)[name]["time_ms"]["mean"] for name in ("a/llm", "b/llm")]
    assert gains == pytest.approx([sum(means), means[1]], abs=0.01)


def bridge(ms):
    """c waits for a and b, and d for b alone."""
    c = max(ms["a"], ms["b"])
    d = ms["b"]
    spans = [span("a", 0, ms["a"]), span("b", 0, d), span("c", c, c + ms["c"]), span("d", d, d + ms["d"])]
    return span("turn", 0, max(child["end"] for child in spans), *spans)


def test_no_formula_is_forced_and_what_ifs_need_none(explain):
    times = draws(("+", *"abcd"), 300)
    found = explain(map(bridge, times), "--what-if", "b=0.5x")
    assert (found.at("formula"), "not series-parallel" in found.at("types.0.formula_notes.0")) == (None, True)
    after = [bridge(ms | {"b": ms["b"] / 2})["end"] for ms in times]
    assert found.at("what_if.e2e_ms.mean") == pytest.approx(sum(after) / 300, abs=0.05)
    few = explain([rooted(THREE_PATHS, ms) for ms in draws(THREE_PATHS, 19)])
    assert (few.at("formula"), "19 traces" in few.at("types.0.formula_notes.0")) == (None, True)


def test_an_order_that_is_only_luck_does_not_spoil_the_formula(explain):
    plan = ("max", ("+", "a", "b"), ("+", "c", "d"))
    times = [ms | {"a": 1, "b": ms["b"] + 60, "c": ms["c"] + 10} for ms in draws(plan, 100)]
    assert explain([rooted(plan, ms) for ms in times]).at("formula") == "max(a + b, c + d)"


def test_one_abandoned_call_does_not_make_stages_parallel(explain):
    plan = ("+", "a", "b", "c")
    odd = span("turn", 0, 100, span("a", 0, 95), span("b", 50, 70), span("c", 70, 100))
    assert explain([odd, *(rooted(plan, ms) for ms in draws(plan, 100))]).at("formula") == "a + b + c + turn_own"


def test_what_follows_a_stream_neither_hides_it_nor_caps_its_gain(explain):
    writes = [span("send", at, at + 0.1) for at in range(120, 1001, 20)]
    llm = span("llm", 0, 1000, attributes=CHAT)
    reader = span("queue.get", 1, 1001)
    found = explain(
        [span("turn", 0, 1002, llm, reader, span("POST / http receive", 0, 1002), *writes)], "--what-if", "llm=0.5x"
    )
    assert (found.at("types.0.model.all.ms"), found.at("what_if.e2e_ms.p50")) == (1000, pytest.approx(502, abs=1))
    assert "queue.get" in found.warnings["listeners"]


STEADY = span(
    "turn",
    0,
    200,
    span("guard", 0, 30),
    span("find", 30, 90, span("search", 30, 50), span("rerank", 50, 90, attributes={"llm.cost.total": 0.25})),
    span("llm", 100, 200, attributes=call(10, 10, **{"llm.cost.total": 1.0})),
)


@pytest.mark.parametrize(
    ("changes", "mean_ms", "usd"),
    [
        ("rerank=0.5x", 180, 1.25),
        ("find=2x", 260, 1.25),
        ("rerank=5ms", 165, 1.25),
        ("find=removed", 140, 1),
        ("llm=cached:40%", 160, 0.85),
        ("llm=cached:40%:10ms", 164, 0.85),
        ("find=beside:guard", 170, 1.25),
        ("guard=beside:search", 170, 1.25),
        ("llm=beside:guard", 110, 1.25),
        ("llm=beside:guard llm=0.1x", 90, 1.25),
        ("turn_own=removed", 190, 1.25),
        ("find=beside:guard guard=3x", 200, 1.25),
        ("*r*=0x", 0, 1.25),
    ],
)
def test_a_what_if(explain, changes, mean_ms, usd):
    found = explain([STEADY] * 3, *(f"--what-if={change}" for change in changes.split()))
    assert (found.at("what_if.e2e_ms.mean"), found.at("what_if.cost_usd")) == pytest.approx((mean_ms, usd))


def test_gains_are_ranked_and_independence_is_a_question(explain):
    found = explain([STEADY] * 3)
    ranked = [
        (gain["what_if"], gain["side"], gain["p50_ms"], gain["at_most_p99_ms"]) for gain in found.at("types.0.gains")
    ]
    assert ranked[:2] == [("llm=0.5x", "model", 50, 100), ("find=0.5x", "orchestration", 30, 60)]
    assert ("turn_own=0.5x", "orchestration", 5, 10) in ranked
    questions = {gain["what_if"]: gain["p50_ms"] for gain in found.at("types.0.questions")}
    assert questions == {"llm=beside:find": 60, "find=beside:guard": 30, "rerank=beside:search": 20}


def test_calls_in_a_loop_can_go_side_by_side(explain):
    root = span("turn", 0, 70, *(span("tool", at, at + 20) for at in (0, 20, 40)), span("end", 60, 70))
    question = explain([root]).at("types.0.questions.0")
    assert (question["what_if"], question["p50_ms"]) == ("tool=beside:tool", 40)


def test_nothing_is_counted_twice_between_parent_and_child(explain):
    model = {"gen_ai.request.model": "m"}
    wrapped = span(
        "wrapper", 0, 40, span("http", 1, 39, attributes=call(100, 10, **model)), attributes=call(100, 10, **model)
    )
    old = {
        "gen_ai.usage.prompt_tokens": "200",
        "gen_ai.usage.completion_tokens": 20,
        "gen_ai.usage.cache_read_input_tokens": 50,
    }
    total = {"openinference.span.kind": "AGENT", "llm.token_count.prompt": 400, "llm.token_count.completion": 30}
    root = span("agent", 0, 100, wrapped, span("second", 50, 90, attributes=old | model), attributes=total | model)
    found = explain([root] * 2, "--model-price", "m input=1000 output=2000 cached=0", "--workload", "calls.csv")
    assert {name: (stage["tokens"]["input"], stage["cost_usd"]) for name, stage in stages(found).items()} == {
        "agent": (200, 0.2),
        "wrapper": (None, None),
        "http": (200, 0.24),
        "second": (400, 0.38),
    }
    assert (found.at("tokens.input"), found.at("tokens.cached"), found.at("cost_usd.per_task.mean")) == (800, 100, 0.41)
    assert [name for name, stage in stages(found).items() if stage["side"] == "model"] == ["http", "second"]
    assert Path("calls.csv").read_text().splitlines()[:3] == [
        "time_s,input_tokens,output_tokens,stage,model",
        "0,100,10,http,m",
        "0.049,200,20,second,m",
    ]


def test_a_price_is_the_users_or_the_spans_or_the_providers_or_unknown(explain):
    def cost(*flags, above=None, **more):
        inner = span("llm", 0, 9, attributes=call(1_000_000, 1, **{"gen_ai.request.model": "gpt-4o-mini"}, **more))
        found = explain([span("turn", 0, 9, inner, attributes=above or {})], *flags)
        return found.at("cost_usd.total") or found.warnings["price_unknown"]

    assert "gpt-4o-mini is unknown" in cost()
    assert cost(**{"gen_ai.system": "openai"}) == cost("--price-provider", "openai") == pytest.approx(0.15, rel=1e-4)
    assert cost(above={"llm.cost.total": 0.1}, **{"gen_ai.system": "openai"}) == 0.1
    assert cost(above={"llm.cost.total": 3.0}, **{"llm.cost.total": 3.0}) == 3
    assert cost("--price-input", "7", "--price-output", "0", above={"llm.cost.total": 30.0}) == 7


def test_traces_become_a_workload(explain, cli):
    explain(assistant(count=50), "--workload", "calls.csv")
    write_test_twin(ONE_SLOT)
    found = cli("predict twin.json --trace calls.csv --trace-columns segment=stage --warmup 0 --json")
    assert (found.at("segments.answer.requests.ok"), found.at("tokens.input"), found.at("tokens.output")) == (
        50,
        5000,
        500,
    )


@pytest.mark.parametrize(
    ("target", "verdict", "code"),
    [
        ("rerank.p50<60ms", "pass", 0),
        ("rerank:e2e.p50<20ms", "fail", 1),
        ("rerank.p99<9s", "undecided", 3),
        ("ttft.p50<1s", "pass", 0),
        ("answer:cost.mean<0.005usd", "fail", 1),
        ("cost.total<2.01usd", "pass", 0),
        ("errors<5%", "pass", 0),
    ],
)
def test_stages_have_budgets(explain, target, verdict, code):
    found = explain(assistant(), "--target", target)
    assert (found.at("verdict"), found.code) == (verdict, code)


def test_failed_traces_are_counted_and_are_infinitely_slow(explain):
    roots = [span("turn", 0, 1, failed=True) if number % 5 == 0 else STEADY for number in range(200)]
    found = explain(roots, "--target", "e2e.p95<1s")
    assert (found.at("failed"), found.at("e2e_ms.mean"), found.at("targets.0.infinitely_slow"), found.code) == (
        40,
        200,
        True,
        1,
    )
    assert explain(roots[:1]).code == 4


def test_a_missed_target_says_what_each_stage_may_take(explain):
    found = explain([STEADY] * 100, "--target", "e2e.p50<165ms")
    allowed = {budget["stage"]: budget["allowed_ms"] for budget in found.at("types.0.budget")}
    assert allowed == pytest.approx({"llm": 65, "find": 25, "rerank": 5, "guard": None, "search": None}, abs=0.3)
    assert "take llm from 100 ms to 6" in found.at("targets.0.next_step")


def test_the_first_token_can_be_the_end(explain):
    roots = assistant()
    whole = explain(roots)
    first = explain(roots, "--until", "first-token")
    assert first.at("e2e_ms") == whole.at("ttft_ms")
    assert critical_path(first)["answer"] == critical_path(whole)["answer"].expected / 2
    assert "leaves the rest" in explain(roots, "--until", "first-token", "--target", "e2e.p50<1s").err


def test_a_teams_file_gives_targets_and_passes_over_the_rest(explain):
    Path("trilemma.toml").write_text(
        'targets = ["e2e.p50<1s", "itl.p99<1s", "rag:e2e.p50<1ms"]\n'
        '[explain]\nstage_targets = ["guard.p50<1s"]\nignore = ["route"]'
    )
    found = explain(assistant())
    assert [(target["segment"], target["verdict"]) for target in found.at("targets")] == [
        (None, "pass"),
        ("guard", "pass"),
    ]
    assert ("route" in stages(found), "Not judged on traces: itl.p99<1s, rag:e2e.p50<1ms" in found.err) == (False, True)


def test_the_terminal_shows_a_tree_and_names_stay_text(cli):
    hostile = "=cmd()\x1b[31m[bold]<b>"
    found = cli(f"explain {write(assistant(hostile))} --csv stages.csv --what-if guard=0.5x --what-if route=cached:50%")
    assert re.search(r"├ retrieve .*\n│ ├ search .*\n│ └ =cmd\(\)\\x1b\[31m\[bold\]<b> ", found.out)
    assert ("\x1b" in found.out, "+ search + cmd_31m_bold_b + answer" in found.out) == (False, True)
    assert "'=cmd()\\x1b[31m[bold]<b>" in [
        row["stage"] for row in csv.DictReader(Path("stages.csv").read_text().splitlines())
    ]


@pytest.mark.slow
def test_a_typed_formula_gives_a_budget(cli):
    flags = "--stage a=10ms --stage b=0ms..100ms --stage c=p50:20ms,p99:80ms,share:0% --target e2e.p90<100ms --json"
    found = cli(f"explain {flags} --what-if b=0.5x", "--formula", "a + 5ms + max(b, c + 1)")
    assert (found.at("source"), found.at("formula"), found.code) == ("simulated", "a + 5 + max(b, c + 1)", 1)
    assert (found.at("e2e_ms.p90"), found.at("what_if.e2e_ms.p90")) == pytest.approx((105, 60), rel=0.01)
    allowed = {budget["stage"]: budget["allowed_ms"] for budget in found.at("types.0.budget")}
    assert (allowed["a"], allowed["b"]) == pytest.approx((5, 85), abs=0.7)
    law = cli("explain --formula c --stage c=p50:20ms,p99:80ms --json")
    assert (law.at("e2e_ms.p50"), law.at("e2e_ms.p99")) == pytest.approx((20, 80), rel=0.04)


@given(st.text("ab+max(), 1.5_\n", max_size=30) | st.text(max_size=10))
@settings(derandomize=True, max_examples=300)
def test_a_formula_is_parsed_or_refused(text):
    try:
        term = parse_formula(text)
    except InputError as error:
        assert "expected" in str(error) or "up to" in str(error)
    else:
        assert format_formula(parse_formula(format_formula(term))) == format_formula(term)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--formula", "__import__('os').mkdir('x')"], "at character 11, expected \\+ or the end"),
        (["--formula", "max(" * 60 + "a" + ")" * 60], "nested up to 50"),
        (["--formula", "a * 2"], "at character 3"),
        (["--formula", "a + b", "--stage", "a=1ms"], "has b, whose times are unknown"),
        (["--formula", "a", "--stage", "a=p50:9ms,p99:1ms"], "the higher is the longer"),
        (["--formula", "a", "--stage", "a=5"], "a time with a unit"),
        ([], "name files of traces"),
        (["traces.jsonl", "--what-if", "gaurd=0.5x"], "no stage gaurd; did you mean guard"),
        (["traces.jsonl", "--what-if", "guard=0.5"], "expected STAGE=0.5x"),
        (["traces.jsonl", "--what-if", "search=beside:find"], "one is inside the other"),
        (["traces.jsonl", "--target", "gaurd.p95<1s"], "no such stage; did you mean guard"),
        (["traces.jsonl", "--target", "tpot.p95<1s"], "cannot be judged here"),
        (["traces.jsonl", "--until", "first-token"], "no trace says when its last call"),
        (["traces.jsonl", "--html", "traces.jsonl"], "also an input"),
    ],
)
def test_bad_input_is_named(cli, flags, words):
    write([STEADY])
    found = cli("explain", *flags)
    assert (found.code, bool(re.search(words, found.err)), Path("x").exists()) == (2, True, False), found.err


def test_starts_in_whole_milliseconds_make_nothing_parallel(explain):
    plan = ("+", "a", "b", "c")
    roots = [rooted(plan, ms) for ms in draws(plan, 100)]
    for child in (node for root in roots for node in root["children"]):
        child["start"] = int(child["start"])
    assert explain(roots).at("formula") == "a + b + c"


def test_stages_that_are_only_at_times_side_by_side_are_waited_for_in_the_rest(explain):
    plans = [("+", ("max" if number % 8 == 0 else "+", "a", "b"), "c") for number in range(80)]
    times = draws(plans[0], 80)
    found = explain([rooted(plan, ms) for plan, ms in zip(plans, times, strict=True)], "--what-if", "a=removed")
    assert (found.at("types.0.uncovered.all.ms"), found.at("formula")) == (0, None)
    assert found.at("what_if.e2e_ms.mean") == pytest.approx(sum(ms["b"] + ms["c"] for ms in times) / 80, abs=0.1)


@pytest.mark.parametrize(
    ("formula", "changes", "ms"),
    [
        ("max(a, b) + c", "c=beside:b", 400),
        ("a + b + c", "c=beside:a c=beside:b", 300),
        ("a + b + c", "c=beside:b c=beside:a", 300),
        ("a + max(b, c) + a", "c=beside:a#1", 400),
    ],
)
def test_a_stage_beside_another_still_waits_for_the_rest(cli, formula, changes, ms):
    flags = [f"--what-if={change}" for change in changes.split()]
    found = cli("explain --stage a=100ms --stage b=200ms --stage c=300ms --json --formula", formula, *flags)
    assert found.at("what_if.e2e_ms.p50") == ms


def test_an_agents_tools_go_side_by_side_only_within_their_round(explain):
    steps = ["llm", "tool", "tool", "llm", "tool", "tool", "llm"]
    root = span("turn", 0, 70, *(span(name, 10 * n, 10 * n + 10) for n, name in enumerate(steps)))
    assert explain([root], "--what-if", "tool=beside:tool").at("what_if.e2e_ms.p50") == 50


def test_stages_that_end_together_get_a_warning(explain):
    roots = [span("turn", 0, ms["a"], span("a", 0, ms["a"]), span("b", 0, ms["a"])) for ms in draws("a", 50)]
    assert "a and b end together" in explain(roots).warnings["coupled"]
    assert "coupled" not in explain(assistant()).warnings


def test_the_typical_are_like_the_median(explain):
    found = explain([span("turn", 0, 5, span("cache", 0, 5))] * 54 + [STEADY] * 46)
    assert found.at("types.0.model.typical.share") == 0


def test_only_the_call_that_gives_the_first_token_is_waited_for_then(explain):
    def with_ttft(seconds):
        return CHAT | {"gen_ai.response.time_to_first_chunk": seconds}

    calls = [span("llm", 0, 90, attributes=with_ttft(0.03)), span("judge", 90, 100, attributes=with_ttft(0.005))]
    root = span("turn", 0, 100, span("moderate", 0, 60), *calls)
    found = explain([root], "--until", "first-token", "--answer-stage", "llm", "--what-if", "llm=0.5x")
    assert (critical_path(found), found.at("what_if.e2e_ms.p50")) == ({"llm": 30}, 15)
    assert "judge, llm each have" in explain([root]).warnings["several_first_tokens"]


def test_what_is_left_out_or_blended_cannot_pass(explain):
    hung = explain([STEADY] * 200 + [span("turn", 0, None)] * 20, "--target", "e2e.p50<1s", "--what-if", "llm=1x")
    assert (hung.at("verdict"), hung.at("what_if.targets.0.verdict")) == ("undecided", "undecided")
    blended = explain([STEADY] * 20 + [span("health", 0, 1)] * 500, "--target", "e2e.p50<100ms")
    assert [(target["segment"], target["verdict"]) for target in blended.at("targets")] == [
        (None, "pass"),
        ("turn", "fail"),
    ]
    broken = explain([STEADY, span("other", 0, 1, failed=True)] * 99, "--target", "e2e.p90<1s", "--what-if", "llm=1x")
    assert broken.at("what_if.targets.0.verdict") == "fail"
    assert explain([STEADY, span("turn", 0, 1, failed=True)] * 99, "--target", "e2e.p90<1s").at("types.0.budget") == []


def test_a_cost_that_is_not_known_is_never_zero(explain):
    def turn(first, second, **stated):
        return [
            span("turn", 0, 9, span("a", 0, 4, attributes=first), span("b", 4, 9, attributes=second), attributes=stated)
        ]

    small, big = (call(100, 10, **{"gen_ai.request.model": name}) for name in ("small", "big"))
    silent = explain(turn(small, CHAT), "--price-input", "1", "--price-output", "1", "--target", "cost.max<1usd")
    assert (silent.at("verdict"), silent.at("cost_usd.total"), "usage_missing" in silent.warnings) == (
        "undecided",
        None,
        True,
    )
    roots = turn(small, big, **{"llm.cost.total": 5.0})
    pooled = explain(roots, "--target", "b:cost.max<1usd", "--what-if", "b=removed")
    assert (pooled.at("verdict"), pooled.at("cost_usd.total"), pooled.at("what_if.cost_usd")) == ("undecided", 5, None)
    assert explain(roots, "--model-price", "small input=1 output=1").at("cost_usd.total") is None


def test_a_wrapper_and_its_call_may_each_tell_a_part(explain):
    def cost(outer, inner):
        root = span("turn", 0, 9, span("wrapper", 0, 9, span("call", 0, 9, attributes=inner), attributes=outer))
        return explain([root], "--price-provider", "openai", "--price-model", "gpt-4o-mini").at("cost_usd.total")

    plain = call(10**6, 1)
    cached = call(10**6, 1, **{"gen_ai.usage.cache_read.input_tokens": 10**6})
    assert cost(cached, plain) == cost({}, cached) < cost({}, plain)
    assert cost(plain, {"llm.cost.total": 2.0}) == 2
