"""Starts the bed that scripts/install_vllm.py installed, in a network namespace that has only loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import engines

BED = engines.FOLDER / "vllm"
HERE = Path(__file__).parent
PORT = 8000  # the namespace is new, so it is always free
URL = f"http://127.0.0.1:{PORT}"
MODEL = "smol"
STARTUP_LIMIT_S = 540
# The process namespace ends vLLM's own children with it.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
FETCH = "import sys, urllib.request; sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1], timeout=60).read())"


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the worker pretends to be. `sleeping_worker.py` has the formula for a step's time."""

    step_ms: float = 15.0
    token_ms: float = 0.05
    decode_ms: float = 0.2
    kv_tokens: int = 40_000
    block_tokens: int = 16
    context_tokens: int = 8192

    def flags(self):
        """Returns vLLM's flags for this worker. The scheduler keeps its defaults."""
        return [
            *("--model", str(BED / "model")),
            *("--dtype", "bfloat16"),
            *("--block-size", str(self.block_tokens)),
            *("--max-model-len", str(self.context_tokens)),
            *("--additional-config", json.dumps(vars(self))),
            "--enforce-eager",
        ]


def why_missing():
    """Returns why the bed cannot run here, or None if it can."""
    if not (BED / "ready").exists():
        return f"the vLLM test bed is not installed in {BED}; `make vllm` installs it"
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return "the vLLM test bed needs unshare, nsenter and ip (util-linux and iproute2)"
    trial = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    if trial.returncode:
        return f"the vLLM test bed needs a network namespace, and cannot make one: {trial.stderr.strip()}"
    return None


def require(config):
    """Skips the test where the bed is missing. With --all, that is a failure."""
    reason = why_missing()
    if reason and config.getoption("--all"):
        pytest.fail(reason)
    if reason:
        pytest.skip(reason)


def environment(home):
    """Returns all of vLLM's environment: telemetry and downloads are off, and it sees no GPU, key or proxy."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(HERE),
        "PYTHONPYCACHEPREFIX": str(BED / "bytecode"),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker runs in the engine's process
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


@dataclass(frozen=True)
class Server:
    """A running vLLM. Only commands that enter its namespace can reach it."""

    pid: int

    def inside(self, *command):
        return ["nsenter", "--target", str(self.pid), "--user", "--net", "--preserve-credentials", *map(str, command)]

    def get(self, path):
        """Returns the page, or None if the server did not give it."""
        command = self.inside(sys.executable, "-I", "-S", "-c", FETCH, URL + path)
        fetched = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
        return None if fetched.returncode else fetched.stdout


@contextlib.contextmanager
def serving(home, hardware, *flags):
    """Yields the server once it answers. `flags` go to `vllm serve`, and its log is written in `home`."""
    command = [
        *(BED / "bin/vllm", "serve", *hardware.flags()),
        *("--worker-cls", "sleeping_worker.SleepingWorker"),
        *("--served-model-name", MODEL, "--host", "127.0.0.1", "--port", str(PORT), "--disable-uvicorn-access-log"),
        *flags,
    ]
    log = home / "vllm.log"
    with _started(command, home, log) as process:
        server = Server(process.pid)
        deadline = time.monotonic() + STARTUP_LIMIT_S
        # The log is read first, so that nothing is sent before the namespace exists.
        while "Application startup complete" not in log.read_text() or server.get("/health") is None:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vLLM did not start. Its log ends:\n{log.read_text()[-4000:]}")
            time.sleep(0.5)
        yield server


def replayed(home, cases):
    """Returns what vLLM's scheduler did with each of the cases that `replay.py` describes."""
    cases_file = home / "cases.json"
    results_file = home / "results.json"
    log = home / "replay.log"
    cases_file.write_text(json.dumps(cases))
    with _started([BED / "bin/python", HERE / "replay.py", cases_file, results_file], home, log) as process:
        if process.wait():
            raise RuntimeError(f"The replay failed. Its log ends:\n{log.read_text()[-4000:]}")
    return json.loads(results_file.read_text())


@contextlib.contextmanager
def _started(command, home, log):
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*ISOLATED, *command],
            env=environment(home),
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
