"""Which of a gateway's requests count against the service, and what a run with gaps can still say."""

import json
import random
import signal
from pathlib import Path

import pytest

from tests.assistants import bot
from tests.contract.test_stored_formats import SAMPLES
from tests.dispatchers import MIDNIGHT, URLS, load_setup
from tests.gateway.proxy.test_websocket import ask, heard, opened
from tests.gateways import HeldBackend, SpawnedGateway, pool, read_response, section, until
from tests.made_up import record, stored
from tests.servers import events_of
from trilemma.gateway.recorder import Recorder
from trilemma.records.manifest import GatewayInfo, RunEnding, SegmentEntry, Window
from trilemma.records.record import AssistantOutcome, Failure, Phase
from trilemma.records.storage import RunWriter
from trilemma.workload.trace_files import read_run_as_trace

TARGETS = ["ttft.p90<10s", "errors<10%", "shed<10%", "goodput>85%"]
PRICES = {"price_input": 1000, "price_output": 1000}


def unwrapped(report):
    return " ".join(report.out.split())


def verdicts(report):
    return {judgment["target"]: judgment["verdict"] for judgment in report.at("targets")}


def replying(call):
    if call.json.get("user") == "invalid":
        return call.answer(400, {"error": {"message": "no such role", "type": "invalid_request_error"}})
    return call.stream(events_of())


@pytest.mark.slow
def test_each_limit_of_a_tenant_and_its_invalid_requests_are_shown_apart(serve, gateway, cli):
    held = HeldBackend()
    instance = gateway(
        f"targets = {json.dumps([*TARGETS, '@tokens:errors<1%'])}\n",
        pool("p", serve(replying), models=["m", "large"], **PRICES),
        pool("slow", serve(held), models=["slow"], **PRICES),
        bot(),
        section("tenants.good"),
        section("tenants.rate", quota_requests="1/h"),
        section("tenants.tokens", quota_tokens="10/h"),
        section("tenants.once", max_in_flight=1),
        section("tenants.poor", budget="0.000001usd/day"),
    )
    assert {instance.chat("good").status for _ in range(50)} == {200}
    assert [instance.chat("good", user="invalid", model=model).status for model in ("m", "bot")] == [400, 400]
    assert [instance.chat("rate", model=model).status for model in ("m", "m", "bot")] == [200, 429, 429]
    with opened(instance, additional_headers={"x-api-key": instance.keys["rate"]}) as socket:
        ask(socket)
        assert heard(socket)[-1]["status"] == 429
    assert {instance.chat("tokens", model=model, max_tokens=500).code for model in ("m", "bot")} == {
        "larger_than_quota"
    }
    assert instance.chat("poor").code == "insufficient_quota"
    assert instance.chat("once").status == 200
    first = instance.open("once", model="slow")
    until(lambda: held.in_flight)
    assert instance.chat("once").status == 429
    held.release()
    assert read_response(first).status == 200

    until(lambda: instance.metric("requests_total", outcome="tenant_limit") == 7)
    assert instance.metric("requests_total", outcome="tenant_limit", tenant="rate") == 3
    status = instance.send("GET", "/status.json").json["scoreboard"]
    assert b"Over own limit" in instance.send("GET", "/status").body
    instance.stop()
    report = cli("report runs/gateway --json --html page.html")
    for summary in (status, report.json):
        requests = summary["requests"]
        assert [requests[key] for key in ("sent", "failed", "tenant_limited", "client_faults")] == [53, 0, 7, 2]
        limited = {name: tenant["tenant_limited"] for name, tenant in summary["tenants"].items()}
        assert limited == {"good": 0, "rate": 3, "tokens": 2, "once": 1, "poor": 1}
        assert summary["tenants"]["good"]["client_faults"] == 2
        assert [judgment["verdict"] for judgment in summary["targets"] if not judgment["segment"]] == ["pass"] * 4
        assert summary["tenants"]["tokens"]["verdict"] is None
        assert summary["segments"]["bot"]["verdict"] is None
    assert (
        "7 of 62 requests exceeded their tenant's own limit (3 of rate, 2 of tokens"
        in report.warnings["tenant_limited"]
    )
    assert "Not counted against the service" in Path("page.html").read_text()
    assert "7 over their tenant's own limit, 2 rejected as invalid" in unwrapped(cli("report runs/gateway --verbose"))
    assert len(read_run_as_trace(Path("runs/gateway"), 1).input_tokens) == 55


