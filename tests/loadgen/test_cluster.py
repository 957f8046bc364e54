"""bench, sweep and frontier on a real Ray cluster. The last test kills a node, so their order counts."""

import contextlib
import json
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import plans
from tests.capacity.test_frontier import BURST, LOAD
from tests.conftest import Outcome
from tests.gateways import until
from tests.loadgen.nodes import HEAD, Cluster, can_make_nodes
from tests.servers import closed_port
from trilemma.loadgen.cluster import measure_clock_offset

RAY = f"--ray {HEAD}:6379"
URL = f"http://{HEAD}:8000"
pytestmark = pytest.mark.slow
SHAPE = "--model m --input-tokens 20 --output-tokens 5"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert can_make_nodes(), "a cluster's nodes need Linux namespaces, iproute2 and root"
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack)
        cluster.log = tmp_path_factory.mktemp("sim") / "log.jsonl"
        flags = "--host", HEAD, "--log", cluster.log, "--max-sequences", 4
        server = cluster.head.start("trilemma", "sim", *flags, stdout=subprocess.PIPE)
        with server.stdout:
            server.stdout.readline()
        yield cluster


def begin(cluster, line, *more):
    return cluster.head.start(
        "trilemma", *line.split(), *more, "--json", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def outcome_of(process):
    out, err = process.communicate(timeout=200)
    return Outcome(process.returncode, out, err)


@given(st.integers(-(10**15), 10**15), st.lists(st.tuples(st.integers(1, 10**7), st.integers(1, 10**7)), min_size=1))
def test_the_true_offset_lies_within_the_stated_error(truth, delays):
    clock = [0]
    trips = iter(delays)

    def read():
        there, back = next(trips)
        clock[0] += there + back
        return clock[0] - back + truth, 0

    offset = measure_clock_offset(read, len(delays), lambda: clock[0])
    assert abs(offset.monotonic_ns - truth) <= offset.error_ns + 1 <= min(map(sum, delays)) // 2 + 1


def test_a_bad_or_absent_cluster_is_named_at_once(bench, serve):
    assert "expected a running cluster" in bench(serve().url, "--requests 1 --ray local").err
    with closed_port() as port:
        assert "connection refused" in bench(serve().url, f"--requests 1 --ray 127.0.0.1:{port}").err.lower()


@pytest.mark.parametrize(("words", "tries"), [("Starting Ray client server failed.", 4), ("Version mismatch", 1)])
def test_only_a_head_that_lost_its_server_for_us_is_asked_again(bench, serve, monkeypatch, words, tries):
    init = mock.Mock(side_effect=ConnectionAbortedError(f"Initialization failure from server:\n{words}"))
    monkeypatch.setattr("ray.init", init)
    url = serve().url
    message = bench(url, f"--requests 1 --ray {url.replace('http', 'ray')}").err
    assert words in message
    assert init.call_count == tries
    assert ("GRPC_ENABLE_FORK_SUPPORT=0" in message) == (tries > 1)


def test_the_nodes_have_no_way_out(cluster):
    for node in (cluster.head, *cluster.nodes):
        routes = node.start("ip", "route", stdout=subprocess.PIPE).communicate()[0]
        assert [line.split()[0] for line in routes.splitlines()] == ["10.77.0.0/24"]


def test_one_stream_of_arrivals_becomes_one_run(cluster, bench, serve):
    load = "--rate 20 --requests 60 --seed 3"
    run = outcome_of(begin(cluster, f"bench {URL} {SHAPE} --warmup 0 {load} {RAY}"))
    assert run.at("requests.ok") == 60, run.err
    records = sorted(run.records, key=lambda record: record["index"])
    nodes = run.at("generator.nodes")
    assert [(node["address"], node["workers"]) for node in nodes] == [("10.77.0.2", [0]), ("10.77.0.3", [1])]
    assert all(
        abs(node["clock_offset_ms"]) <= node["clock_error_ms"] + 1 for node in nodes
    )  # they share the wall clock
    assert [record["worker"] for record in records] == [0, 1] * 30
    assert run.at("latency_ms.e2e.p50") == sorted(record["e2e_ms"] for record in records)[29]

    def due_s(rows):
        return [
            record["start_s"] - record["send_lag_ms"] / 1000
            for record in sorted(rows, key=lambda record: record["index"])
        ]

    assert due_s(records) == pytest.approx(due_s(bench(serve().url, load).records), abs=1e-4)
    seen = np.sort([json.loads(line)["arrived_unix"] for line in cluster.log.read_text().splitlines()][-60:])
    apart = seen - np.sort([record["start_s"] for record in records])
    assert np.ptp(apart) < 2  # the nodes' clocks are 1,000 s apart


def test_a_closed_loop_from_outside_the_cluster_keeps_its_slots(cluster):
    run = outcome_of(
        begin(cluster, f"bench {URL} {SHAPE} --warmup 0 --concurrency 3 --requests 30 --ray ray://{HEAD}:10001")
    )
    assert run.at("requests.ok") == 30, run.err
    assert {record["worker"] for record in run.records} == {0, 1}


def test_what_the_nodes_cannot_do_is_refused(cluster):
    lines = f"{URL} --workers 3", "http://127.0.0.1:9"
    refused = [
        outcome_of(process)
        for process in [begin(cluster, f"bench {line} {SHAPE} --requests 4 --rate 9 {RAY}") for line in lines]
    ]
    assert "has 2 CPUs" in refused[0].err, refused
    assert "loopback" in refused[1].err, refused


def test_a_sweep_runs_its_stages_there(cluster):
    """It ends at --max-concurrency. The budget is ample, since a busy machine takes long to start a stage."""
    sweep = outcome_of(begin(cluster, f"sweep {URL} {SHAPE} --max-concurrency 2 --budget 180s --out sweep {RAY}"))
    stages = [json.loads(file.read_text()) for file in Path("sweep").glob("*/run.json")]
    assert len(stages) > 1 and all(stage["generator"]["nodes"] for stage in stages), sweep.err


def test_a_frontier_is_the_same_as_on_one_machine(cluster, cli):
    flags = f"{LOAD} --autoscale none"
    here = plans.run(cli, "frontier", f"{flags} --workers 1", "", *BURST)
    there = outcome_of(begin(cluster, f"frontier twin.json {plans.STEADY} {flags} {RAY}", *BURST))
    assert there.at("candidates") == here.at("candidates") and len(here.at("candidates")) > 3, there.err


def test_a_lost_node_leaves_a_partial_run_that_says_so(cluster, cli):
    process = begin(
        cluster, f"bench {URL} {SHAPE} --warmup 0 --rate 20 --duration 100s --target errors<50% --out run {RAY}"
    )
    records = Path("run/requests.jsonl")
    until(lambda: records.exists() and records.read_text().count("\n") > 30, 100)
    cluster.head.ip("link set node3 down")  # as a machine that loses power says no goodbye
    cluster.nodes[1].stop()
    run = outcome_of(process)
    assert (run.code, run.at("verdict"), run.at("ending")) == (3, "undecided", "worker_died"), run.err
    assert "lost with its node, 10.77.0.3" in run.warnings["run_incomplete"]
    assert [node["lost"] for node in run.at("generator.nodes")] == [False, True]
    kept = Counter(record["worker"] for record in run.records)
    assert kept[0] > kept[1] >= 10
    assert cli("report run --json").warnings["run_incomplete"] == run.warnings["run_incomplete"]
