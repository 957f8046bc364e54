import json
import threading
from pathlib import Path

import pytest

import trilemma
from tests.made_up import record, stored
from tests.servers import DONE, closed_port, delta, usage
from trilemma.errors import InputError
from trilemma.quality.scoring import GoldenCase, ScoringRules, parse_judge_reply
from trilemma.records.reading import AnswerScore
from trilemma.records.record import Failure, QualityCheck


def saying(answer_to):
    return lambda call: call.stream([delta(content=answer_to(call)), delta("stop"), usage(), DONE])


def doubling(call):
    return f"That makes {2 * int(call.prompt.split()[-1])}."


def golden(rows):
    Path("golden.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def sums(count, wrong=()):
    golden({"prompt": f"Double {n}", "number": 2 * n + 1 if n in wrong else 2 * n} for n in range(count))


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"exact": ["Paris", "Paris."]}, " Paris.\n", "paris"),
        ({"expected": 0}, "0", "10"),
        ({"contains": ["neon", "argon"]}, "argon and neon", "neon"),
        ({"regex": r"^\d{3}$"}, "123\n", "1234"),
        ({"number": "1,234.5"}, "First 7, so $1,234.50.", "1234.5 or 3"),
        ({"number": 42}, "42 km2", "42 or 2"),
        ({"number": 2**53}, str(2**53), str(2**53 + 1)),
        ({"exact": "\u00e9"}, "e\u0301", "e"),
        ({"number": -4}, "It is -4", "from 3-4"),
        ({"number": 100, "tolerance": "2%"}, "about 101.9", "102.1"),
        ({"number": "So 3 + 4 = 7\n#### 7"}, "7", "no idea"),
        ({"schema": {"type": "object", "required": ["id"]}}, '```json\n{"id": 1}\n```', 'Sure! {"id": 1}'),
        ({"schema": '{"type": "number"}'}, "1.5", "NaN"),
        ({"contains": "a", "regex": "b"}, "ab", "a"),
    ],
)
def test_each_check_tells_right_from_wrong(row, right, wrong):
    case = GoldenCase.from_row(row, ScoringRules(QualityCheck.EXACT))
    assert (case.grade(right).score, case.grade(wrong).score) == (1, 0)


@pytest.mark.parametrize(
    ("row", "fix"),
    [
        ({"prompt": "p"}, "nothing says"),
        ({"exact": "a", "contain": "b"}, "did you mean contains"),
        ({"regex": "("}, "regular expression"),
        ({"regex": "(a{9999}){9999}"}, "fewer"),
        ({"number": "many"}, "expected a number"),
        ({"schema": {"type": "nothing"}}, "JSON schema"),
        ({"schema": {"$ref": "http://127.0.0.1:9/schema"}}, "nothing is fetched"),
        ({"contains": []}, "not blank"),
        ({"judge": "polite"}, "--judge"),
    ],
)
def test_a_bad_case_is_refused(row, fix):
    with pytest.raises(InputError, match=fix):
        GoldenCase.from_row(row, ScoringRules(QualityCheck.EXACT))


def test_a_check_that_cannot_finish_leaves_the_answer_unscored():
    assert (
        GoldenCase.from_row({"schema": {"$ref": "#/nowhere"}}, ScoringRules(QualityCheck.EXACT)).grade("1").score
        is None
    )
    assert GoldenCase.from_row({}, ScoringRules(QualityCheck.SCORER, scorer=lambda *_: 7)).grade("x").score is None


def test_a_golden_set_is_scored_and_no_text_is_stored(serve, bench):
    sums(60, wrong={3, 7})
    run = bench(
        serve(saying(doubling)).url,
        "--golden golden.jsonl --requests 60 --concurrency 3 --workers 2 --target quality>80%",
    )
    assert (run.at("quality.score"), run.at("targets.0.verdict")) == (pytest.approx(58 / 60), "pass")
    assert [case["line"] for case in run.at("quality.missed_cases")] == [4, 8]
    assert not any(
        word in file.read_text() for file in Path(run.at("run")).iterdir() for word in ("Double", "That makes")
    )


def test_text_is_stored_on_request(serve, bench):
    run = bench(serve(saying(lambda call: call.prompt[:20])).url, "--requests 2 --turns 2 --input-tokens 9 --keep-text")
    texts = [json.loads(line) for line in Path(run.at("run"), "texts.jsonl").read_text().splitlines()]
    assert [(text["index"], text["turn"]) for text in texts] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert all(text["answer"] == text["prompt"][-1]["content"][:20] for text in texts)


def test_a_failed_request_is_a_wrong_answer(serve, bench):
    sums(10)
    server = serve(lambda call: call.answer(500, {}) if call.number % 2 else saying(doubling)(call))
    run = bench(server.url, "--golden golden.jsonl --requests 10")
    assert (run.at("quality.score"), run.at("quality.failed"), run.at("quality.wrong")) == (0.5, 5, 0)


def test_a_bad_row_stops_the_run_before_any_request(serve, bench):
    golden([{"prompt": "a", "exact": "b"}, {"prompt": "c", "regex": "["}])
    server = serve()
    run = bench(server.url, "--golden golden.jsonl")
    assert (run.code, "golden.jsonl, line 2: regex" in run.err, server.calls) == (2, True, [])


