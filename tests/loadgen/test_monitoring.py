"""Readings beside a run, and the disclosure. NVML and RAPL are stand-ins here: no test machine has either."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from tests.made_up import record, summary_of
from trilemma.loadgen.engine_metrics import UnreadableError
from trilemma.loadgen.monitoring import GpuGauge, ProcessGauge, RaplGauge
from trilemma.records.manifest import EXECUTOR_FACTS, Window
from trilemma.records.reading import Timeline

BURN = "import time\nwhile time.process_time() < 0.3: pass"


def test_a_scrape_lands_on_the_timeline_and_the_key_stays_at_home(serve, bench, cli, monkeypatch):
    def page(call):
        done = len(server.calls)
        queue = "vllm:request_queue_time_seconds"
        call.answer(200, f"{queue}_sum {7 + done / 4}\n{queue}_count {9 + done}\n".encode())

    server = serve()
    metrics = serve(models=page)
    monkeypatch.setenv("TRILEMMA_API_KEY", "secret-key")
    run = bench(server.url, f"--requests 8 --metrics {metrics.url}")
    assert run.at("server.time.queue") == {"total_s": 2, "mean_ms": 250}
    assert {(call.target, call.headers.get("authorization")) for call in metrics.gets} == {("/metrics", None)}
    assert "server_queue_s_total" in Path(run.at("run"), "timeline.jsonl").read_text()
    assert "queue 250 ms on average" in " ".join(cli(f"report {run.at('run')} --verbose").out.split())


def test_metrics_that_cannot_be_read_stop_a_run_only_before_it_starts(serve, bench):
    server = serve(models=lambda call: call.answer(503 if server.calls else 200, b"tgi_queue_size 1\n"))
    run = bench(server.url, f"--requests 1 --metrics {server.url}")
    assert run.code == 0
    assert "HTTP 503" in run.warnings["readings_missed"]
    assert "cannot scrape" in bench(server.url, f"--metrics {server.url}").err
    assert "none of the metrics" in bench(server.url, f"--metrics {serve().url}").err


def test_a_counter_that_starts_anew_still_rises_and_one_that_stops_is_unknown():
    timeline = Timeline({"n_total": [(0, 100), (1, 110), (2, 4), (3, 10)]})
    assert [timeline.increase("n_total", *span) for span in ((0, 3), (0.5, 1), (0, 5))] == [20, 5, None]


def test_resources_are_divided_by_what_the_window_delivered():
    points = {"process_cpu_s_total": 2, "gpu_energy_j_total": 300, "client_busy_s_total": 1.9, "client_core_s_total": 2}
    timeline = Timeline({name: [(t, 50 + rate * t) for t in range(-1, 12)] for name, rate in points.items()})
    fields = {"settings": {"process": "p", "url": "u"}, "unwatched": {"rapl": "no counters"}, "timeline": timeline}
    summary = summary_of([record(n, 50, ()) for n in range(100)], window=Window(duration_s=10), **fields)
    cpu = summary.resources.cpu_s
    resources = summary.resources
    assert (cpu.total, cpu.per_request, cpu.per_token, cpu.per_output_token) == pytest.approx((20, 0.2, 0.2 / 101, 0.2))
    assert (resources.gpu_energy_j.per_request, resources.gpu_s.total) == (30, None)
    assert (resources.cpu_energy_j.absent, [w.code for w in summary.warnings]) == ("no counters", ["client_busy"])


def test_a_childs_cpu_time_counts_once_whether_or_not_it_was_seen_alive():
    script = f"""
import subprocess, sys
for pause in ("", "print(flush=True); input()"):
    print(flush=True); input()
    subprocess.run([sys.executable, "-c", {BURN!r} + "\\n" + pause])
print(flush=True); input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        seen = []
        tree = ProcessGauge(str(parent.pid))
        for _ in range(4):
            parent.stdout.readline()
            seen.append(tree()["process_cpu_s_total"])
            parent.stdin.write(b"\n")
            parent.stdin.flush()
    assert [cpu_s - seen[0] for cpu_s in seen] == pytest.approx([0, 0.3, 0.6, 0.6], abs=0.12)
    with pytest.raises(UnreadableError, match="ended"):
        tree()


def test_rapl_counts_packages_across_a_wrap(tmp_path):
    for zone, name in {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "psys"}.items():
        (tmp_path / zone).mkdir()
        for file, text in {"name": name, "max_energy_range_uj": "10000000", "energy_uj": "9000000"}.items():
            (tmp_path / zone / file).write_text(text)
    rapl = RaplGauge(tmp_path)
    for counter in tmp_path.glob("*/energy_uj"):
        counter.write_text("2000000")
    assert rapl() == {"cpu_energy_j_total": 3}
    with pytest.raises(UnreadableError):
        RaplGauge(tmp_path / "none")


