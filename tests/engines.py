"""Starts the real model servers that scripts/install_engines.py installed."""

import contextlib
import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

FOLDER = Path(os.environ.get("TRILEMMA_ENGINES", "~/.cache/trilemma/engines")).expanduser()
PIDS = {}  # of the servers that were started, by program name
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url, body=None):
    """Returns a reply's text. With a body, the request is a POST."""
    request = urllib.request.Request(url, body, {"content-type": "application/json"})
    with _WITHOUT_PROXY.open(request, timeout=120) as reply:
        return reply.read().decode()


def free_port():
    """Returns a loopback port that is free now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(command, ready_url, log, env=None):
    """Runs a server during the block, which begins once `ready_url` answers."""
    with log.open("wb") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as process:
        PIDS[Path(command[0]).name] = process.pid
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):
                    get(ready_url)
                    break
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def ollama_with(home, slots):
    """Runs Ollama. Yields its URL, and a function that converts a model and returns the model's file."""
    address = f"127.0.0.1:{free_port()}"
    program = FOLDER / "ollama/bin/ollama"
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": str(slots),
        "OLLAMA_CONTEXT_LENGTH": "1024",
        "OLLAMA_KEEP_ALIVE": "1h",
    }

    def convert(name, folder, settings, quantize="q8_0"):
        (home / "Modelfile").write_text(f"FROM {FOLDER / folder}\n{settings}\n")
        create = [program, "create", name, "-f", home / "Modelfile"]
        if quantize:
            create += ["--quantize", quantize]
        subprocess.run(create, env=env, check=True, capture_output=True)
        shown = subprocess.check_output([program, "show", name, "--modelfile"], env=env, text=True)
        return re.search(r"(?m)^FROM (.*)", shown)[1]

    with _running([program, "serve"], f"http://{address}", home / "ollama.log", env):
        yield f"http://{address}", convert


@contextlib.contextmanager
def ollama(home):
    """Runs Ollama with the small model. Yields its URL and the model's file."""
    with ollama_with(home, 2) as (url, convert):
        yield url, convert("smol", "model", "PARAMETER num_thread 1")


@contextlib.contextmanager
def llama_cpp(home, model_file, *extra_flags):
    """Runs llama.cpp's server, and yields its URL."""
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --offline --no-ui -c 2048 --parallel 2 -t 1 --cache-ram 0 --metrics"
    command = [FOLDER / "llama/bin/llama-server", "-m", model_file, *flags.split(), *map(str, extra_flags)]
    with _running(command, f"http://127.0.0.1:{port}/health", home / f"llama-{port}.log"):
        yield f"http://127.0.0.1:{port}"
