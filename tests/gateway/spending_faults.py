"""Simulates gateways that spend money on a virtual clock, while their processes, their disks and Valkey fail.

The ledgers, the journals, their files and the Lua script are the real ones, and the script runs in a real Valkey.
The clock, the network and the disks' faults are simulated.
"""

import asyncio
import contextlib
import errno
import os
import random
import selectors
import shutil
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from valkey.exceptions import ReadOnlyError, ResponseError

from trilemma.gateway.dispatch.journal import MAINTAIN_EVERY_S, Journal
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.shared_ledger import SharedLedger
from trilemma.gateway.settings import ValkeySettings
from trilemma.policy.limits import Amount, Limits, periods_at

END_OF_A_MONTH = 1_798_761_600.0
END_OF_A_DAY = END_OF_A_MONTH + 86_400
ACCOUNTS = {
    "tenant:a": Limits(budgets={"day": 1e6, "month": 1e7}),
    "tenant:without-limits": Limits(),
    "pool:" + "with a long name " * 20: Limits(budgets={"month": 1e7}),
}
_COPY_TO_REPLICA = "for _, key in ipairs(redis.call('KEYS', '*')) do redis.call('COPY', key, key, 'DB', 1) end"
_TIMEOUT_S = 0.5


class _JumpingSelector(selectors.DefaultSelector):
    """Moves the clock on where the loop would sleep."""

    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "the simulation waits for something that never comes"
        self.now_s += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.now_s


class FaultyDisks:
    """Makes writes fail, by the state of their folder's disk.

    A full disk lets no file grow. A broken one takes no write at all, like a full one that copies on write.
    """

    def __init__(self):
        self.states = defaultdict(lambda: "healthy")
        self._folders = {}
        self._open = os.open
        self._pwrite = os.pwrite

    def patched(self):
        return mock.patch.multiple(os, open=self._open_noting_folder, pwrite=self._pwrite_or_fail, fsync=lambda _: None)

    def _open_noting_folder(self, path, *args, **options):
        fd = self._open(path, *args, **options)
        self._folders[fd] = Path(path).parent
        return fd

    def _pwrite_or_fail(self, fd, content, offset):
        state = self.states[self._folders[fd]]
        if state == "broken":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if state == "full":
            content = content[: max(0, os.fstat(fd).st_size - offset)]
            if not content:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._pwrite(fd, content, offset)


class FaultyValkeyLink:
    """Takes the place of one gateway's client of Valkey."""

    def __init__(self, world):
        self._world = world
        self.is_cut = False

    async def run_script(self, script, keys, argument):
        world = self._world
        script = world.valkey.register_script(script.replace("redis.call('TIME')", "{ARGV[2], 0}"))
        await self._reach()
        if world.rng.random() < world.lost_share:
            # It runs at some time, perhaps after later ones, and its answer never comes.
            delay_s = world.rng.choice([0, 0.3, 2])
            asyncio.get_running_loop().call_later(delay_s, self._run_late, script, keys, argument)
            await asyncio.sleep(_TIMEOUT_S)
            raise TimeoutError
        answer = script(keys, [argument, world.unix()])
        await asyncio.sleep(0.002)
        return answer

    async def execute(self, command):
        await self._reach()
        return [self._world.valkey.execute_command(*command)]

    async def close(self):
        pass

    async def _reach(self):
        await asyncio.sleep(0.002)
        if self.is_cut:
            await asyncio.sleep(_TIMEOUT_S)
            raise TimeoutError
        if not self._world.is_valkey_up:
            raise self._world.rng.choice([ConnectionRefusedError("refused"), ReadOnlyError("read only")])

    def _run_late(self, script, keys, argument):
        with contextlib.suppress(ResponseError):  # the script refuses a batch that a later one has overtaken
            script(keys, [argument, self._world.unix()])


