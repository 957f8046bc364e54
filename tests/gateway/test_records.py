"""What a gateway tells of itself, and the other commands on its runs."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import trilemma
from tests import virtual
from tests.contract.test_stored_formats import SAMPLES
from tests.dispatchers import MIDNIGHT, URLS, load_setup
from tests.gateways import CHAT, HeldBackend, pool, read_response, section, until
from tests.made_up import record
from tests.servers import events_of
from trilemma.errors import InputError
from trilemma.gateway.keys import hash_key, read_keys
from trilemma.gateway.recorder import Recorder
from trilemma.gateway.startup import load_gateway
from trilemma.policy.overload import DegradationStep, Rung
from trilemma.records.manifest import RouteEntry
from trilemma.records.record import Failure, Record
from trilemma.records.storage import RunWriter
from trilemma.workload.trace_files import read_run_as_trace

TRACE = "00-" + "ab" * 16 + "-" + "cd" * 8 + "-01"


@pytest.fixture
def busy(serve, gateway):
    """Tenant a has 40 cheap requests, and b has 20 expensive ones, one that is malformed and one that is shed."""
    held = HeldBackend()
    vectors = {"data": [{"embedding": [1.0]}], "usage": {"prompt_tokens": 1}}
    instance = gateway(
        'targets = ["ttft.p50<10s", "shed<50%", "@idle:errors<1%"]\n',
        pool("cheap", serve(), models=["m"], price_input=1, price_output=2),
        pool("expensive", serve(held), models={"<b>big": "x"}, slots=1, price_input=10, price_output=20),
        pool("vectors", serve(lambda call: call.answer(200, vectors)), models=["e"], price_input=0, price_output=0),
        section("tenants.a", budget="5usd/month") + section("tenants.b", max_wait="0") + section("tenants.idle"),
    )
    first = instance.open("b", model="<b>big")
    until(lambda: held.in_flight)
    assert (instance.chat("b", model="<b>big").status, instance.send("POST", CHAT, b"{", "b").status) == (503, 400)
    held.release()
    answers = [read_response(first), *(instance.chat("b", model="<b>big") for _ in range(19))]
    answers += [
        instance.send("POST", "/v1/embeddings", {"model": "e", "input": "x"}, "a"),
        *(instance.chat("a") for _ in range(40)),
    ]
    assert {answer.status for answer in answers} == {200}
    return instance


def test_report_judges_production_traffic(busy, cli):
    records = busy.stop()
    run = cli("report runs/gateway --json --html page.html --requests-csv all.csv")
    assert run.code == 0
    assert run.at("verdict") == "pass"
    assert run.at("requests.sent") == 62
    assert run.at("requests.failures") == {"shed": 1}
    assert run.at("cost_usd.total") == pytest.approx(sum(record.get("cost_usd", 0) for record in records))
    assert [run.at(f"tenants.{name}.bill_usd.total") for name in "ab"] == pytest.approx([40 * 13e-6, 20 * 13e-5])
    assert sorted(route["ok"] for route in run.at("routes").values()) == [1, 20, 40]
    assert "Production traffic" in Path("page.html").read_text()
    assert "<b>big" not in Path("page.html").read_text()
    assert "route" in Path("all.csv").read_text().splitlines()[0]
    again = cli("report runs/gateway --json --price-input 0 --price-output 1 --target shed<0.01%")
    assert again.at("cost_usd.total") == pytest.approx(180e-6)
    assert again.at("targets.0.cause") == "queueing"
    assert (cli("report runs/gateway --evidence pack").code, cli("verify pack").code) == (0, 0)
    assert len(list(trilemma.open_run("runs/gateway").records())) == len(records) == 63
    assert "Tenant" in cli("report runs/gateway").out


@pytest.mark.slow
def test_the_status_page_and_the_metrics_agree_with_the_records(busy):
    status = busy.send("GET", "/status.json").json
    page = busy.send("GET", "/status")
    window_s = status["scoreboard"]["throughput"]["window_s"]
    tenant = status["tenants"]["a"]
    assert status["scoreboard"]["verdict"] == "pass"
    assert status["scoreboard"]["requests"]["ok"] == 61
    assert tenant["projected_month_usd"] == pytest.approx(40 * 13e-6 / window_s * 730 * 3600, rel=0.01)
    assert tenant["spent_usd"]["month"] == 0.00052
    assert tenant["budget_usd"] == {"month": 5}
    assert status["tenants"]["idle"]["projected_month_usd"] == 0
    assert b"Run rate" in page.body
    assert b"<b>big" not in page.body
    assert page.headers["refresh"] == "15"
    assert busy.metric("requests_total", outcome="ok") == 61
    assert busy.metric("tokens_total", kind="output") == 180
    assert busy.metric("ttft_seconds_count") == 60
    assert busy.metric("desired_replicas", pool="expensive") == 1
    assert busy.metric("cost_usd_total", tenant="b") == pytest.approx(20 * 13e-5)


@pytest.mark.slow
def test_an_unknown_price_is_not_zero_and_made_up_models_are_bounded(serve, gateway, cli):
    instance = gateway(pool("p", serve()))
    assert instance.send("GET", "/status.json").json["scoreboard"] is None
    assert {instance.chat(model=f"m{number}").status for number in range(70)} == {200}
    anyone = instance.send("GET", "/status.json").json["tenants"][""]
    assert anyone["projected_month_usd"] is None
    assert anyone["spent_usd"] == {"day": None, "month": None}
    instance.stop()
    run = cli("report runs/gateway --json")
    assert run.at("cost_usd.total") is None
    assert len(run.at("segments")) == 65
    assert run.at("segments")["(other)"]["requests"]["ok"] == 6


def test_spans_reach_a_collector_and_explain(serve, gateway, cli):
    collector = serve(lambda call: call.answer(200, b""))
    bad = serve(lambda call: call.answer(500, {}))
    good = serve()
    tracing = section("tracing", url=collector.url, record=True, headers={"x-team": "a"})
    instance = gateway(pool("a", bad), pool("b", good, rank=2, price_input=1, price_output=2), tracing)
    answer = instance.chat(headers={"traceparent": TRACE})
    instance.chat(headers={"traceparent": TRACE[:-1] + "0"})
    instance.stop()
    (call,) = collector.calls
    spans = ExportTraceServiceRequest.FromString(call.body).resource_spans[0].scope_spans[0].spans
    assert [(span.name, span.status.code) for span in spans] == [
        ("gateway chat", 0),
        ("admission", 0),
        ("chat m", 2),
        ("admission", 0),
        ("chat m", 0),
    ]
    assert spans[0].parent_span_id.hex() == "cd" * 8
    assert spans[0].span_id.hex() == answer.headers["x-request-id"]
    assert good.calls[0].headers["traceparent"] == f"00-{'ab' * 16}-{spans[-1].span_id.hex()}-01"
    assert call.target == "/v1/traces"
    assert call.headers["x-team"] == "a"
    assert b"hi" not in call.body
    explained = cli("explain runs/gateway --json")
    assert explained.at("traces") == 1
    assert "admission" in explained.out


def start_recorder(**records):
    """Returns a recorder with these keys of [records], and the list of lines that it logs."""
    log_lines = []
    setup = load_setup(pool("p", URLS[0], models=["m"]), section("records", **records))
    return Recorder(setup, log_lines.append, MIDNIGHT), log_lines


def add(recorder, arrived_s, e2e_ms=1.0):
    recorder.add(record(0, e2e_ms=e2e_ms, segment="m"), MIDNIGHT + arrived_s, None, b"", simulated=False)


def flush(recorder, now_s, *open_s):
    recorder.flush(MIDNIGHT + now_s, [MIDNIGHT + arrived_s for arrived_s in open_s])
    recorder._job.result()
    return {
        manifest.parent.name[-8:]: json.loads(manifest.read_text())["ending"]
        for manifest in Path("runs/gateway").glob("*/run.json")
    }


def test_runs_rotate_once_their_requests_have_ended_and_old_ones_go(cli):
    recorder, _ = start_recorder(rotate="1m", keep="3m")
    add(recorder, 10)
    add(recorder, 70)
    assert flush(recorder, 80, 59) == {"00-00-00": "unfinished", "00-01-00": "unfinished"}
    add(recorder, 59, 30_000)
    assert flush(recorder, 90) == {"00-00-00": "complete", "00-01-00": "unfinished"}
    add(recorder, 250)
    assert flush(recorder, 250) == {"00-00-00": "complete", "00-01-00": "complete", "00-04-00": "unfinished"}
    whole = cli("report runs/gateway --json")
    assert whole.at("requests.ok") == 4
    assert whole.at("throughput.window_s") == pytest.approx(250, abs=0.01)
    assert sum(len(series["runs"]) for series in cli("history runs/gateway --json").at("series")) == 3
    assert flush(recorder, 400).keys() == {"00-01-00", "00-04-00"}
    recorder.close(MIDNIGHT + 400)


def test_a_request_that_arrived_in_a_run_that_has_ended_goes_into_the_next():
    recorder, _ = start_recorder()
    add(recorder, 1)
    flush(recorder, 3605)
    add(recorder, 3599)
    add(recorder, 3605)
    recorder.close(MIDNIGHT + 3610)
    runs = sorted(Path("runs/gateway").glob("*/requests.jsonl"))
    assert [len(file.read_text().splitlines()) for file in runs] == [1, 2]


def test_a_full_disk_loses_records_and_says_so(cli, monkeypatch):
    def full(self, lines):
        raise OSError(28, "No space left on device")

    recorder, log_lines = start_recorder()
    for second in range(4):
        with monkeypatch.context() as patch:
            if second in (1, 2):
                patch.setattr(RunWriter, "append", full)
            add(recorder, second)
            flush(recorder, second)
    recorder.close(MIDNIGHT + 5)
    run = cli("report runs/gateway --json")
    assert len(log_lines) == 1
    assert recorder.lost == 2
    assert run.at("requests.ok") == 2
    assert "2 records" in run.warnings["run_incomplete"]


@pytest.mark.slow
def test_fit_and_size_work_on_each_backends_traffic(cli):
    recorder, _ = start_recorder()
    for name, step_ms in (("fast", 5), ("slow", 20)):
        load = {"stages": "3..25 for 60s", "warmup": 0, "input_tokens": "lognormal:500:500", "output_tokens": "10..200"}
        table = virtual.scenario(virtual.bare(step_ms=step_ms, prefill_ms=0.02), **load).run()[1]
        route = RouteEntry(pool=name, backend=f"{name}@h", model="m", url="http://h")
        for row in range(len(table)):
            fields = {
                key: float(table[key][row]) for key in ("start_s", "ttft_ms", "e2e_ms", "input_tokens", "output_tokens")
            }
            gaps = table.gaps_of(table["index"] == table["index"][row]).astype(int).tolist()
            waited = {"held_ms": 300, "ttft_ms": fields["ttft_ms"] + 300, "e2e_ms": fields["e2e_ms"] + 300}
            finished = msgspec.convert(fields | waited | {"index": 0, "gaps_us": gaps}, Record, strict=False)
            finished.segment = "m"
            finished.route = f"{name}@h m"
            recorder.add(finished, MIDNIGHT + fields["start_s"], route, b"", simulated=True)
    recorder.add(
        Record(index=0, start_s=0, e2e_ms=1, error=Failure.SHED, segment="m"), MIDNIGHT, None, b"", simulated=True
    )
    recorder.close(MIDNIGHT + 70)
    assert "name one with --route" in cli("fit runs/gateway").err
    for name, step_ms in (("fast", 5), ("slow", 20)):
        assert cli(f"fit runs/gateway --route {name} --json").code == 0
        alone = cli("predict twin.json --concurrency 1 --requests 20 --input-tokens 500 --output-tokens 50 --json")
        assert alone.at("latency_ms.tpot.mean") == pytest.approx(step_ms, rel=0.1)
        assert alone.at("latency_ms.ttft.mean") < 60
    sized = cli("size twin.json --trace runs/gateway --target ttft.p95<1s --json")
    assert sized.at("replicas.needed") >= 1
    assert "1 request failed or came back degraded" in sized.err


def test_degraded_replies_are_named_and_do_not_shrink_a_trace(serve, gateway, bench, cli):
    server = serve(lambda call: call.stream(events_of(call.json["max_tokens"])))
    instance = gateway(pool("p", server), section("tenants.rich"))
    assert instance.chat("rich", max_tokens=50).status == 200
    pressure = instance.supervisor.dispatcher.pressure
    pressure.update = lambda *_: []  # or the calm would end the step
    (ladder,) = pressure.ladders.values()
    ladder.active = (Rung(DegradationStep.CAP_OUTPUT, 2),)
    run = bench(instance.url, "--requests 3 --output-tokens 50 --header", f"x-api-key: {instance.keys['rich']}")
    assert "3 of 3 replies were degraded" in run.warnings["degraded"]
    assert "output_length" not in run.warnings
    instance.stop()
    report = cli("report runs/gateway --json --target degraded<=0")
    assert report.code == 1
    assert "3 of 4" in report.warnings["degraded"]
    assert read_run_as_trace(Path("runs/gateway"), 1).output_tokens.tolist() == [50] * 4


def test_slots_come_from_a_sweep(cli):
    sweep = cli(f"report {SAMPLES / 'sweep-v1'} --json")
    (configured,) = load_setup(pool("p", URLS[0], sweep=str(SAMPLES / "sweep-v1"))).pools
    assert sweep.at("saturation.concurrency") / 2 <= configured.slots <= sweep.at("saturation.concurrency")


def test_a_version_1_gateway_opens_whole(cli, monkeypatch):
    shutil.copytree(SAMPLES / "gateway-v1", "g")
    setup = load_gateway(Path("g/gateway.toml"), {}).setup
    assert [configured.name for configured in setup.pools] == ["main", "spill"]
    assert setup.tenants["search"].limits.budgets == {"month": 500}
    tenant_by_hash = {key.sha256: key.tenant for key in read_keys(Path(setup.keys))}
    assert tenant_by_hash[hash_key(b"tri-00000000-a-sample")] == "search"
    run = cli("report g/runs/gateway --json")
    assert run.at("tenants.search.bill_usd.total") == pytest.approx(0.000258)
    assert run.at("requests.ok") == 6
    assert len(run.at("routes")) == 1
    assert cli("explain g/runs/gateway --json").at("traces") == 6


def test_a_comparison_with_a_gateways_run_names_its_traffic_and_no_unknown_setting(serve, gateway, bench, cli):
    instance = gateway(pool("p", serve()))
    run = bench(instance.url, "--requests 25 --concurrency 2").json["run"]
    instance.stop()
    found = {
        difference["name"]: difference
        for difference in cli(f"compare {run} runs/gateway --json").at("comparisons.0.differences")
    }
    assert found["traffic"]["second"].endswith("7 tokens in and 3 out")
    assert not {"concurrency", "input_tokens", "timeout_s"} & set(found)


@pytest.mark.parametrize("flags", ["", "--host 0.0.0.0 --allow-open"])
def test_it_will_not_relay_to_itself(cli, flags):
    refused = cli(f"serve --upstream http://localhost:8080 --check {flags}")
    assert refused.code == 2
    assert "own address" in refused.err


def test_an_unfinished_sweep_gives_no_slots():
    file = Path(shutil.copytree(SAMPLES / "sweep-v1", "sweep"), "sweep.json").absolute()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"ending": "interrupted"}))
    with pytest.raises(InputError, match="did not finish"):
        load_setup(pool("p", URLS[0], sweep=str(file.parent)))
