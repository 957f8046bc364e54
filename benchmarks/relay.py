"""Measures what the gateway and its peers add to a request, with keys, limits, a budget and recording on. Linux only.

usage: python -m benchmarks.relay [--nginx PROGRAM] [--vllm-router PROGRAM] [--litellm PROGRAM]

Each relay has the last core, and the server and the client share the first. The server's first token comes after
20 ms, and the others 5 ms apart. Added time is the median TTFT of single requests, less that with no relay, taken in
turns. CPU is that of the relay's processes under 16 clients. With peers, all runs in a new network namespace that has
only loopback.
"""

import argparse
import contextlib
import http.client
import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.accuracy import isolate
from benchmarks.harness import (
    CORES,
    configure_gateway,
    free_port,
    pinned_to_core,
    print_header,
    print_row,
    running,
    truth_server,
)

ROUNDS = 5
CLIENTS = 16
LONG_REPLY = 100
SETTINGS = """
targets = ["ttft.p95<1s"]
server.workers = {workers}
[pools.p]
url = "http://127.0.0.1:{upstream}"
models = ["truth"]
slots = 64
price_input = 1
price_output = 2
[tenants.t]
quota_requests = "1M/min"
quota_tokens = "1B/min"
max_in_flight = 100
budget = "1000usd/month"
"""
NGINX = """daemon off; pid {folder}/nginx.pid; error_log stderr; master_process off; events {{}}
http {{ access_log off; upstream u {{ server 127.0.0.1:{upstream}; keepalive 64; }}
server {{ listen 127.0.0.1:{port}; location / {{
proxy_pass http://u; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off; }} }} }}"""
LITELLM_OFFLINE = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


class Relay(NamedTuple):
    """A proxy under test, and how to start it."""

    name: str
    command: list[object]
    port: int
    key: str = "none"
    env: dict[str, str] | None = None
    is_peer: bool = True
    short_requests: int = 50  # that each client sends in a round


def trilemma(folder: Path, upstream: int, workers: int) -> Relay:
    """Configures Trilemma's gateway."""
    home = folder / str(workers)
    home.mkdir()
    command, port, (key,) = configure_gateway(home, SETTINGS.format(upstream=upstream, workers=workers), "t")
    name = f"Trilemma, {workers} workers" if workers > 1 else "Trilemma"
    return Relay(name, command, port, key, is_peer=False)


def nginx(program: str, folder: Path, upstream: int) -> Relay:
    """Configures nginx as a plain streaming proxy."""
    port = free_port()
    file = folder / "nginx.conf"
    file.write_text(NGINX.format(folder=folder, upstream=upstream, port=port))
    return Relay("nginx", [program, "-c", file], port)


def vllm_router(program: str, folder: Path, upstream: int) -> Relay:
    """Configures vLLM's router."""
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --worker-urls http://127.0.0.1:{upstream}"
    flags += f" --policy round_robin --log-level error --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    return Relay("vllm-router", [program, *flags.split()], port)


def litellm(program: str, folder: Path, upstream: int) -> Relay:
    """Configures LiteLLM's proxy, with its telemetry and downloads off."""
    target = {"model": "openai/truth", "api_base": f"http://127.0.0.1:{upstream}/v1", "api_key": "none"}
    key = "sk-" + os.urandom(16).hex()
    models = [{"model_name": "truth", "litellm_params": target}]
    settings = {"model_list": models, "general_settings": {"master_key": key}, "litellm_settings": {"telemetry": False}}
    file = folder / "litellm.yaml"
    file.write_text(json.dumps(settings))
    env = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_OFFLINE} | {"AWS_EC2_METADATA_DISABLED": "true"}
    port = free_port()
    command = [program, "--config", file, "--host", "127.0.0.1", "--port", port]
    return Relay("LiteLLM", command, port, key, env | {"LITELLM_LOG": "ERROR"}, short_requests=10)


