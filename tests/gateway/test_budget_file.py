"""The budgets' file on disks that are full, slow, hung or broken, and after damage."""

import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest

from tests.gateway.spending_faults import END_OF_A_MONTH, FaultyDisks
from tests.gateways import SpawnedGateway, pool, section, until
from trilemma.errors import InputError
from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.policy.limits import Amount, Limits

SAMPLES = Path(__file__).parents[1] / "samples"
FILE = Path("data/budgets.jsonl")
SAMPLE_DAY_UNIX = END_OF_A_MONTH - 6 * 86_400
PRICES = {"price_input": 1000, "price_output": 10_000}  # a scripted reply costs $0.037


class Books:
    """A ledger on the file, with a clock that the test sets."""

    def __init__(self, now_unix=END_OF_A_MONTH, *, threaded=False):
        self.now_unix = now_unix
        self.log_lines = []
        self.journal = Journal(FILE, self.log_lines.append, threaded=threaded)
        self.ledger = Ledger(lambda: self.now_unix, self.journal)

    def charge(self, usd, name="tenant:a"):
        self.ledger.configure({name: Limits()})
        self.ledger.take(name, Amount(1), lambda _: None)
        self.ledger.settle(name, Amount(1), Amount(1, 0, usd))


def stored(name="tenant:a", now_unix=END_OF_A_MONTH):
    books = Books(now_unix)
    books.ledger.configure({name: Limits()})
    books.journal.close()
    return books.ledger.spent_usd(name)


def written_usd(period="2027-01"):
    lines = [json.loads(line) for line in FILE.read_text().splitlines() if line.strip()]
    return sum(line["spent_usd"] for line in lines if line.get("period") == period)


def copy_sample(name):
    FILE.parent.mkdir()
    shutil.copy(SAMPLES / name / "gateway-budgets.jsonl", FILE)


@pytest.fixture
def disks():
    disks = FaultyDisks()
    with disks.patched():
        yield disks.states


def test_version_1_opens_whole_and_only_once():
    copy_sample("gateway-v1")
    for _ in range(2):
        for name in ("tenant:search", "pool:main"):
            assert stored(name, SAMPLE_DAY_UNIX) == pytest.approx({"day": 0.000258, "month": 0.000258})
    assert json.loads(FILE.read_text().splitlines()[0])["format_version"] == 2


def test_version_2_opens_whole():
    copy_sample("spending-v2")
    assert stored() == {"day": 1.5, "month": 1.5}


def test_a_torn_last_line_is_forgiven_and_other_damage_is_not():
    books = Books()
    books.charge(2.5)
    books.journal.close()
    whole = FILE.read_bytes()
    FILE.write_bytes(whole + b'{"account": "ten')
    assert stored()["month"] == 2.5
    for damaged, words in (
        (whole.replace(b"2.5", b"x.5"), "line 2, is damaged"),
        (whole.replace(b"2.5", b"-25"), "negative"),
        (whole.replace(b'"period":"', b'"period":"1/'), "period"),
        (b"", "empty"),
        (whole.replace(b'version":2', b'version":3'), "upgrade"),
    ):
        FILE.write_bytes(damaged)
        with pytest.raises(InputError, match=words):
            Books()
        assert FILE.read_bytes() == damaged


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: b"\n".join(line.strip() for line in text.splitlines() if line.strip()),
        lambda text: text + text[256:],
        lambda text: text[:768] + b"\n" + text[768:],
        lambda text: text[:768] + bytes(1000),
        lambda text: text + b'{"account": "ten',
    ],
    ids=["windows", "trimmed", "repeated", "shifted", "zeros", "torn"],
)
def test_an_edited_file_can_still_be_written_in_place(edit):
    books = Books()
    books.charge(1.0)
    books.journal.close()
    FILE.write_bytes(edit(FILE.read_bytes()))
    books = Books()
    for number in range(300):
        books.charge(1.0, f"tenant:{number}")
    books.charge(1.0)
    books.journal.abandon()
    assert stored()["month"] == 2.0
    assert written_usd() == 302.0


