"""How a worker that is behind shares its time between sending and reading, on a virtual clock."""

import socket
import subprocess
import sys

import pytest

from trilemma.loadgen.messages import Assignment, WorkerSetup
from trilemma.loadgen.worker import LoadWorker
from trilemma.net.poller import MS
from trilemma.records.manifest import Window
from trilemma.workload.requests import PlannedRequest

SEND_NS = MS // 2


class SlowSender(LoadWorker):
    """Each send takes half a millisecond, and a request is due every two."""

    def __init__(self, channel):
        super().__init__(channel, portable=True)
        self.clock = 1
        self.origin = self.clock
        self._sending_ended_at = self.clock
        self.lags_ms = []
        self._handle_message(
            WorkerSetup(calls=None, window=Window(requests=5000), timeout_s=60, segments=[None], prompt_seed=1, salt="")
        )
        self._handle_message(Assignment([PlannedRequest(index, index * 0.002, 1, 1) for index in range(5000)]))

    def _build_payload(self, request, model_request):
        return None

    def _create_call(self, prepared):
        raise AssertionError

    def _send(self, due):
        self.lags_ms.append((self.clock - due.ready_ns) / MS)
        self.clock += SEND_NS

    def send_after_reading_for(self, milliseconds):
        """Returns how many milliseconds the sending took."""
        self.clock += milliseconds * MS
        began = self.clock
        self._send_due()
        return (self.clock - began) / MS


@pytest.fixture
def worker(monkeypatch):
    worker_end, coordinator_end = socket.socketpair()
    with worker_end, coordinator_end:
        worker = SlowSender(worker_end)
        monkeypatch.setattr("trilemma.loadgen.worker.perf_counter_ns", lambda: worker.clock)
        yield worker
        worker._poller.close()


def test_sends_keep_up_when_every_round_of_reads_is_long(worker):
    for _ in range(100):
        worker.send_after_reading_for(20)
    assert len(worker.lags_ms) > 1000
    assert max(worker.lags_ms[-500:]) <= 20


def test_after_one_pause_overdue_sends_do_not_keep_the_reads_waiting(worker):
    for _ in range(10):
        worker.send_after_reading_for(1)
    assert max(worker.send_after_reading_for(milliseconds) for milliseconds in (200, *[1] * 100)) <= 1.5
    assert worker.lags_ms[-1] <= 1


def test_a_worker_process_imports_no_heavy_library():
    code = "import sys, trilemma.loadgen.http_worker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "scipy", "rich", "jinja2", "psutil", "asyncio"} & set(modules)
