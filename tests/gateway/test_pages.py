"""A gateway's own pages and its disk, with many tenants and with faults, and the room that reading its runs takes."""

import asyncio
import itertools
import random
import threading
from pathlib import Path

import msgspec
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.dispatchers import MIDNIGHT
from tests.gateway.test_records import add, start_recorder
from tests.gateways import SpawnedGateway, pool, section, until
from tests.made_up import record
from trilemma.gateway.keys import revoke_key
from trilemma.gateway.metrics import (
    SLICE_S,
    GatewayMetrics,
    GatewayStatus,
    SharedResult,
    StatusSnapshot,
    TenantStatus,
)
from trilemma.gateway.recorder import Recorder
from trilemma.gateway.status_page import build_status_pages
from trilemma.records.reading import read_tables
from trilemma.records.record import Failure
from trilemma.records.storage import RunWriter
from trilemma.records.table import _GrowingArray


def page_of(names):
    """Gives the parts of a scrape, and how often the event loop ran while it was written."""
    metrics = GatewayMetrics()
    for name in names:
        metrics.add(record(0, tenant=name, segment=name, cost_usd=0.25, degraded="cap-output"), "p")
        metrics.add(record(0, None, (), tenant=name, segment=name, error=Failure.TENANT_LIMIT), "")
    tenant = TenantStatus(in_flight=1, waiting=0, spent_usd={"day": 0.5, "month": None}, budget_usd={}, reserved_usd=0)
    live = GatewayStatus(ready=True, open=0, waiting=0, tenants={}, pools={}, ladders={})

    async def scrape():
        page = asyncio.create_task(metrics.render(live, ((name, tenant) for name in names)))
        turns = 0
        while not page.done():
            await asyncio.sleep(0)
            turns += 1
        return page.result(), turns

    return asyncio.run(scrape())


def test_a_scrape_is_what_the_client_library_would_write():
    names = ["plain", 'quo"te', "back\\slash", "two\nlines", "{a},b=é"]
    parts, _ = page_of(names)
    page = b"".join(parts[:-1])
    families = list(text_string_to_metric_families(page.decode()))

    class Parsed:
        def collect(self):
            return families

    assert generate_latest(Parsed()) == page
    (ttft,) = (family for family in families if family.name == "trilemma_ttft_seconds")
    for name in names:
        samples = [sample for sample in ttft.samples if sample.labels["tenant"] == name]
        assert [sample.value for sample in samples] == [0] * 5 + [1] * 15 + [1, 0.1]


def test_a_scrape_gives_way_after_a_bounded_number_of_series(monkeypatch):
    """Each series takes a tenth of a slice on this clock."""
    ticks = itertools.count()
    monkeypatch.setattr("trilemma.gateway.metrics.perf_counter", lambda: next(ticks) * SLICE_S / 10)
    parts, turns = page_of([f"t{number}" for number in range(300)])
    assert max(part.count(b"\n") for part in parts) <= 11 * 22
    assert turns >= len(parts) - 2 > 300