def first_tokens_ms(port: int, key: str, count: int, tokens: int) -> list[float]:
    """Sends requests one after another on one connection, and returns their TTFTs."""
    messages = [{"role": "user", "content": "x " * 400}]
    body = json.dumps({"model": "truth", "messages": messages, "max_tokens": tokens, "stream": True}).encode()
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    ttfts_ms = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        for _ in range(count):
            began = time.perf_counter()
            tokens_seen = 0
            connection.request("POST", "/v1/chat/completions", body, headers)
            reply = connection.getresponse()
            while part := reply.read1():
                if not tokens_seen and b" the" in part:
                    ttfts_ms.append((time.perf_counter() - began) * 1000)
                tokens_seen += part.count(b" the")
            if tokens_seen != tokens:
                raise RuntimeError(f"status {reply.status}: {tokens_seen} of {tokens} tokens came through")
    return ttfts_ms


def process_tree(pid: int) -> list[psutil.Process]:
    """Returns a process and its descendants."""
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_us(relay: Relay, pid: int, count: int, tokens: int) -> float:
    """Returns the relay's CPU time per request, while each client sends `count` requests for `tokens` tokens."""

    def used_ns() -> int:
        files = (
            file for process in process_tree(pid) for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        )
        return sum(int(file.read_text().split()[0]) for file in files)

    before = used_ns()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda _: first_tokens_ms(relay.port, relay.key, count, tokens), range(CLIENTS)))
    return (used_ns() - before) / 1000 / (CLIENTS * count)


def measure(relays: list[Relay], pids: list[int], upstream: int) -> None:
    """Measures the relays in turns, and prints the table."""
    added_ms = defaultdict(list)
    short_cpu_us = defaultdict(list)
    long_cpu_us = defaultdict(list)
    for relay, pid in zip(relays, pids, strict=True):
        cpu_us(relay, pid, 5, 2)  # a warm-up
    for _ in range(ROUNDS):
        direct_ms = statistics.median(first_tokens_ms(upstream, "none", 60, 2))
        for relay, pid in zip(relays, pids, strict=True):
            added_ms[relay.name] += [ttft_ms - direct_ms for ttft_ms in first_tokens_ms(relay.port, relay.key, 60, 2)]
            short_cpu_us[relay.name].append(cpu_us(relay, pid, relay.short_requests, 1))
            long_cpu_us[relay.name].append(cpu_us(relay, pid, 2, LONG_REPLY))

    print_header("Relay", "Added TTFT, median", "CPU a request", "CPU a token", "Memory")
    request_us = {name: statistics.median(samples) for name, samples in short_cpu_us.items()}
    for name, pid in zip(request_us, pids, strict=True):
        token_us = (statistics.median(long_cpu_us[name]) - request_us[name]) / (LONG_REPLY - 1)
        memory_mb = sum(process.memory_info().rss for process in process_tree(pid)) / 1e6
        median_ms = statistics.median(added_ms[name])
        print_row(
            name, f"{median_ms:.2f} ms", f"{request_us[name]:,.0f} µs", f"{token_us:,.0f} µs", f"{memory_mb:.0f} MB"
        )
    for relay in relays:
        if relay.is_peer:
            print(f"CPU a request, {relay.name} over Trilemma: {request_us[relay.name] / request_us['Trilemma']:.2f}")


def main() -> None:
    """Starts the server and every relay, and measures them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--nginx", "--vllm-router", "--litellm"):
        parser.add_argument(flag, type=lambda text: str(Path(text).absolute()))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    programs = {nginx: options.nginx, vllm_router: options.vllm_router, litellm: options.litellm}
    if any(programs.values()):
        isolate("benchmarks.relay")

    os.sched_setaffinity(0, CORES[:1])
    with tempfile.TemporaryDirectory() as name, truth_server(20, 5) as upstream, contextlib.ExitStack() as stack:
        folder = Path(name)
        relays = [trilemma(folder, upstream, workers) for workers in (1, 2)]
        relays += [configure(program, folder, upstream) for configure, program in programs.items() if program]
        pids = []
        for relay in relays:
            process = stack.enter_context(running([*pinned_to_core(-1), *relay.command], relay.port, relay.env))
            pids.append(process.pid)
        measure(relays, pids, upstream)


if __name__ == "__main__":
    main()
