"""Measures the gateway's memory with 5,000 open streams, and over 200,000 requests with faults mixed in. Linux only.

usage: python -m benchmarks.gateway_memory [REQUESTS]

Keys, limits, a budget and recording are on. In the second part both backends are `trilemma sim`, and each fails a
tenth of its requests in four ways. Of the clients, 2% leave early, 1% send bad JSON and 1% a wrong key.
"""

import asyncio
import json
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import uvloop

from benchmarks.harness import TRILEMMA, configure_gateway, fetch, free_port, running, truth_server
from trilemma.loadgen.http_worker import raise_file_limit

STREAMS = 5000
CLIENTS = 64
READINGS = 10
FAULTS = "--errors 3% --throttles 0.01% --stream-errors 3% --cuts 4%"
QUICK = "--step-ms 2 --prefill-ms 0 --decode-ms 0 --ttft-offset-ms 0"
SETTINGS = """
[pools.p]
urls = {urls}
slots = {slots}
price_input = 1
price_output = 2
balancer = "prefix-affinity"
[tenants.t]
quota_tokens = "10B/min"
budget = "1000000usd/month"
"""


def build_request(key: str, tokens: int, text: str, *, broken: bool = False) -> bytes:
    """Returns the bytes of a streamed chat request. A broken one has invalid JSON."""
    fields = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "stream": True}
    body = json.dumps(fields).encode()
    if broken:
        body = body[1:]
    head = f"POST /v1/chat/completions HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


def megabytes(pid: int) -> float:
    """Returns a process's resident memory."""
    return psutil.Process(pid).memory_info().rss / 1e6


def still_held(port: int) -> float:
    """Returns the sum of the gateway's gauges of slots, queued requests and reserved money. It is 0 when idle."""
    page = fetch(f"http://127.0.0.1:{port}/metrics")
    gauges = re.findall(r"(?m)^trilemma_(?:in_flight|waiting|backend_in_flight|reserved_usd)\S* (\S+)$", page)
    return sum(map(float, gauges))


async def hold_streams(port: int, key: str, pid: int) -> None:
    """Opens many slow streams, and prints the gateway's memory after 30 seconds."""

    async def stream() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(build_request(key, 1000, "x " * 1000))
        try:
            while data := await reader.read(4096):
                tokens[writer] += data.count(b" the")
        finally:
            writer.close()

    before = megabytes(pid)
    tokens = Counter()
    tasks = []
    for number in range(STREAMS):
        tasks.append(asyncio.create_task(stream()))
        await asyncio.sleep(0.05 if number % 50 == 49 else 0)
    await asyncio.sleep(30)
    flowing = sum(1 for count in tokens.values() if count >= 20)
    print(f"{flowing:,} open streams with 20 tokens or more: {megabytes(pid):.0f} MB, from {before:.0f} MB when idle")
    for task in tasks:
        task.cancel()


async def read_outcome(reader: asyncio.StreamReader) -> str:
    """Reads a reply, and returns its status, with "cut" if its stream ended early."""
    head = await reader.readuntil(b"\r\n\r\n")
    status = head[9:12].decode()
    length = re.search(rb"content-length: (\d+)", head)
    if length:
        await reader.readexactly(int(length[1]))
        return status
    body = await reader.readuntil(b"0\r\n\r\n")
    return status if b"DONE" in body else f"{status} cut"


async def send_with_faults(port: int, key: str, pid: int, count: int) -> None:
    """Sends many short requests, some of them faulty, and prints the gateway's memory along the way."""
    numbers = iter(range(count))
    rng = random.Random(0)
    outcomes = Counter()

    async def client() -> None:
        writer = None
        for number in numbers:
            if number % (count // READINGS) == 0:
                print(f"after {number:>7,} requests: {megabytes(pid):.1f} MB", flush=True)
            if writer is None:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            chance = rng.random()
            has_wrong_key = chance <= 0.01
            has_bad_json = 0.01 < chance < 0.02
            leaves_early = chance >= 0.98
            writer.write(build_request("wrong" if has_wrong_key else key, 4, f"{number} " * 50, broken=has_bad_json))
            outcome = "left" if leaves_early else await read_outcome(reader)
            outcomes[outcome] += 1
            if has_wrong_key or leaves_early:
                await asyncio.sleep(rng.random() / 100)
                writer.close()
                writer = None
        if writer:
            writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    await asyncio.sleep(1)
    print(f"after {count:>7,} requests: {megabytes(pid):.1f} MB")
    print(f"outcomes: {dict(outcomes)}; still held: {still_held(port):g}")


def main(count: str = "200000") -> None:
    """Runs both parts, each on a new gateway."""
    raise_file_limit()
    with tempfile.TemporaryDirectory() as folder, truth_server(100, 1000) as upstream:
        settings = SETTINGS.format(urls=json.dumps([f"http://127.0.0.1:{upstream}"]), slots=STREAMS)
        command, port, (key,) = configure_gateway(Path(folder), settings, "t")
        with running(command, port) as gateway:
            uvloop.run(hold_streams(port, key, gateway.pid))

    ports = [free_port(), free_port()]
    sims = [[*TRILEMMA, "sim", "--port", port, "--seed", port, *FAULTS.split(), *QUICK.split()] for port in ports]
    with tempfile.TemporaryDirectory() as folder, running(sims[0], ports[0]), running(sims[1], ports[1]):
        settings = SETTINGS.format(urls=json.dumps([f"http://127.0.0.1:{port}" for port in ports]), slots=24)
        command, port, (key,) = configure_gateway(Path(folder), settings, "t")
        with running(command, port) as gateway:
            uvloop.run(send_with_faults(port, key, gateway.pid, int(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])