def scored(cli, scores, cases, target, **settings):
    marks = [AnswerScore(n, n % cases, score) for n, score in enumerate(scores)]
    stored(
        "run",
        [record(n) for n in range(len(scores))],
        target,
        scores=marks,
        settings={"golden_cases": cases} | settings,
    )
    return cli("report run --json").at("targets.0")


@pytest.mark.parametrize(
    ("scores", "cases", "settings", "verdict"),
    [
        ([1] * 1000, 10, {}, "undecided"),  # asking again adds nothing
        ([1] * 36, 36, {}, "pass"),
        ([1] * 80 + [None] * 20, 100, {}, "undecided"),
        ([1, 0] * 20, 40, {}, "fail"),
        ([1] * 50, 500, {}, "undecided"),
        ([1] * 50, 500, {"shuffle": True}, "pass"),
    ],
)
def test_a_quality_target_counts_cases(cli, scores, cases, settings, verdict):
    assert scored(cli, scores, cases, "quality>90%", **settings)["verdict"] == verdict


def test_answers_that_the_judge_never_saw_do_not_bias_the_score(cli):
    failed = {n for n in range(800) if n % 27 == 0 and n >= 40}
    records = [record(n, error=Failure.CUT if n in failed else None) for n in range(800)]
    scores = dict.fromkeys(range(40), 1.0) | dict.fromkeys(failed, 0.0)
    marks = [AnswerScore(n, n % 40, scores.get(n)) for n in range(800)]
    stored("run", records, scores=marks)
    assert cli("report run --json").at("quality.score") == pytest.approx(1 - len(failed) / 800)
    stored(
        "down",
        records[:40],
        scores=[AnswerScore(n, n, *((0.0, QualityCheck.EXACT) if n < 2 else (None,))) for n in range(40)],
    )
    assert (cli("report down --json").at("quality.score"), cli("compare run down").code) == (None, 0)


def test_a_scorer_runs_only_after_the_load(serve):
    server = serve(saying(doubling))
    seen = []

    def scorer(answer, row):
        seen.append(len(server.calls))
        return 0.5 if row["expected"] in answer else 0.0

    rows = [{"prompt": f"Double {n}", "expected": str(2 * n)} for n in range(8)]
    result = trilemma.bench(server.url, golden=rows, scorer=scorer, requests=8, warmup=0)
    assert (result.summary["quality"]["score"], seen) == (0.5, [8] * 8)


def test_a_function_is_scored_by_a_scorer_in_a_file():
    Path("checks.py").write_text("def score(answer, row):\n    return answer == row['prompt'].upper() or 1 / 0\n")
    result = trilemma.bench(
        lambda prompt: prompt.upper().strip("C"),
        golden=["a", "b", "cd"],
        scorer="checks.py:score",
        requests=3,
        warmup=0,
    )
    assert (result.summary["quality"]["score"], result.summary["quality"]["unscored"]) == (None, 1)
    assert "the scorer raised ZeroDivisionError" in str(result)


def test_a_judge_gets_each_answer_once_and_never_the_servers_key(serve, bench, monkeypatch):
    monkeypatch.setenv("TRILEMMA_API_KEY", "for-the-server")
    monkeypatch.setenv("TRILEMMA_JUDGE_API_KEY", "for-the-judge")
    golden({"prompt": f"Double {n}", "judge": f"It says {2 * n if n else 9}"} for n in range(4))
    server = serve(saying(doubling))
    lock = threading.Lock()
    overlaps = []

    def verdict(call):
        with lock:
            overlaps.append(len(server.calls))
        asked = json.loads(call.prompt)
        return f"Looks so.\nVERDICT: {'PASS' if asked['rubric'].split()[-1] in asked['answer'] else 'FAIL'}"

    judge = serve(saying(verdict), models=["wise"])
    run = bench(server.url, f"--golden golden.jsonl --requests 12 --judge {judge.url}")
    assert (run.at("quality.score"), run.at("quality.missed_checks"), overlaps) == (0.75, {"judge": 3}, [12] * 4)
    assert {call.headers["authorization"] for call in (*judge.calls, *judge.gets)} == {"Bearer for-the-judge"}
    assert run.at("settings.judge.model") == "wise"


def test_a_judge_that_is_down_leaves_quality_undecided_and_keeps_the_run(serve, bench, monkeypatch):
    monkeypatch.setattr("trilemma.loadgen.grading._JUDGE_RETRIES", 0)
    golden([{"prompt": "Double 1", "judge": "right"}])
    with closed_port() as port:
        flags = (
            f"--golden golden.jsonl --requests 2 --judge http://127.0.0.1:{port} --judge-model j --target quality>1%"
        )
        run = bench(serve(saying(doubling)).url, flags)
    assert (run.code, run.at("requests.ok"), run.at("quality.score")) == (3, 2, None)
    assert "judge failed (connect)" in run.warnings["unscored"]


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("**Verdict: PASS**", 1),
        ("It says VERDICT: PASS\nVERDICT: FAIL", 0),
        ("FAIL.", 0),
        ("It does not pass", None),
        ("", None),
    ],
)
def test_only_a_judges_last_line_counts(reply, score):
    assert parse_judge_reply(reply).score == score