def test_askers_share_a_result_that_is_no_older_than_their_question():
    async def ask_in_two_waves():
        numbers = itertools.count(1)

        async def make():
            number = next(numbers)
            await asyncio.sleep(0)
            if number == 2:
                raise ValueError("a fault")
            return number

        shared = SharedResult(make)
        first = await asyncio.gather(*(shared.get() for _ in range(4)), return_exceptions=True)
        return [*first, await shared.get()]

    first, failed, *others = asyncio.run(ask_in_two_waves())
    assert first == 1
    assert type(failed) is ValueError
    assert others == [3, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_pages_of_many_tenants_arrive_whole(serve, started, workers):
    idle = "".join(f'[tenants."idle-{number}"]\n' for number in range(3000))
    settings = section("server", workers=workers) + pool("p", serve(), price_input=1, price_output=1)
    instance = started(SpawnedGateway(settings + idle + section("tenants.busy")))
    assert instance.chat("busy").status == 200
    connection = instance.begin("HEAD", "/metrics")
    assert connection.getresponse().read() == b""
    connection.request("GET", "/metrics")
    assert connection.getresponse().read().count(b"\ntrilemma_in_flight{") == 3001
    connection.close()
    tenants = instance.send("GET", "/status.json").json["tenants"]
    assert len(tenants) == 3001
    assert tenants["busy"]["projected_month_usd"] > 0


def test_the_status_projects_a_month_for_tenants_that_it_does_not_detail():
    recorder, _ = start_recorder()
    tenants = {}
    spent = {"day": 0.0, "month": 0.0}
    for number in range(250):
        ended = record(0, segment="m", tenant=f"t{number}", cost_usd=number / 100)
        recorder.add(ended, MIDNIGHT + number / 10, None, b"", simulated=False)
        tenants[ended.tenant] = TenantStatus(in_flight=0, waiting=0, spent_usd=spent, budget_usd={}, reserved_usd=0)
    live = GatewayStatus(ready=True, open=0, waiting=0, tenants=tenants, pools={}, ladders={})
    manifest, blocks = recorder.recent_run(MIDNIGHT + 36)
    manifest.targets = ["@t249:errors<1%"]
    html, document = build_status_pages(StatusSnapshot(live, manifest, blocks, []))
    status = msgspec.json.decode(document)
    assert b"the busiest 200 of 250" in html
    assert len(status["scoreboard"]["tenants"]) == 201
    projected = [tenant["projected_month_usd"] for tenant in status["tenants"].values()]
    assert projected == pytest.approx([number * 730 for number in range(250)], rel=1e-4)


def test_a_hung_disk_holds_up_no_flush_and_loses_only_what_passes_the_limit(monkeypatch, cli):
    released = threading.Event()
    append = RunWriter.append

    def hang(writer, lines):
        assert released.wait(20)
        append(writer, lines)

    monkeypatch.setattr(RunWriter, "append", hang)
    monkeypatch.setattr("trilemma.gateway.recorder.MAX_UNWRITTEN_BYTES", 20_000)
    recorder, _ = start_recorder()
    for second in range(100):
        add(recorder, second)
        recorder.flush(MIDNIGHT + second + 0.5, [])
    released.set()
    recorder.close(MIDNIGHT + 100)
    report = cli("report runs/gateway --json")
    assert 50 < recorder.lost == report.at("gaps.0.missing") == 100 - report.at("requests.ok") < 90


def test_a_flush_that_keeps_failing_does_not_stop_a_revocation(serve, gateway, monkeypatch):
    def fail(*_):
        raise ValueError("a fault of ours")

    monkeypatch.setattr(Recorder, "flush", fail)
    instance = gateway(pool("p", serve()), section("tenants.a"))
    assert instance.chat("a").status == 200
    revoke_key(Path("gateway-keys.json"), instance.keys["a"])
    until(lambda: instance.chat("a").status == 401)
    monkeypatch.setattr(Recorder, "flush", lambda *_: None)
    assert {str(fault["exception"]) for fault in instance._loop_errors} == {"a fault of ours"}
    instance._loop.call_soon_threadsafe(instance._loop_errors.clear)


@pytest.mark.parametrize("seed", range(5))
def test_the_room_taken_for_several_files_stays_in_proportion_to_their_records(monkeypatch, seed):
    draw = random.Random(seed)
    files = []
    for number in range(8):
        gaps_us = (10_000,) * draw.choice([0, 50, 400])
        records = [record(index, gaps_us=gaps_us) for index in range(draw.choice([0, 1, 40, 600]))]
        files.append((Path(f"{number}.jsonl"), number * 100.0))
        files[-1][0].write_bytes(msgspec.json.Encoder().encode_lines(records))
    rooms = []
    extend = _GrowingArray.extend

    def noting(growing, values, share_done):
        extend(growing, values, share_done)
        rooms.append(growing._buffer.nbytes)

    monkeypatch.setattr(_GrowingArray, "extend", noting)
    monkeypatch.setattr("trilemma.records.reading._BLOCK_BYTES", 4000)
    read = read_tables(files)
    assert len(read) == sum(file.read_bytes().count(b"\n") for file, _ in files)
    assert max(rooms) < 1.5 * sum(file.stat().st_size for file, _ in files)