def test_the_limits_of_backends_and_pools_are_the_services_failures(serve, gateway, cli):
    throttling = serve(lambda call: call.answer(429, {"error": {"message": "This key may use 1 request"}}))
    instance = gateway(
        pool("throttling", throttling, models=["a"], **PRICES),
        pool("limited", serve(), models=["b"], quota_requests="1/h", **PRICES),
        section("tenants.t", budget="100usd/day", max_wait="0"),
    )
    assert [instance.chat("t", model=model).status for model in "abb"] == [429, 200, 429]
    instance.stop()
    requests = cli("report runs/gateway --json").at("requests")
    assert requests["failures"] == {"quota": 2}
    assert requests["tenant_limited"] == 0
    assert requests["client_faults"] == 0


def test_a_tenants_limit_is_a_failure_for_bench(serve, gateway, bench):
    instance = gateway(pool("p", serve()), section("tenants.t", quota_requests="1/h"))
    run = bench(instance.url, "--requests 3 --concurrency 1 --header", f"x-api-key: {instance.keys['t']}")
    assert run.at("requests.failures") == {"quota": 2}
    assert "tenant_limited" not in run.at("requests")


def gateway_run(name, records, *targets, start_s=0, duration_s=3600, **fields):
    fields |= {"gateway": GatewayInfo(), "started_unix": MIDNIGHT + start_s}
    return stored(f"runs/{name}", records, *targets, window=Window(duration_s=duration_s), **fields)


def test_a_stream_that_its_budget_ended_costs_money_and_fails_nothing(cli):
    records = [record(number, cost_usd=0.01) for number in range(100)]
    records += [record(number, 5000, cost_usd=0.01, error=Failure.TENANT_LIMIT) for number in range(100, 150)]
    gateway_run("a", records, "errors<=0", "ttft.max<1s", "goodput>=100%", "e2e.mean<1s", duration_s=30)
    report = cli("report runs --json")
    assert report.code == 0
    assert report.at("cost_usd.total") == pytest.approx(1.5)
    assert report.at("throughput.output_tokens.per_s") == pytest.approx(150 * 5 / 30)


def test_only_refusals_are_no_verdict_and_no_outage(cli):
    gateway_run("a", [record(0, None, (), error=Failure.TENANT_LIMIT)], "errors<1%")
    assert cli("report runs").code == 3


@pytest.mark.parametrize(("version", "missing"), [("1.0", None), ("1.1", 1)])
def test_a_killed_run_of_each_version_opens_with_its_gap_and_its_refusals(cli, version, missing):
    folder = SAMPLES / "gateway-v1-killed" / version
    for path in (folder, *folder.iterdir()):
        report = cli(f"report {path} --json")
        assert report.code == 0
        assert report.at("requests.ok") == 25
        assert report.at("tenants.b.tenant_limited") == 3
        assert [(gap["cause"], gap["missing"]) for gap in report.at("gaps")] == [("unfinished", missing)]


def test_a_pack_from_before_gaps_is_checked_by_its_own_rules(cli, monkeypatch):
    folder = SAMPLES / "gateway-v1-killed/1.0"
    with monkeypatch.context() as earlier:
        earlier.setattr("trilemma.report.evidence.EvidenceFile.gateway_rules", property(lambda _: 1, lambda *_: None))
        cli(f"report {folder} --evidence old")
    cli(f"report {folder} --evidence new")
    failures = [json.loads(Path(pack, "summary-1.json").read_text())["requests"]["failures"] for pack in ("old", "new")]
    assert failures == [{"quota": 3}, {}]
    assert [cli(f"verify {pack}").code for pack in ("old", "new")] == [0, 0]


class Traffic:
    """Plays requests through a real recorder on a virtual clock."""

    def __init__(self, *targets, start_s=0.0):
        records = section("records", rotate="10m")
        setup = load_setup(f"targets = {json.dumps(targets)}\n", pool("p", URLS[0], models=["m"]), records)
        self.log_lines = []
        self.recorder = Recorder(setup, self.log_lines.append, MIDNIGHT + start_s)
        self.now_s = start_s
        self.requests = []

    def send(self, start_s, end_s, per_s, seconds=lambda: 0.1, **fields):
        for number in range(round((end_s - start_s) * per_s)):
            self.requests.append((start_s + number / per_s, seconds(), fields))
        return self

    def run_until(self, until_s):
        self.requests.sort(key=lambda request: request[0] + request[1])
        while self.now_s < until_s:
            self.now_s += 1
            while self.requests and self.requests[0][0] + self.requests[0][1] <= self.now_s:
                arrived_s, seconds, fields = self.requests.pop(0)
                ended = record(0, seconds * 1000, (), segment="m", cost_usd=0.01, **fields)
                self.recorder.add(ended, MIDNIGHT + arrived_s, None, b"", simulated=False)
            still_open = [MIDNIGHT + request[0] for request in self.requests if request[0] <= self.now_s]
            self.recorder.flush(MIDNIGHT + self.now_s, still_open)
            self.recorder._job.result()
        return self

    def kill(self):
        self.recorder._thread.shutdown()
        for writer in self.recorder._folders._writers.values():
            writer._file.close()

    def stop(self):
        self.recorder.close(MIDNIGHT + self.now_s)


