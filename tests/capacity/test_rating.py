"""What a replica is rated for, held against a far longer simulation of the same replica."""

import pytest
import yaml

from tests.plans import write_test_twin
from trilemma.twin.settings import Twin

# A prefill stalls every reply in the batch, so single gaps are far longer than their mean.
STALLING = Twin(step_ms=20, decode_ms=0.2, prefill_ms=0.16, max_sequences=32, max_batch_tokens=2048)
SHAPE = "--input-tokens 500..1500 --output-tokens lognormal:80:80 --json"
SEGMENTS = ("--segment", "chat share=30% tenant=acme", "--segment", "batch share=70% output-tokens=10")


def rated(cli, target, *more):
    write_test_twin(STALLING)
    flags = f"{SHAPE} --rate 1 --duration 20s --target {target}"
    return cli(f"predict twin.json {flags} --what-if quantization", *more).at("what_if.0.replica_rate")


def share_of_the_limit(cli, target, load, *more):
    run = cli(f"predict twin.json {SHAPE} {load} --warmup 100s --requests 6000 --seed 7 --target {target}", *more)
    return max(judgment["measured"] / judgment["limit"] for judgment in run.at("targets") if judgment["measured"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "more"),
    [
        ("itl.p95<60ms", ()),
        pytest.param("itl.p99<60ms", (), marks=pytest.mark.slow),
        pytest.param("itl.mean<30ms", (), marks=pytest.mark.slow),
        pytest.param("itl.tm99<28ms", (), marks=pytest.mark.slow),
        pytest.param("tpot.p95<45ms", (), marks=pytest.mark.slow),
        ("ttft.p90<450ms", ()),
        pytest.param("first_answer.mean<260ms", (), marks=pytest.mark.slow),
        pytest.param("e2e.p50<2s", (), marks=pytest.mark.slow),
        pytest.param("e2e.p50<2s", SEGMENTS, marks=pytest.mark.slow),
        ("@acme:e2e.p50<2s", SEGMENTS),
    ],
)
def test_a_replica_is_rated_on_the_figure_of_its_target(cli, target, more):
    rate = rated(cli, target, *more)
    assert share_of_the_limit(cli, target, f"--rate {0.85 * rate}", *more) < 1
    assert share_of_the_limit(cli, target, f"--rate {1.25 * rate}", *more) > 1


@pytest.mark.slow
def test_a_replica_is_rated_on_whole_tasks(cli):
    target = "task.e2e.p50<5s"
    tasks = ("--turns", "2", "--think-time", "0")
    tasks_per_s = rated(cli, target, *tasks) / 2
    assert share_of_the_limit(cli, target, f"--rate {0.8 * tasks_per_s}", *tasks) < 1
    assert share_of_the_limit(cli, target, f"--rate {1.3 * tasks_per_s}", *tasks) > 1


@pytest.mark.slow
def test_a_replica_is_rated_on_goodput(cli):
    targets = ("--target", "goodput>97%")
    rate = rated(cli, "ttft.p50<600ms", *targets)
    line = f"predict twin.json {SHAPE} --warmup 100s --requests 6000 --seed 7 --target ttft.p50<600ms"
    below, above = (cli(f"{line} --rate {factor * rate}", *targets).at("targets.1.measured") for factor in (0.85, 1.25))
    assert below > 0.97 > above


@pytest.mark.slow
def test_replies_of_one_token_do_not_lower_tpot(cli):
    mixed = ("--segment", "yes-no share=60% output-tokens=1", "--segment", "chat share=40%")
    rate = rated(cli, "tpot.p50<30ms", *mixed)
    assert share_of_the_limit(cli, "tpot.p50<30ms", f"--rate {0.85 * rate}", *mixed) < 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["itl.p95<60ms", "tpot.mean<30ms"])
def test_default_slots_hold_the_target_in_overload(cli, target):
    write_test_twin(STALLING)
    run = cli(f"predict twin.json {SHAPE} --rate 10 --duration 600s --queue-size 5 --target {target}")
    metric, statistic = target.partition("<")[0].split(".")
    assert run.at("deployment.shed") > 1000
    assert run.at(f"latency_ms.{metric}.{statistic}") < run.at("targets.0.limit")


@pytest.mark.slow
def test_an_exported_autoscaler_holds_an_itl_target(cli, tmp_path):
    write_test_twin(STALLING)
    flags = f"{SHAPE} --rate 12 --duration 600s --autoscale reactive --target itl.p95<60ms"
    run = cli(f"predict twin.json {flags} --ray-serve {tmp_path}/ray.yaml")
    scaling = yaml.safe_load((tmp_path / "ray.yaml").read_text())["deployments"][0]["autoscaling_config"]
    assert run.at("latency_ms.itl.p95") < 60
    assert share_of_the_limit(cli, "itl.p95<60ms", f"--concurrency {round(scaling['target_ongoing_requests'])}") < 1
