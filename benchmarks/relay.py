"""What the gateway adds to a request, with keys, limits, a budget and recording on, beside its peers. Linux only.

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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.accuracy import CORES, isolate
from benchmarks.gateways import LAST_CORE, configured, free_port, running, truth_server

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
    name: str
    command: list[object]
    port: int
    key: str = "none"
    env: dict[str, str] | None = None


def trilemma(folder: Path, upstream: int, workers: int) -> Relay:
    home = folder / str(workers)
    home.mkdir()
    command, port, (key,) = configured(home, SETTINGS.format(upstream=upstream, workers=workers), "t")
    name = f"Trilemma, {workers} workers" if workers > 1 else "Trilemma"
    return Relay(name, command, port, key)


def nginx(program: str, folder: Path, upstream: int) -> Relay:
    port = free_port()
    file = folder / "nginx.conf"
    file.write_text(NGINX.format(folder=folder, upstream=upstream, port=port))
    return Relay("nginx", [program, "-c", file], port)


def vllm_router(program: str, folder: Path, upstream: int) -> Relay:
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --worker-urls http://127.0.0.1:{upstream}"
    flags += f" --policy round_robin --log-level error --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    return Relay("vllm-router", [program, *flags.split()], port)


def litellm(program: str, folder: Path, upstream: int) -> Relay:
    target = {"model": "openai/truth", "api_base": f"http://127.0.0.1:{upstream}/v1", "api_key": "none"}
    key = "sk-" + os.urandom(16).hex()
    models = [{"model_name": "truth", "litellm_params": target}]
    settings = {"model_list": models, "general_settings": {"master_key": key}, "litellm_settings": {"telemetry": False}}
    file = folder / "litellm.yaml"
    file.write_text(json.dumps(settings))
    env = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_OFFLINE} | {"AWS_EC2_METADATA_DISABLED": "true"}
    port = free_port()
    command = [program, "--config", file, "--host", "127.0.0.1", "--port", port]
    return Relay("LiteLLM", command, port, key, env | {"LITELLM_LOG": "ERROR"})


def first_tokens_ms(port: int, key: str, count: int, tokens: int) -> list[float]:
    messages = [{"role": "user", "content": "x " * 400}]
    body = json.dumps({"model": "truth", "messages": messages, "max_tokens": tokens, "stream": True}).encode()
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    firsts = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        for _ in range(count):
            began = time.perf_counter()
            seen = 0
            connection.request("POST", "/v1/chat/completions", body, headers)
            reply = connection.getresponse()
            while part := reply.read1():
                if not seen and b" the" in part:
                    firsts.append((time.perf_counter() - began) * 1000)
                seen += part.count(b" the")
            if seen != tokens:
                raise RuntimeError(f"status {reply.status}: {seen} of {tokens} tokens came through")
    return firsts


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_us(relay: Relay, pid: int, count: int, tokens: int) -> float:
    def used_ns() -> int:
        files = (file for process in family(pid) for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files)

    before = used_ns()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda _: first_tokens_ms(relay.port, relay.key, count, tokens), range(CLIENTS)))
    return (used_ns() - before) / 1000 / (CLIENTS * count)


def measure(relays: list[Relay], pids: list[int], upstream: int) -> None:
    added, short, long = ({relay.name: [] for relay in relays} for _ in range(3))
    for relay, pid in zip(relays, pids, strict=True):
        cpu_us(relay, pid, 5, 2)
    for _ in range(ROUNDS):
        direct = statistics.median(first_tokens_ms(upstream, "none", 60, 2))
        for relay, pid in zip(relays, pids, strict=True):
            added[relay.name] += [ms - direct for ms in first_tokens_ms(relay.port, relay.key, 60, 2)]
            short[relay.name].append(cpu_us(relay, pid, 10 if relay.name == "LiteLLM" else 50, 1))
            long[relay.name].append(cpu_us(relay, pid, 2, LONG_REPLY))
    print("| Relay | Added TTFT, median | CPU a request | CPU a token | Memory |\n|---|---|---|---|---|")
    each = {name: statistics.median(samples) for name, samples in short.items()}
    for (name, added_ms), pid in zip(added.items(), pids, strict=True):
        token = (statistics.median(long[name]) - each[name]) / (LONG_REPLY - 1)
        memory = sum(process.memory_info().rss for process in family(pid)) / 1e6
        median_ms = statistics.median(added_ms)
        print(f"| {name} | {median_ms:.2f} ms | {each[name]:,.0f} µs | {token:,.0f} µs | {memory:.0f} MB |")
    for name in (peer for peer in each if not peer.startswith("Trilemma")):
        print(f"CPU a request, {name} over Trilemma: {each[name] / each['Trilemma']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    peers = (nginx, vllm_router, litellm)
    for peer in peers:
        parser.add_argument(f"--{peer.__name__.replace('_', '-')}", type=lambda text: str(Path(text).absolute()))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if chosen := [(peer, options[peer.__name__]) for peer in peers if options[peer.__name__]]:
        isolate("benchmarks.relay")
    os.sched_setaffinity(0, CORES[:1])
    with tempfile.TemporaryDirectory() as name, truth_server(20, 5) as upstream, contextlib.ExitStack() as stack:
        relays = [trilemma(Path(name), upstream, workers) for workers in (1, 2)]
        relays += [peer(program, Path(name), upstream) for peer, program in chosen]
        pids = [
            stack.enter_context(running([*LAST_CORE, *relay.command], relay.port, relay.env)).pid for relay in relays
        ]
        measure(relays, pids, upstream)


if __name__ == "__main__":
    main()