def spans(report):
    return [(gap["from_unix"] - MIDNIGHT, gap["to_unix"] - MIDNIGHT) for gap in report.at("gaps")]


def test_a_kill_leaves_a_gap_until_the_restart_and_rates_leave_it_out(cli):
    targets = (*TARGETS, "throughput.requests>1.5/s", "cost.month<60000usd")
    Traffic(*targets).send(0, 200, 2, lambda: 4).run_until(101).kill()
    Traffic(*targets, start_s=400).send(400, 600, 2, lambda: 4).run_until(604).stop()
    report = cli("report runs/gateway --json")
    assert verdicts(report) == dict.fromkeys(targets, "pass")
    assert spans(report) == [(94.5, 400)]  # the last checkpoint was at 98 s
    assert report.at("throughput.requests.per_s") == pytest.approx(2, rel=0.03)
    assert report.at("cost_usd.month") == pytest.approx(2 * 0.01 * 730 * 3600, rel=0.03)
    assert "00:01:34 to" in report.warnings["run_incomplete"]
    assert "00:06:40 UTC, which lacks at least 2 records" in unwrapped(cli("report runs/gateway"))


@pytest.mark.parametrize("seed", range(4))
def test_the_quick_requests_before_a_kill_cannot_pass_a_target_that_the_traffic_misses(cli, seed):
    draw = random.Random(seed)
    killed_s = draw.randrange(40, 100)
    Traffic("ttft.p80<1s").send(0, 100, 10, lambda: 60 if draw.random() < 0.3 else 0.1).run_until(killed_s).kill()
    for path in ("runs/gateway", *Path("runs/gateway").iterdir()):
        assert cli(f"report {path} --json").at("verdict") != "pass"


def test_failures_inside_a_gap_still_fail(cli):
    traffic = Traffic("errors<5%").send(0, 50, 4).send(50, 51, 1, lambda: 500)
    traffic.send(51, 80, 10, error=Failure.SHED).run_until(85).kill()
    assert cli("report runs/gateway").code == 1


def test_one_long_stream_takes_only_the_verdicts_that_it_could_change(cli):
    traffic = Traffic(*TARGETS, "e2e.max<5s", "ttft.p99.9<5s", "throughput.requests>1/s")
    traffic.send(0, 1, 1, lambda: 500).send(1, 100, 4).run_until(105).kill()
    found = verdicts(cli("report runs/gateway --json"))
    assert [target for target, verdict in found.items() if verdict == "pass"] == TARGETS
    assert "fail" not in found.values()


def test_open_requests_of_two_periods_are_counted_once(cli):
    traffic = Traffic(*TARGETS, start_s=550).send(550, 630, 2).send(590, 610, 1, lambda: 500)
    traffic.run_until(635).kill()
    report = cli("report runs/gateway --json")
    assert report.code == 0
    assert report.at("gaps.0.missing") == 20
    assert len(report.at("gaps")) == 1
    assert spans(report)[0][0] == pytest.approx(590)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), ValueError("a fault of ours")])
def test_lost_records_leave_a_gap_where_they_were_and_writing_goes_on(cli, monkeypatch, error):
    def fail(self, lines):
        raise error

    traffic = Traffic(*TARGETS, "cost.total<9usd").send(0, 300, 2).run_until(100)
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "append", fail)
        traffic.run_until(200)
    traffic.run_until(300).stop()
    report = cli("report runs/gateway --json")
    assert len(traffic.log_lines) == 1
    assert traffic.recorder.lost == 200
    assert report.at("gaps.0.missing") == 200
    assert spans(report) == [pytest.approx((100, 200), abs=1)]
    assert verdicts(report) == dict.fromkeys(TARGETS, "pass") | {"cost.total<9usd": "undecided"}
    assert report.at("throughput.requests.per_s") == pytest.approx(2, rel=0.02)
    assert cli("report runs/gateway --target errors<5%").code == 0


