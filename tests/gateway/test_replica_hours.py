"""Replicas are billed for the time that each was there, and their hours count against budgets."""

import json
from pathlib import Path

import pytest

from tests.desk import MIDNIGHT, URLS, Desk, setup_of
from tests.gateways import pool, section, until
from tests.made_up import record
from trilemma.gateway.recorder import Recorder

TENANTS = section("tenants.a") + section("tenants.b")


def replicas(count, **settings):
    """Each costs a dollar a second."""
    return pool("gpu", *URLS[:count], price_replica_hour=3600, **settings)


def spent(desk, account):
    return desk.ledger.spent_usd(account)["day"]


def test_requests_divide_a_replicas_seconds_and_the_pool_pays_for_all_of_them():
    desk = Desk(replicas(1), TENANTS)
    desk.at(1, desk.ask, "a", 4.0)
    desk.at(3, desk.ask, "b", 6.0)
    desk.run(20)
    desk.dispatcher.replica_hours.bill()
    assert [spent(desk, name) for name in ("tenant:a", "tenant:b", "pool:gpu")] == pytest.approx([3, 5, 20])


def test_a_reload_starts_and_stops_a_replicas_hours_and_shares_stay_within_them():
    desk = Desk(replicas(1), TENANTS, true_slots=100)
    desk.load("a", 20, 0, 28)
    desk.load("b", 5, 0, 28)
    desk.at(10, desk.dispatcher.configure, setup_of(replicas(3), TENANTS))
    desk.at(15, desk.dispatcher.configure, setup_of(replicas(2), TENANTS))
    desk.run(30)
    desk.dispatcher.replica_hours.bill()
    assert spent(desk, "pool:gpu") == pytest.approx(10 + 3 * 5 + 2 * 15)
    assert 45 < spent(desk, "tenant:a") + spent(desk, "tenant:b") <= 55


def test_gateways_that_share_accounts_each_charge_their_part():
    desk = Desk(replicas(1), TENANTS)
    desk.ledger.gateways = 2
    desk.dispatcher.replica_hours.bill()
    desk.ask("a", 4.0)
    desk.run(10)
    desk.dispatcher.replica_hours.bill()
    assert [spent(desk, "tenant:a"), spent(desk, "pool:gpu")] == pytest.approx([2, 5])


def test_a_tenants_budget_binds():
    desk = Desk(replicas(1), section("tenants.a", budget="30usd/day"))
    desk.load("a", 3, 0, 100)
    desk.run(110)
    assert spent(desk, "tenant:a") == pytest.approx(30, rel=0.05)
    assert all(request.problem for request in desk.of(since=50))


def test_one_long_request_cannot_pass_a_tenants_budget():
    desk = Desk(replicas(1), section("tenants.a", budget="30usd/day"))
    request = desk.ask("a", hold_s=300)
    desk.run(400)
    assert request.problem.code == "insufficient_quota"
    assert 30 <= spent(desk, "tenant:a") <= 31.5


def test_a_spend_cap_sends_requests_to_the_next_pool():
    desk = Desk(replicas(1, spend_cap="30usd/day"), pool("spare", URLS[5], rank=2))
    desk.load("", 1, 0, 60)
    desk.run(70)
    pools = {(request.at > 30, request.grant.backend[:3]) for request in desk.of() if abs(request.at - 30) > 2}
    assert pools == {(False, "gpu"), (True, "spa")}


def test_a_folder_bills_each_replica_for_its_time_even_in_hours_without_requests(cli):
    recorder = Recorder(setup_of(replicas(1)), print, MIDNIGHT)
    for minutes, count in ((45, 3), (90, 2), (150, 4)):
        recorder.replicas.note(setup_of(replicas(count)).pools, MIDNIGHT + minutes * 60)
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
    door = gateway(pool("gpu", servers[0], price_replica_hour=3600), TENANTS)
    assert door.chat("a").status == 200
    door.reload(pool("gpu", *servers, price_replica_hour=3600) + TENANTS)
    assert door.chat("a").status == 200
    until(lambda: door.metric("requests_total") == 2)
    records = door.stop()
    ledger = door.hub.dispatcher.ledger
    assert [entry["cost_usd"] for entry in records] == [0, 0]
    assert sum(entry["replica_usd"] for entry in records) == pytest.approx(ledger.spent_usd("tenant:a")["month"])
    manifest = json.loads(max(Path("runs/gateway").glob("*/run.json")).read_text())
    assert [change["usd_an_hour"] for change in manifest["costs"]["replica_changes"]] == [{"gpu": 3600}, {"gpu": 7200}]
