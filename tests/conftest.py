"""The fixtures that all tests share, and the choice of which tests run."""

import contextlib
import gc
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from tests import gateways, made_up_traces
from tests.servers import Scripted
from trilemma.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

_HIDDEN_VARIABLES = ("AWS_", "GOOGLE_", "FORCE_COLOR", "NO_COLOR")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too, and fail where a server is missing")


def pytest_collection_modifyitems(config, items):
    """Leaves out slow tests without --all. Their files go first, so that no worker is alone with one at the end."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if hasattr(config, "workerinput"):
        items[:] = [item for item in items if not item.get_closest_marker("alone")]
    files = {item.path for item in slow}
    items.sort(key=lambda item: item.path not in files)
    gc.freeze()  # the SDKs' millions of objects would be walked in each collection


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--all"):
        terminalreporter.write_line("Tests marked slow are left out; `make test ALL=1` runs them too.")


@pytest.fixture(autouse=True)
def clean_room(tmp_path, monkeypatch):
    """Runs each test in an empty folder, without the keys and proxies of whoever runs it."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_api_key")) or name.startswith(_HIDDEN_VARIABLES):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


class Outcome(NamedTuple):
    """A command's exit code and what it printed."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def at(self, path):
        value = self.json
        for key in path.split("."):
            value = value[int(key)] if isinstance(value, list) else value[key]
        return value

    @property
    def warnings(self):
        return {warning["code"]: warning["message"] for warning in self.json["warnings"]}

    @property
    def records(self):
        return [json.loads(line) for line in Path(self.json["run"], "requests.jsonl").read_text().splitlines()]


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. The line is split at spaces, and further words are taken as they are."""

    def run(line, *more):
        capsys.readouterr()
        code = main([*line.split(), *map(str, more)])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def bench(cli):
    """Runs `trilemma bench --json` without a warm-up."""

    def run(url, flags="--requests 1", *more):
        return cli(f"bench {url} --model m --warmup 0 --timeout 20s --json {flags}", *more)

    return run


@pytest.fixture
def serve():
    """Starts scripted backends on loopback, and stops them at the end."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Scripted(*args, **options))


@pytest.fixture
def started(serve):
    """Stops whatever is handed to it at the end, before the backends stop."""
    with contextlib.ExitStack() as stack:

        def stop_later(server):
            stack.callback(server.stop)
            return server

        yield stop_later


@pytest.fixture
def gateway(started):
    """Starts a gateway on a thread, from parts of a TOML file."""
    return lambda *parts, **more: started(gateways.ThreadedGateway("".join(parts), **more))


@pytest.fixture
def explain(cli):
    """Writes made-up traces to a file, and runs `trilemma explain --json` on it."""
    return lambda roots, *flags: cli(f"explain {made_up_traces.write(roots)} --json", *flags)