class SpendingGateway:
    """One gateway's ledger and journal. It has no `ledger` while it is not running."""

    def __init__(self, world, folder):
        self._world = world
        self.folder = folder
        self.ledger = None
        self.link = FaultyValkeyLink(world)
        self.requests = set()
        self.was_broken = False

    async def start(self):
        world = self._world
        self.journal = Journal(self.folder / "budgets.jsonl", world.log_lines.append, threaded=False)
        self._tasks = [asyncio.create_task(self._maintain())]
        if world.valkey is None:
            self.ledger = Ledger(world.unix, self.journal)
            self.ledger.configure(world.accounts)
            return
        clock = asyncio.get_running_loop().time
        ledger = SharedLedger(
            world.unix, self.journal, world.sharing, world.log_lines.append, clock=clock, store=self.link
        )
        ledger.configure(world.accounts)
        await ledger.exchange()
        self._tasks.append(asyncio.create_task(ledger.run()))
        self.ledger = ledger

    async def stop(self):
        ledger = await self._drain()
        await _cancel(self._tasks)
        if self._world.valkey is not None:
            await ledger.close()
        self.journal.close()

    async def kill(self):
        self.ledger = None
        self.journal.abandon()
        await _cancel([*self._tasks, *self.requests])

    def send(self, account, usd, duration_s):
        """Starts a request. The task's result says whether it was served."""
        request = asyncio.create_task(self._serve(self.ledger, account, usd, duration_s))
        self.requests.add(request)
        request.add_done_callback(self.requests.discard)
        return request

    async def _drain(self):
        ledger = self.ledger
        self.ledger = None
        await asyncio.gather(*self.requests)
        return ledger

    async def _serve(self, ledger, account, usd, duration_s):
        world = self._world
        amount = Amount(1, 0, usd)
        denial = asyncio.get_running_loop().create_future()
        ledger.take(account, amount, denial.set_result)
        if await denial:
            return False
        try:
            await asyncio.sleep(duration_s)
        except asyncio.CancelledError:
            world.count(world.in_flight_at_a_kill, account, usd)
            raise
        finally:
            world.count(world.billed, account, usd)
        ledger.settle(account, amount, amount)
        if world.disks.states[self.folder] == "broken":
            world.count(world.on_a_broken_disk, account, usd)
        return True

    async def _maintain(self):
        while True:
            await asyncio.sleep(MAINTAIN_EVERY_S)
            self.journal.maintain()


class SpendingWorld:
    """Holds the gateways, their disks and their Valkey. With `valkey=None`, nothing is shared.

    `billed` is the backends' own count, by account and period.
    """

    def __init__(self, folder, valkey, *, seed=0, starts_unix=END_OF_A_MONTH, accounts=ACCOUNTS):
        self._folder = Path(folder)
        self._starts_unix = starts_unix
        self.valkey = valkey
        self.accounts = accounts
        self.rng = random.Random(seed)
        self.sharing = ValkeySettings(url="valkey://127.0.0.1:1")  # never contacted
        self.disks = FaultyDisks()
        self.gateways = []
        self.log_lines = []
        self.is_valkey_up = True
        self.lost_share = 0.0
        self.billed = Counter()
        self.in_flight_at_a_kill = Counter()
        self.on_a_broken_disk = Counter()
        self.faults = Counter()
        if valkey is not None:
            valkey.flushall()

    def run(self, scenario):
        with self.disks.patched(), asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            return runner.run(self._run_then_kill(scenario))

    def unix(self):
        return self._starts_unix + asyncio.get_running_loop().time()

    def count(self, totals, account, usd):
        for period in periods_at(self.unix()).values():
            totals[account, period.label] += usd

    def add_gateway(self, copy_of=None):
        gateway = SpendingGateway(self, self._folder / str(len(self.gateways)))
        if copy_of:
            shutil.copytree(copy_of.folder, gateway.folder)
        self.gateways.append(gateway)
        return gateway

    def replicate(self):
        """Brings the replica, which also stands for a snapshot, up to date."""
        self.valkey.eval("redis.call('SELECT', 1) redis.call('FLUSHDB')", 0)
        self.valkey.eval(_COPY_TO_REPLICA, 0)

    def fail_over(self):
        """Swaps the primary and the replica, so a second failover returns to a history that has since diverged."""
        self.valkey.swapdb(0, 1)

    async def _run_then_kill(self, scenario):
        try:
            return await scenario(self)
        finally:
            for gateway in self.gateways:
                if gateway.ledger:
                    await gateway.kill()


