"""Replicas are billed for the time that each was there, and their hours count against budgets."""

import json
from pathlib import Path

import pytest

from tests.dispatchers import MIDNIGHT, URLS, VirtualDispatcher, load_setup
from tests.gateways import pool, section, until
from tests.made_up import record
from trilemma.gateway.recorder import Recorder

TENANTS = section("tenants.a") + section("tenants.b")


def replicas(count, **settings):
    """Each costs a dollar a second."""
    return pool("gpu", *URLS[:count], price_replica_hour=3600, **settings)


def spent(rig, account):
    return rig.ledger.spent_usd(account)["day"]


def test_requests_divide_a_replicas_seconds_and_the_pool_pays_for_all_of_them():
    rig = VirtualDispatcher(replicas(1), TENANTS)
    rig.schedule(1, rig.send, "a", 4.0)
    rig.schedule(3, rig.send, "b", 6.0)
    rig.run_until(20)
    rig.dispatcher.replica_hours.bill()
    assert [spent(rig, name) for name in ("tenant:a", "tenant:b", "pool:gpu")] == pytest.approx([3, 5, 20])


def test_a_reload_starts_and_stops_a_replicas_hours_and_shares_stay_within_them():
    rig = VirtualDispatcher(replicas(1), TENANTS, true_slots=100)
    rig.schedule_load("a", 20, 0, 28)
    rig.schedule_load("b", 5, 0, 28)
    rig.schedule(10, rig.dispatcher.configure, load_setup(replicas(3), TENANTS))
    rig.schedule(15, rig.dispatcher.configure, load_setup(replicas(2), TENANTS))
    rig.run_until(30)
    rig.dispatcher.replica_hours.bill()
    assert spent(rig, "pool:gpu") == pytest.approx(10 + 3 * 5 + 2 * 15)
    assert 45 < spent(rig, "tenant:a") + spent(rig, "tenant:b") <= 55


def test_gateways_that_share_accounts_each_charge_their_part():
    rig = VirtualDispatcher(replicas(1), TENANTS)
    rig.ledger.gateways = 2
    rig.dispatcher.replica_hours.bill()
    rig.send("a", 4.0)
    rig.run_until(10)
    rig.dispatcher.replica_hours.bill()
    assert [spent(rig, "tenant:a"), spent(rig, "pool:gpu")] == pytest.approx([2, 5])


def test_a_tenants_budget_binds():
    rig = VirtualDispatcher(replicas(1), section("tenants.a", budget="30usd/day"))
    rig.schedule_load("a", 3, 0, 100)
    rig.run_until(110)
    assert spent(rig, "tenant:a") == pytest.approx(30, rel=0.05)
    assert all(request.problem for request in rig.list_requests(since=50))


def test_one_long_request_cannot_pass_a_tenants_budget():
    rig = VirtualDispatcher(replicas(1), section("tenants.a", budget="30usd/day"))
    request = rig.send("a", hold_s=300)
    rig.run_until(400)
    assert request.problem.code == "insufficient_quota"
    assert 30 <= spent(rig, "tenant:a") <= 31.5


def test_a_spend_cap_sends_requests_to_the_next_pool():
    rig = VirtualDispatcher(replicas(1, spend_cap="30usd/day"), pool("spare", URLS[5], rank=2))
    rig.schedule_load("", 1, 0, 60)
    rig.run_until(70)
    pools = {
        (request.arrived_s > 30, request.grant.backend[:3])
        for request in rig.list_requests()
        if abs(request.arrived_s - 30) > 2
    }
    assert pools == {(False, "gpu"), (True, "spa")}


def test_a_folder_bills_each_replica_for_its_time_even_in_hours_without_requests(cli):
    recorder = Recorder(load_setup(replicas(1)), print, MIDNIGHT)
    for minutes, count in ((45, 3), (90, 2), (150, 4)):
        recorder.replicas.note(load_setup(replicas(count)).pools, MIDNIGHT + minutes * 60)
    for minutes in (*range(60), *range(120, 180)):
        entry = record(0, cost_usd=0.0, replica_usd=7.0, segment="m")
        recorder.add(entry, MIDNIGHT + minutes * 60, None, b"", simulated=False)
    recorder.close(MIDNIGHT + 180 * 60)
    first = min(Path("runs/gateway").iterdir())
    assert cli(f"report {first} --json").at("cost_usd.total") == pytest.approx(60 * (45 + 3 * 15))
    assert cli("report runs/gateway --json").at("cost_usd.total") == pytest.approx(60 * (45 + 135 + 120 + 120))

    for file in Path("runs/gateway").glob("*/run.json"):  # as Trilemma 1.0 wrote it
        manifest = json.loads(file.read_text())
        del manifest["costs"]["replica_changes"]
        file.write_text(json.dumps(manifest))
    assert cli("report runs/gateway --json").at("cost_usd.total") == pytest.approx(60 * (2 * 90 + 180))


def test_a_running_gateway_keeps_shares_out_of_the_requests_cost(serve, gateway, cli):
    servers = [serve(), serve()]
    instance = gateway(pool("gpu", servers[0], price_replica_hour=3600), TENANTS)
    assert instance.chat("a").status == 200
    instance.reload(pool("gpu", *servers, price_replica_hour=3600) + TENANTS)
    assert instance.chat("a").status == 200
    until(lambda: instance.metric("requests_total") == 2)
    records = instance.stop()
    ledger = instance.supervisor.dispatcher.ledger
    assert [entry["cost_usd"] for entry in records] == [0, 0]
    assert sum(entry["replica_usd"] for entry in records) == pytest.approx(ledger.spent_usd("tenant:a")["month"])
    manifest = json.loads(max(Path("runs/gateway").glob("*/run.json")).read_text())
    assert [change["usd_an_hour"] for change in manifest["costs"]["replica_changes"]] == [{"gpu": 3600}, {"gpu": 7200}]
