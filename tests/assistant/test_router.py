"""The trained router, on made-up results."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from tests.servers import DONE, delta, usage
from trilemma.assistant.router_training import PromptRanking, assign_folds, rank_out_of_fold
from trilemma.assistant.routing import TrainedRouter
from trilemma.errors import InputError

SAMPLE = Path(__file__).parents[1] / "samples" / "router-v1.json"
EASY = "Please could you tell me what colour a {} usually is in picture number {}?"
HARD = "Prove that the {} group has order {}."
THINGS = ["lemon", "cloud", "frog", "brick", "swan", "plum"]


def made_up_results():
    """The hard prompts are the short ones, so that length cannot find them."""
    for thing, number in itertools.product(THINGS, range(8)):
        yield {"prompt": EASY.format(thing, number), "small": 1, "large": 1, "subject": thing}
        yield {"prompt": HARD.format(thing, number), "small": 0, "large": 1, "subject": thing}


def write(rows, name="results.csv"):
    rows = list(rows)
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def needs_large(router, question, share=None):
    return router.needs_large(question, router.embedder.embed(question), share)


def test_apgr_is_the_area_under_the_gap_recovered():
    gains = np.array([1.0, 1, 0, 0])
    ones = np.ones(4)
    keys = ([0, 1, 2, 3], [3, 2, 1, 0], [0, 0, 0, 0])
    assert [PromptRanking(np.array(order, float)).apgr(gains, ones) for order in keys] == [0.75, 0.25, 0.5]


def test_no_row_is_scored_by_a_model_that_saw_it_or_its_group():
    random = np.random.default_rng(0)
    rows = np.repeat(random.normal(size=(200, 400)), 3, 0)
    gains = np.repeat(random.random(200) < 0.4, 3).astype(float)
    places = rank_out_of_fold(rows, gains, assign_folds([str(at // 3) for at in range(600)]))
    assert PromptRanking(places).apgr(gains, np.ones(600)) == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_a_router_learns_what_is_hard_and_plots_quality_against_cost(cli):
    write((row | {"small_cost": 0.001, "large_cost": 0.011} for row in made_up_results()), "<b>.csv")
    done = cli("router <b>.csv --group-column subject --html page.html --json")
    assert done.code == 0
    assert done.at("finding") == "beats_length"
    assert list(done.warnings) == ["few_groups"]
    assert (done.at("apgr.router.value"), done.at("apgr.length.value")) == pytest.approx((0.75, 0.25), abs=0.01)
    assert done.at("curve.10.quality") == pytest.approx({"router": 1, "length": 0.5, "random": 0.75})
    assert done.at("curve.10.cost_usd.router") == pytest.approx(0.006)
    page = Path("page.html").read_text()
    assert "Quality by cost" in page
    assert "&lt;b&gt;.csv" in page
    assert "<b>.csv" not in page
    assert "lemon" not in Path("router.json").read_text()
    for router in map(TrainedRouter, (Path("router.json"), SAMPLE)):
        easy = EASY.format("rose", 9)
        hard = HARD.format("rose", 9)
        assert needs_large(router, hard)
        assert not needs_large(router, easy)
        assert needs_large(router, easy, 1)
        assert not needs_large(router, hard, 0)


def test_it_sends_as_few_as_keep_the_quality(cli):
    write(row | {"small_tokens": 100, "large_tokens": 200} for row in made_up_results())
    done = cli("router results.csv --keep-quality 90% --small-price 1 --large-price 10 --json")
    assert 0.4 < done.at("chosen.large_share") == TrainedRouter(Path("router.json")).large_share < 0.55
    assert done.at("chosen.quality.low") >= 0.9
    assert done.at("curve.20.cost_usd.random") == pytest.approx(0.002)


@pytest.mark.slow
def test_it_says_when_it_is_no_better_than_chance_or_length(cli):
    random = np.random.default_rng(2)
    write(row | {"small": int(random.random() < 0.5)} for row in made_up_results())
    assert "better than choosing at random" in cli("router results.csv").out
    write(row | {"small": 1 - row["small"]} for row in made_up_results())
    done = cli("router results.csv --json")
    assert done.at("finding") == "beats_chance"
    assert done.at("chosen.cost_usd") is None


@pytest.mark.parametrize(
    ("rows", "code", "finding"),
    [
        (list(made_up_results())[:10] * 10, 3, "too_few"),
        ([row | {"large": 0} for row in made_up_results()], 1, "no_gap"),
    ],
)
def test_nothing_is_written_if_there_is_nothing_to_learn(cli, rows, code, finding):
    write(rows)
    done = cli("router results.csv --html page.html --json")
    assert done.code == code
    assert done.at("finding") == finding
    assert done.at("apgr") is None
    assert not Path("router.json").exists()


@pytest.mark.slow
def test_two_runs_of_a_golden_set_are_enough(cli, bench, serve):
    Path("golden.jsonl").write_text(
        "".join(json.dumps({"prompt": r["prompt"], "exact": "ok"}) + "\n" for r in made_up_results())
    )
    for name, price, answer in (
        ("small", 1, lambda text: "no" if "Prove" in text else "ok"),
        ("large", 9, lambda _: "ok"),
    ):
        server = serve(
            lambda call, to=answer: call.stream([delta(content=to(call.prompt)), delta("stop"), usage(), DONE])
        )
        flags = f"--requests 96 --concurrency 4 --out {name} --price-input {price} --price-output {price}"
        bench(server.url, f"--golden golden.jsonl {flags}")
    done = cli("router golden.jsonl --small-run small --large-run large --json")
    assert done.at("rows") == 96
    assert done.at("quality") == {"small": 0.5, "large": 1}
    assert done.at("finding") == "beats_length"
    assert done.at("curve.20.cost_usd.router") == pytest.approx(9 * done.at("curve.0.cost_usd.router"))
    Path("golden.jsonl").write_text('{"prompt": "other", "exact": "ok"}\n')
    assert "asked other prompts" in cli("router golden.jsonl --small-run small --large-run large").err


@pytest.mark.parametrize(
    ("text", "flags", "fix"),
    [
        ("prompt,weak,strong\np,0,good\n", "", "line 2: strong is 'good'"),
        ("prompt,weak,strong\np,-1,1\n", "", "line 2: weak is '-1'"),
        ("prompt,weak,strong\np,0.5,50\n", "", "one scale"),
        ("prompt,weak,strong\np,,1\n", "", "no row is left"),
        ("prompt,mini,strong\np,0,1\n", "", "--small-column"),
        ("prompt,weak,strong,subject\np,0,1,x\n", "--group-column subjects", "did you mean subject"),
        ("prompt,weak,strong,weak_cost\np,0,1,1\n", "", "no column large_cost"),
        ("prompt,weak,strong,weak_cost,strong_cost\np,0,1,,1\n", "", "line 2: a cost"),
        ("", "--small-cost 1", "go together"),
        ("", "--large-share 50% --keep-quality 90%", "exclude each other"),
        ("prompt\n", "--out results.csv", "left as it is"),
        ("prompt\n", "--html results.csv", "also an input"),
    ],
)
def test_bad_input_names_its_fix(cli, text, flags, fix):
    Path("results.csv").write_text(text)
    done = cli(f"router results.csv {flags}")
    assert done.code == 2
    assert fix in done.err


@pytest.mark.parametrize(
    ("change", "fix"),
    [({"probe": [0.05] * 384}, "other vectors"), ({"cuts": [1, 0]}, "damaged"), ({"text_weights": {}}, "damaged")],
)
def test_a_router_that_does_not_fit_is_refused(change, fix):
    Path("router.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(InputError, match=fix):
        TrainedRouter(Path("router.json"))


@pytest.mark.parametrize("question", ["", " \n ", "\ud800", "1," * 10**6], ids=["empty", "blank", "broken", "huge"])
def test_any_text_can_be_routed(question):
    assert needs_large(TrainedRouter(SAMPLE), question) in (True, False)
