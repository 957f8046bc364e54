"""The command as a process: signals, dead workers, limits of the machine, and a terminal."""

import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds worker processes through /proc")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def written():
    path = Path("run/requests.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def workers_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_gone(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    return True


@contextlib.contextmanager
def benching(url, flags="--concurrency 4 --duration 60s", limit=None, **streams):
    line = f"bench {url} --model m --warmup 0 --out run --json --target e2e.p50<10s {flags}"
    with subprocess.Popen(
        [sys.executable, "-m", "trilemma", *line.split()],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        text=True,
        start_new_session=True,
        preexec_fn=limit and (lambda: resource.setrlimit(limit[0], (limit[1], limit[1]))),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def result_of(process):
    out, err = process.communicate(timeout=60)
    assert "Traceback" not in (err or "")
    return process.returncode, json.loads(out)


@pytest.fixture
def url(serve):
    return serve(lambda call: call.stream(gap=0.005)).url


@pytest.fixture
def hangups():
    """Under nohup a child would inherit that SIGHUP is ignored. A handler is not inherited."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
@pytest.mark.usefixtures("hangups")
@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(number, marks=pytest.mark.slow) for number in (signal.SIGTERM, signal.SIGHUP))],
)
def test_a_signal_keeps_and_reports_what_was_measured(url, number):
    with benching(url) as process:
        wait_until(lambda: written() >= 30)
        os.killpg(process.pid, number)
        code, summary = result_of(process)
    requests = summary["requests"]
    assert (code, summary["ending"], requests["failed"]) == (3, "interrupted", 0)
    assert requests["ok"] + requests["cancelled"] == written() >= 30


def test_a_killed_run_opens_and_leaves_no_worker_behind(url, cli):
    with benching(url) as process:
        wait_until(lambda: written() >= 30)
        [worker] = workers_of(process)
    wait_until(lambda: is_gone(worker))
    report = cli("report run --json")
    assert (report.code, report.at("ending"), report.at("requests.ok")) == (3, "unfinished", written())


@pytest.mark.slow
def test_a_dead_worker_ends_the_run_and_is_named(url):
    with benching(url, "--concurrency 4 --duration 60s --workers 2") as process:
        wait_until(lambda: written() >= 30)
        os.kill(workers_of(process)[0], signal.SIGKILL)
        code, summary = result_of(process)
    assert code == 3
    assert summary["ending"] == "worker_died"
    assert summary["requests"]["ok"] >= 30
    assert any("killed by signal 9" in warning["message"] for warning in summary["warnings"])


@pytest.mark.slow
def test_a_file_that_cannot_grow_keeps_its_whole_lines(url, cli):
    with benching(url, limit=(resource.RLIMIT_FSIZE, 30_000)) as process:
        code, summary = result_of(process)
    assert (code, summary["ending"], summary["requests"]["ok"]) == (3, "write_failed", written())
    assert written() > 30
    assert cli("report run --json").json == summary


@pytest.mark.slow
def test_a_full_stdout_is_named_and_the_run_is_kept(url):
    with Path("/dev/full").open("w") as full, benching(url, "--requests 3", stdout=full) as process:
        [line] = [line for line in process.communicate(timeout=60)[1].splitlines() if "can pass only" not in line]
    assert (process.returncode, written()) == (2, 3)
    assert "No space left" in line


@pytest.mark.slow
def test_running_out_of_files_is_the_generators_fault(serve):
    url = serve(lambda call: call.stream(gap=0.1)).url
    with benching(url, "--concurrency 100 --requests 100", limit=(resource.RLIMIT_NOFILE, 64)) as process:
        code, summary = result_of(process)
    assert (code, list(summary["requests"]["failures"]), summary["generator"]["saturated"]) == (3, ["generator"], True)


@pytest.mark.slow
def test_a_frozen_worker_gives_no_verdict(url):
    with benching(url, "--rate 100 --requests 300") as process:
        wait_until(lambda: written() >= 10)
        [worker] = workers_of(process)
        os.kill(worker, signal.SIGSTOP)
        time.sleep(1)
        os.kill(worker, signal.SIGCONT)
        code, summary = result_of(process)
    assert (code, summary["verdict"], summary["warnings"][0]["code"]) == (3, "undecided", "generator_saturated")
    assert summary["generator"]["send_lag_ms"]["max"] > 500


@pytest.mark.slow
def test_kernel_stamps_leave_the_readers_delay_out(serve):
    def script(call):
        wait_until(lambda: processes)
        [worker] = workers_of(processes[0])
        os.kill(worker, signal.SIGSTOP)
        call.stream()
        replied.append(time.time())
        time.sleep(1)
        os.kill(worker, signal.SIGCONT)

    replied = []
    processes = []
    with benching(serve(script).url, "--requests 1") as process:
        processes.append(process)
        _, summary = result_of(process)
    started = json.loads(Path("run/run.json").read_text())["started_unix"]
    assert started + summary["latency_ms"]["e2e"]["max"] / 1000 < replied[0] + 0.5


@pytest.mark.slow
def test_a_terminal_gets_a_live_view(url, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, child_terminal = pty.openpty()
    seen = b""
    with benching(url, "--duration 2s", stderr=child_terminal) as process:
        os.close(child_terminal)
        with contextlib.suppress(OSError):
            while data := os.read(terminal, 4096):
                seen += data
        assert result_of(process)[1]["requests"]["ok"] > 0
    os.close(terminal)
    assert seen.count(b"Measuring") > 1
    assert b"in flight" in seen
    assert seen.rindex(b"\x1b[?25h") > seen.rindex(b"\x1b[?25l")  # the cursor is back
