"""Change points and trends over many stored runs."""

import os
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.made_up import noisy, stored
from trilemma.analysis.history import find_change_points
from trilemma.records.manifest import RunEnding
from trilemma.records.record import Failure


def nightly(slowers, **fields):
    for night, slower in enumerate(slowers):
        stored(
            f"runs/n{night}", noisy(200, night, slower), started_unix=1.7e9 + night * 86400, label=f"c{night}", **fields
        )


@pytest.mark.slow
def test_history_finds_the_run_at_which_something_changed(cli):
    nightly([1] * 5 + [1.3] * 4 + [1] * 3)
    result = cli("history --json --fail-on-regression")
    found = [
        (shift["run"], shift["verdict"]) for shift in result.at("series.0.changes") if shift["figure"] == "ttft.p50"
    ]
    assert (found, result.code, result.at("verdict")) == ([("n5", "worse"), ("n9", "better")], 0, "unclear")


def test_history_fails_only_when_asked_and_names_what_else_changed(cli):
    nightly([1] * 4, settings={"model": "old"})
    stored("runs/latest", noisy(200, 9, 1.3), started_unix=time.time(), settings={"model": "new"})
    result = cli("history --json --fail-on-regression")
    assert (result.code, cli("history").code) == (1, 0)
    assert result.at("series.0.changes.0.differences.0") == {
        "name": "model",
        "kind": "set-up",
        "first": "old",
        "second": "new",
    }


@pytest.mark.slow
def test_history_sees_a_creep(cli):
    nightly(np.linspace(1, 1.25, 14).tolist())
    trend = cli("history --json").json["series"][0]["trends"]["ttft.p50"]
    assert (trend["verdict"], trend["ratio"]) == ("worse", pytest.approx(1.25, abs=0.04))


def test_history_keeps_workloads_apart_and_passes_over_what_is_broken(cli):
    nightly([1] * 3, settings={"rate": 1})
    stored("runs/heavy", noisy(slower=3), started_unix=1.8e9, settings={"rate": 99})
    stored("runs/cut", noisy(slower=3), started_unix=1.7e9 + 5, settings={"rate": 1}, ending=RunEnding.INTERRUPTED)
    Path(stored("runs/bad", noisy(5)), "run.json").write_text("{")
    Path("runs/notes.json").write_text('{"a": 1}')
    result = cli("history --json")
    assert [(len(series["runs"]), series["changes"]) for series in result.at("series")] == [(1, []), (4, [])]
    assert "runs/bad" in result.warnings["left_out"]


@pytest.mark.parametrize(("fault", "code"), [("cut", 3), ("damaged", 3), ("other", 3), ("failed", 4)])
def test_a_latest_run_that_cannot_be_judged_does_not_pass(cli, fault, code):
    nightly([1] * 3)
    records = noisy(200, error=Failure.CONNECT if fault == "failed" else None)
    folder = Path(stored("runs/z", records, started_unix=1.8e9, settings={"rate": 5} if fault == "other" else {}))
    if file := {"cut": "requests.jsonl", "damaged": "run.json"}.get(fault):
        (folder / file).write_bytes((folder / file).read_bytes()[:200])
        os.utime(folder, (time.time() + 9, time.time() + 9))
    assert cli("history --fail-on-regression --junit h.xml").code == code
    assert ElementTree.parse("h.xml").find("*/*/error") is not None


def test_noise_between_runs_is_no_step():
    rng = np.random.default_rng(0)
    assert sum(bool(find_change_points(rng.normal(0, 0.1, 20), np.full(20, 0.001), 0.025)) for _ in range(400)) <= 20
