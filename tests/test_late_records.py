"""A request that the gateway read late must not open a second run for a period that has ended."""

from pathlib import Path

from tests.gateways import pool
from trilemma.gateway.observe.recorder import Recorder
from trilemma.jobs.serving.config import load
from trilemma.records.record import Record

HOUR_S = 3600.0
START_UNIX = 500_000 * HOUR_S


def test_a_request_that_arrived_in_a_run_that_has_ended_goes_into_the_next():
    Path("gateway.toml").write_text(pool("p", "http://127.0.0.1:1"))
    recorder = Recorder(load(Path("gateway.toml"), {}).setup, print, START_UNIX)

    def add(arrived_s):
        recorder.add(Record(index=0, start_s=0.0, e2e_ms=1.0), START_UNIX + arrived_s, None, b"", simulated=False)

    add(1)
    recorder.flush(START_UNIX + HOUR_S + 5, [])
    add(HOUR_S - 1)
    add(HOUR_S + 5)
    recorder.close(START_UNIX + HOUR_S + 10)
    runs = sorted(Path("runs/gateway").glob("*/requests.jsonl"))
    assert [len(file.read_text().splitlines()) for file in runs] == [1, 2]