def test_only_the_gpus_that_a_process_is_on_are_read(monkeypatch):
    energy_mj = [0, 0]
    clock = [0.0]

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def handle(number):
        if number == 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return number

    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "570.1",
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetComputeRunningProcesses": lambda number: [SimpleNamespace(pid=40 + number)],
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=75),
        "nvmlDeviceGetTotalEnergyConsumption": energy_mj.__getitem__,
        "nvmlDeviceGetMemoryInfo": unsupported,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    monkeypatch.setattr("trilemma.loadgen.monitoring.monotonic", lambda: clock[0])
    gpus = GpuGauge(lambda: {41})
    gpus()
    energy_mj[:] = (9000, 500_000)
    clock[0] = 2.0
    assert gpus() == {"gpu_busy_s_total": 1.5, "gpu_energy_j_total": 500}
    assert gpus.facts() == {"accelerator": "1 x H100", "driver": "NVIDIA 570.1"}
    with pytest.raises(UnreadableError, match="--gpus"):
        GpuGauge(lambda: {1})()
    assert GpuGauge(set, [0]).facts()["accelerator"] == "1 x H100"
    with pytest.raises(UnreadableError, match="GPU 2 cannot be read"):
        GpuGauge(set, [1, 2])


def sglang(call):
    info = {"version": "0.5", "dtype": "auto", "quantization": "fp8", "max_running_requests": 64}
    pages = {"/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]}, "/get_server_info": info}
    call.answer(200 if call.target in pages else 404, pages.get(call.target, {}))


def test_the_disclosure_takes_the_servers_word_then_the_users_and_marks_the_rest(serve, bench, cli):
    Path("trilemma.toml").write_text('[executor]\nprecision = "BF16"\naccelerator = "1 x L4"\ndriver = "unknown"')
    run = bench(serve(models=sglang).url, "--requests 2")
    facts = {name: tuple(fact.values()) for name, fact in run.at("disclosure").items()}
    assert (facts["server"], facts["precision"]) == (("SGLang 0.5", "server"), ("fp8 (stated: BF16)", "server"))
    assert (facts["accelerator"], facts["driver"]) == (("1 x L4", "user"), ("not disclosed", "none"))
    of_the_engine = {"kv_cache", "kv_dtype", "prefix_caching", "context_length", "batch_limits"}
    of_the_run = {"model", "concurrency", "arrival", "percentiles", "warmup", "window"}
    assert {*of_the_run, *EXECUTOR_FACTS, *of_the_engine} == set(facts)
    assert (facts["prefix_caching"], facts["batch_limits"]) == (("unknown", "none"), ("64 sequences", "server"))
    assert cli(f"report {run.at('run')} --verbose").out.count("not disclosed") == 4


def test_strict_refuses_gaps_before_any_request(serve, bench, cli):
    server = serve(models=sglang)
    refused = bench(server.url, "--strict --executor-driver none")
    assert (refused.code, server.calls) == (2, [])
    assert "not disclosed: model_size, accelerator, runtime, framework." in refused.err
    stated = " ".join(f"--executor-{name.replace('_', '-')} x" for name in EXECUTOR_FACTS)
    assert bench(server.url, f"--requests 1 --strict {stated}").code == 0
    folder = bench(server.url).at("run")
    assert [cli(f"report {folder} --strict {flags}").code for flags in ("", stated)] == [2, 0]


@pytest.mark.parametrize(
    "page", [b"[" * 9999, b"null", json.dumps({"data": [{"id": "m", "owned_by": [1]}]}).encode()], ids=range(3)
)
def test_a_look_up_that_goes_wrong_stops_nothing(serve, bench, page):
    run = bench(serve(models=lambda call: call.answer(200, page)).url)
    assert (run.code, run.at("requests.sent"), run.at("disclosure.server.source")) == (0, 1, "none")


@pytest.mark.slow
def test_a_cold_start_probe_comes_alone_on_a_new_connection_after_its_idle_time(serve, bench):
    run = bench(serve().url, "--concurrency 2 --duration 300ms --cold-starts 2 --idle 300ms")
    *load, first, second = sorted(run.records, key=lambda record: record["start_s"])
    ends = [max(call["start_s"] + call["e2e_ms"] / 1000 for call in calls) for calls in (load, [first])]
    assert all(
        probe["start_s"] > end + 0.3 and probe["connect_ms"] for probe, end in zip((first, second), ends, strict=True)
    )
    assert (run.at("cold_starts.ok"), run.at("ending"), run.at("throughput.window_s")) == (2, "complete", 0.3)
    assert len({record["index"] for record in run.records}) == len(run.records)