def test_a_torn_line_and_a_half_removed_run_spoil_no_folder(cli):
    for hour in range(3):
        gateway_run(hour, [record(number) for number in range(100)], *TARGETS, start_s=hour * 3600)
    Path("runs/0/requests.jsonl").unlink()
    torn = Path("runs/1/requests.jsonl")
    torn.write_bytes(torn.read_bytes()[:-30])
    report = cli("report runs --json")
    assert report.code == 0
    assert report.at("requests.ok") == 199
    assert spans(report) == [pytest.approx((3609.8, 7200), abs=0.1)]
    assert "at least 1 record" in report.warnings["records_missing"]


def test_an_unfinished_run_of_bench_still_cannot_pass(cli):
    stored("run", [record(number) for number in range(500)], "errors<5%", ending=RunEnding.UNFINISHED)
    report = cli("report run --json")
    assert report.code == 3
    assert "gaps" not in report.json


@pytest.mark.slow
def test_a_real_gateway_gets_a_verdict_while_it_runs_and_after_a_kill(serve, started, cli):
    held = HeldBackend()
    instance = started(
        SpawnedGateway(
            'targets = ["ttft.p50<10s"]\n' + pool("p", serve(), models=["m"]) + pool("q", serve(held), models=["h"])
        )
    )
    waiting = instance.open(model="h")
    until(lambda: held.in_flight)
    assert {instance.chat().status for _ in range(40)} == {200}
    status = instance.send("GET", "/status.json").json["scoreboard"]
    assert status["verdict"] == "pass"
    assert status["gaps"][0]["missing"] == 1
    (manifest,) = until(lambda: list(Path("runs/gateway").glob("*/run.json")))
    until(lambda: json.loads(manifest.read_text())["gateway"]["checkpoint"]["records"] == len(instance.records) == 40)
    instance.process.send_signal(signal.SIGKILL)
    instance.process.wait()
    waiting.close()
    report = cli("report runs/gateway --json")
    assert report.code == 0
    assert report.at("gaps.0.missing") == 1


@pytest.mark.slow
def test_the_status_page_passes_nothing_while_requests_are_stuck(serve, gateway):
    held = HeldBackend()
    server = serve(lambda call: held(call) if call.json.get("user") else call.stream(events_of()))
    instance = gateway('targets = ["ttft.p50<10s"]\n', pool("p", server))
    assert {instance.chat().status for _ in range(20)} == {200}
    waiting = [instance.open(user="stuck") for _ in range(5)]
    until(lambda: held.in_flight == 5)
    until(lambda: instance.send("GET", "/status.json").json["scoreboard"]["verdict"] == "undecided")
    held.release()
    assert {read_response(connection).status for connection in waiting} == {200}


def assistant_request(index, tenant):
    return record(index, segment="bot", tenant=tenant, request_id=tenant, outcome=AssistantOutcome.ANSWERED)


def call_of(index, tenant, input_tokens):
    usage = {"input_tokens": input_tokens, "output_tokens": 0}
    return record(index, segment="bot", tenant=tenant, request_id=tenant, phase=Phase.INNER, **usage)


def test_a_call_in_a_later_run_is_charged_to_its_own_request(cli):
    segments = [SegmentEntry(name="bot")]
    first = [assistant_request(0, "a"), call_of(1, "a", 1), assistant_request(2, "b"), call_of(3, "b", 20)]
    second = [call_of(0, "a", 300), assistant_request(1, "c"), call_of(2, "c", 4000), call_of(3, "b", 50_000)]
    gateway_run("1", first, segments=segments)
    gateway_run("2", second, segments=segments, start_s=3600)

    def tokens_billed(path):
        tenants = cli(f"report {path} --json --price-input 1000000 --price-output 0").at("tenants")
        return {name: tenant["bill_usd"]["total"] for name, tenant in tenants.items()}

    assert tokens_billed("runs") == {"a": 301, "b": 50_020, "c": 4000}
    assert tokens_billed("runs/2") == {"a": 0, "b": 0, "c": 4000}


def test_a_call_is_written_to_the_run_of_its_request():
    recorder = Traffic().recorder
    recorder.add(assistant_request(0, "a"), MIDNIGHT + 599, None, b"", simulated=False)
    recorder.add(call_of(0, "a", 1), MIDNIGHT + 601, None, b"", simulated=False, request_arrived_unix=MIDNIGHT + 599)
    recorder.close(MIDNIGHT + 602)
    (file,) = Path("runs/gateway").glob("*/requests.jsonl")
    assert [json.loads(line)["start_s"] for line in file.read_text().splitlines()] == [599, 601]