class FaultInjector:
    """Sends traffic and random faults. Unless `destroys_disks`, a broken disk is repaired before its gateway ends."""

    def __init__(self, world, *, destroys_disks):
        self._world = world
        self._destroys_disks = destroys_disks
        self._faults = [self._start, self._start, self._start, self._stop, self._kill, self._change_disk]
        if world.valkey is not None:
            self._faults += [self._take_down, self._bring_back, self._bring_back, self._empty, self._replicate]
            self._faults += [self._fail_over, self._cut_link, self._lose_answers, self._evict, self._copy_folder]

    async def run(self, seconds):
        """Sends traffic and faults for this long, and then repairs and starts everything."""
        world = self._world
        for _ in range(1 if world.valkey is None else world.rng.randint(1, 3)):
            await world.add_gateway().start()
        traffic = asyncio.create_task(self._send_traffic())
        ends_unix = world.unix() + seconds
        while world.unix() < ends_unix:
            await asyncio.sleep(world.rng.choice([0.001, 0.05, 0.4, 2.0]))
            fault = world.rng.choice(self._faults)
            world.faults[fault.__name__.strip("_")] += 1
            await fault(world.rng.choice(world.gateways))
        await _cancel([traffic])
        world.is_valkey_up = True
        world.lost_share = 0.0
        world.disks.states.clear()
        for gateway in world.gateways:
            gateway.link.is_cut = False
            await self._start(gateway)
        await asyncio.sleep(6)

    async def _send_traffic(self):
        rng = self._world.rng
        while True:
            await asyncio.sleep(rng.expovariate(6))
            gateway = rng.choice(self._world.gateways)
            if gateway.ledger:
                # Equal prices let a missing counter and an extra one cancel out in a sum.
                usd = rng.choice([0.05, 0.05, rng.uniform(0.001, 1)])
                gateway.send(rng.choice(list(self._world.accounts)), usd, rng.uniform(0, 1))

    async def _start(self, gateway):
        if gateway.ledger is None:
            if self._world.disks.states[gateway.folder] == "broken":
                self._world.disks.states[gateway.folder] = "full"
            await gateway.start()

    async def _stop(self, gateway):
        if gateway.ledger:
            self._repair_disk(gateway)
            await gateway.stop()

    async def _kill(self, gateway):
        if gateway.ledger:
            if self._repair_disk(gateway):
                await asyncio.sleep(MAINTAIN_EVERY_S + 0.01)
            await gateway.kill()

    def _repair_disk(self, gateway):
        """Repairs a disk that has been broken, and returns whether it did."""
        if self._destroys_disks or not gateway.was_broken:
            return False
        gateway.was_broken = False
        if self._world.disks.states[gateway.folder] == "broken":
            self._world.disks.states[gateway.folder] = self._world.rng.choice(["healthy", "full"])
        return True

    async def _change_disk(self, gateway):
        state = self._world.rng.choice(["healthy", "full", "full", "broken"])
        self._world.disks.states[gateway.folder] = state
        if state == "broken":
            gateway.was_broken = True

    async def _take_down(self, _):
        self._world.is_valkey_up = False

    async def _bring_back(self, _):
        self._world.is_valkey_up = True

    async def _empty(self, _):
        self._world.valkey.flushdb()

    async def _replicate(self, _):
        self._world.replicate()

    async def _fail_over(self, _):
        self._world.fail_over()

    async def _evict(self, _):
        account = self._world.rng.choice(list(self._world.accounts))
        for key in self._world.valkey.keys(f"*:spent:{account}:*"):
            self._world.valkey.delete(key)

    async def _cut_link(self, gateway):
        gateway.link.is_cut = not gateway.link.is_cut

    async def _lose_answers(self, _):
        self._world.lost_share = self._world.rng.choice([0.0, 0.05, 0.5])

    async def _copy_folder(self, gateway):
        if len(self._world.gateways) < 4:
            await self._world.add_gateway(copy_of=gateway).start()


async def _cancel(tasks):
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result