def test_any_name_and_amount_is_kept_exactly():
    draw = random.Random(0)
    names = ["tenant:" + "".join(draw.choices('aé"\\字\u2028', k=length)) for length in range(0, 300, 7)]
    amounts = {name: draw.random() * 10 ** draw.randint(-300, 300) for name in names}
    books = Books()
    for name, usd in amounts.items():
        books.charge(usd, name)
    books.journal.abandon()
    assert {name: stored(name)["day"] for name in names} == amounts


@pytest.mark.slow
def test_a_disk_that_stays_full_loses_nothing_for_days_and_across_restarts(disks):
    Books().journal.close()
    disks[FILE.parent] = "full"
    for day in range(300):
        books = Books(END_OF_A_MONTH + day * 86_400)
        for _ in range(20):
            books.charge(1.0)
            books.charge(1.0, "pool:p")
        books.journal.maintain()
        books.journal.abandon()
        assert books.log_lines == []
    assert stored(now_unix=books.now_unix) == {"day": 20.0, "month": 27 * 20.0}


def test_lines_that_have_a_place_are_saved_when_the_reserve_runs_out(disks):
    books = Books()
    books.charge(1.0)
    disks[FILE.parent] = "full"
    for number in range(300):
        books.charge(1.0, f"tenant:{number}")
    books.charge(1.0)
    books.journal.close()
    assert [text.partition(" data")[0] for text in books.log_lines] == ["Cannot write", "Stopping without saving"]
    assert stored()["day"] == 2.0


@pytest.mark.parametrize("sample", [None, "spending-v1"])
def test_it_starts_on_a_full_disk_and_saves_at_the_stop_if_there_is_room(disks, sample):
    if sample:
        copy_sample(sample)
    disks[FILE.parent] = "full"
    books = Books()
    books.charge(1.0)
    assert "No space left" in books.log_lines[0]
    disks.clear()
    books.journal.close()
    assert stored()["day"] == (2.5 if sample else 1.0)


def test_a_broken_disk_is_retried_without_another_request(disks):
    books = Books(threaded=True)
    disks[FILE.parent] = "broken"
    books.charge(1.0)
    until(lambda: books.log_lines)
    disks.clear()
    until(lambda: "up to date" in books.log_lines[-1])
    assert written_usd() == 1.0
    books.journal.close()


def test_a_file_that_was_removed_or_could_not_be_synced_is_written_anew(monkeypatch):
    books = Books()
    books.charge(1.0)
    FILE.unlink()
    books.journal.maintain()
    assert written_usd() == 1.0
    books.charge(1.0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        books.journal.sync()
    FILE.write_bytes(b"what a dropped write leaves")
    books.journal.close()
    assert stored()["day"] == 2.0


@pytest.mark.parametrize("call", ["fsync", "pwrite"])
def test_a_hung_disk_holds_up_no_charge(monkeypatch, call):
    books = Books(threaded=True)
    is_hung = threading.Event()
    is_back = threading.Event()
    real = getattr(os, call)

    def hang(*args):
        is_hung.set()
        assert is_back.wait(60)
        return real(*args)

    monkeypatch.setattr(os, call, hang)
    books.charge(1.0)
    assert is_hung.wait(20)
    for _ in range(999):
        books.charge(1.0)
    if call == "fsync":
        until(lambda: written_usd() == 1000.0)
    is_back.set()
    books.journal.close()
    assert stored()["day"] == 1000.0


def test_a_hung_disk_does_not_hold_up_the_stop_for_ever(monkeypatch):
    books = Books(threaded=True)
    is_back = threading.Event()
    monkeypatch.setattr("trilemma.gateway.dispatch.journal._CLOSE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(os, "fsync", lambda _: is_back.wait(60))
    books.charge(1.0)
    books.journal.close()
    assert "does not answer" in books.log_lines[0]
    is_back.set()


@pytest.mark.slow
def test_a_kill_loses_no_request_that_has_ended(serve, started):
    gateway = started(SpawnedGateway(pool("p", serve(), **PRICES) + section("tenants.a")))
    assert [gateway.chat("a").status for _ in range(10)] == [200] * 10
    gateway.process.kill()
    gateway.process.wait()
    gateway.start()
    assert gateway.metric("spent_usd", name="a", period="month") == 0.37
