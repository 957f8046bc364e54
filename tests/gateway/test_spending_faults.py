"""Spending survives restarts, kills, failing disks and a failing Valkey, in any order. The clock is virtual."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
import valkey

from tests.gateway.spending_faults import END_OF_A_DAY, END_OF_A_MONTH, FaultInjector, SpendingWorld
from tests.gateways import ValkeyServer
from trilemma.gateway.settings import ValkeySettings
from trilemma.policy.limits import Limits, periods_at

SAMPLES = Path(__file__).parents[1] / "samples"
SEEDS = range(int(os.environ.get("SPENDING_SEEDS", "12")))
FIVE_A_DAY = {"tenant:a": Limits(budgets={"day": 5.0})}


@pytest.fixture(scope="module")
def client(request):
    if not ValkeyServer.PROGRAM.exists() and not request.config.getoption("--all"):
        pytest.skip("Valkey is not installed; `make engines` installs it")
    server = ValkeyServer()
    with valkey.Valkey(port=server.port) as connected:
        yield connected
    server.stop()


def simulate(client, seed, *, destroys_disks=False):
    """Checks every gateway's figures against the backends' count, and returns the world."""
    start_times_unix = [END_OF_A_MONTH + 1000, END_OF_A_DAY - 25, END_OF_A_MONTH - 15]
    starts_unix = start_times_unix[seed % 3]

    async def scenario(world):
        await FaultInjector(world, destroys_disks=destroys_disks).run(seconds=40)
        assert_recorded(world)
        for gateway in world.gateways:
            await gateway.kill()
        if client is not None:
            client.flushall()
        for gateway in world.gateways:  # each one's file alone holds everything
            world.is_valkey_up = False
            await gateway.start()
        assert_recorded(world)

    def assert_recorded(world):
        for account in world.accounts:
            for period, span in periods_at(world.unix()).items():
                key = (account, span.label)
                expected = world.billed[key] - world.in_flight_at_a_kill[key]
                may_lose = world.on_a_broken_disk[key] if destroys_disks else 0.0
                for gateway in world.gateways:
                    recorded = gateway.ledger.spent_usd(account)[period]
                    assert expected - may_lose - 1e-7 <= recorded <= expected + 1e-7, (key, world.faults)

    world = SpendingWorld(f"seed-{seed}", client, seed=seed, starts_unix=starts_unix)
    world.run(scenario)
    assert world.billed
    return world


@pytest.mark.parametrize("seed", SEEDS)
def test_one_gateway_records_what_the_backends_billed(seed):
    simulate(None, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_gateways_that_share_valkey_record_what_the_backends_billed(client, seed):
    simulate(client, seed)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_ending_on_a_broken_disk_loses_at_most_what_was_spent_on_it(client, seed):
    simulate(client, seed + 10**6, destroys_disks=True)


async def start_two(world):
    gateways = [world.add_gateway(), world.add_gateway()]
    for gateway in gateways:
        await gateway.start()
    await asyncio.sleep(1)
    return gateways


async def spend(gateway, most_usd=100.0):
    """Sends requests of five cents until one is refused, and returns what was served."""
    served = 0
    while served < round(most_usd / 0.05) and await gateway.send("tenant:a", 0.05, 0.01):
        served += 1
    return round(served * 0.05, 2)


def shown(gateway):
    return round(gateway.ledger.spent_usd("tenant:a")["day"], 6)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_restart_during_an_outage_gives_no_new_share(client, end):
    async def scenario(world):
        one, two = await start_two(world)
        await spend(two, 1.0)
        await asyncio.sleep(1)
        world.is_valkey_up = False
        served = [await spend(one, 1.5)]
        for _ in range(2):
            await getattr(one, end)()
            await one.start()
            served.append(await spend(one))
        served.append(await spend(two))
        assert served == [1.5, 0.5, 0.0, 2.0]
        client.flushall()
        world.is_valkey_up = True
        await asyncio.sleep(4)
        assert shown(one) == 5.0
        assert shown(two) == 5.0
        assert await spend(one) == 0.0

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_the_first_to_return_after_an_outage_leaves_the_others_their_shares(client):
    async def scenario(world):
        one, two = await start_two(world)
        world.is_valkey_up = False
        assert await spend(one) == 2.5
        assert await spend(two) == 2.5
        two.link.is_cut = True
        world.is_valkey_up = True
        await asyncio.sleep(1)
        assert one.ledger.is_up
        assert await spend(one) == 0.0

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_the_rest_of_a_share_can_be_spent_while_the_others_report(client):
    async def scenario(world):
        one, two = await start_two(world)
        world.is_valkey_up = False
        await spend(one, 2.0)
        await spend(two, 2.0)
        world.is_valkey_up = True
        await asyncio.sleep(1.2)
        assert shown(one) == 4.0
        assert one.ledger.sharers == 2
        assert await spend(one) == 0.5

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_a_share_is_never_larger_than_the_settings_allow(client):
    async def scenario(world):
        world.sharing = ValkeySettings(url=world.sharing.url, gateways=2)
        one, two = await start_two(world)
        await two.stop()
        await asyncio.sleep(1)
        world.is_valkey_up = False
        await two.start()
        assert await spend(one) == 2.5
        assert await spend(two) == 2.5

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_midnight_during_an_outage_brings_a_whole_new_share(client):
    async def scenario(world):
        one, _ = await start_two(world)
        world.is_valkey_up = False
        assert await spend(one) == 2.5
        await asyncio.sleep(20)
        assert await spend(one) == 2.5

    SpendingWorld(".", client, starts_unix=END_OF_A_DAY - 20, accounts=FIVE_A_DAY).run(scenario)


def test_a_gateway_restores_the_spending_of_one_that_is_gone_for_good(client):
    async def scenario(world):
        one, two = await start_two(world)
        await spend(two, 1.0)
        await asyncio.sleep(1)
        world.replicate()
        await spend(two, 2.0)
        await two.stop()
        await asyncio.sleep(1)
        await one.stop()
        world.fail_over()
        await one.start()
        newcomer = world.add_gateway()
        await newcomer.start()
        assert shown(newcomer) == 3.0
        assert await spend(newcomer) == 2.0

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_a_failover_is_noticed_even_where_the_sums_agree(client):
    async def scenario(world):
        one, two = await start_two(world)
        world.replicate()
        await spend(two, 1.0)
        await two.stop()
        await asyncio.sleep(1)
        one.link.is_cut = True
        world.fail_over()
        newcomer = world.add_gateway()
        await newcomer.start()
        await spend(newcomer, 1.0)
        await newcomer.stop()
        one.link.is_cut = False
        await asyncio.sleep(3)
        assert shown(one) == 2.0

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_a_copied_folder_makes_another_gateway_and_counts_nothing_twice(client):
    async def scenario(world):
        original = world.add_gateway()
        world.is_valkey_up = False
        await original.start()
        await spend(original, 1.0)
        copy = world.add_gateway(copy_of=original)
        await copy.start()
        await spend(original, 0.5)
        await spend(copy, 0.25)
        world.is_valkey_up = True
        await asyncio.sleep(2)
        assert shown(original) == 1.75
        assert shown(copy) == 1.75
        assert copy.ledger.gateways == 2

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)


def test_many_accounts_are_all_restored_and_all_told_at_the_stop(client):
    accounts = {f"tenant:{number}": Limits() for number in range(170)}

    async def scenario(world):
        one, two = await start_two(world)
        await two.stop()
        await asyncio.gather(*(one.send(name, 1.0, 0) for name in accounts))
        await one.stop()
        await two.start()
        await asyncio.sleep(1)
        await two.stop()
        client.flushall()
        await two.start()
        await asyncio.sleep(1)
        totals = [float(client.hget(key, "total")) for key in client.keys("*:spent:*")]
        assert totals == [1.0] * 2 * len(accounts)

    SpendingWorld(".", client, accounts=accounts).run(scenario)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_keys_and_files_open_whole_and_count_once(client, version):
    """Each sample's file and keys were written together, and hold the same spending."""
    sample = SAMPLES / f"spending-{version}"

    async def scenario(world):
        for key, fields in json.loads((sample / "valkey.json").read_text()).items():
            client.hset(key, mapping=fields)
        newcomer = world.add_gateway()
        await newcomer.start()
        assert shown(newcomer) == 1.5
        upgraded = world.add_gateway()
        upgraded.folder.mkdir()
        shutil.copy(sample / "gateway-budgets.jsonl", upgraded.folder / "budgets.jsonl")
        await upgraded.start()
        assert shown(upgraded) == 1.5
        assert await spend(upgraded, 1.0) == 1.0
        client.flushall()
        await asyncio.sleep(3)
        assert shown(newcomer) == 2.5
        assert shown(upgraded) == 2.5

    SpendingWorld(".", client, starts_unix=END_OF_A_MONTH + 60, accounts=FIVE_A_DAY).run(scenario)


def test_what_gateways_of_the_earlier_version_still_spend_is_counted(client):
    async def scenario(world):
        one, _ = await start_two(world)
        await spend(one, 1.0)
        client.hset("{trilemma}:v1:tenant:a:2027-01-01", "total", 3)
        assert await spend(one) == 1.0

    SpendingWorld(".", client, accounts=FIVE_A_DAY).run(scenario)
