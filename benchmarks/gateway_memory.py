"""The gateway's memory with 5,000 open streams, and over 200,000 requests with faults mixed in. Linux only.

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
import urllib.request
from collections import Counter
from pathlib import Path

import psutil
import uvloop

from benchmarks.gateways import TRILEMMA, configured, free_port, running, truth_server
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


def request(key: str, tokens: int, text: str, *, broken: bool = False) -> bytes:
    fields = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "stream": True}
    body = json.dumps(fields).encode()
    if broken:
        body = body[1:]
    head = f"POST /v1/chat/completions HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


def megabytes(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def held(port: int) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        gauges = re.findall(
            r"(?m)^trilemma_(?:in_flight|waiting|backend_in_flight|reserved_usd)\S* (\S+)$", page.read().decode()
        )
    return sum(map(float, gauges))


async def hold_streams(port: int, key: str, pid: int) -> None:
    async def stream() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request(key, 1000, "x " * 1000))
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
    flowing = sum(count >= 20 for count in tokens.values())
    print(f"{flowing:,} open streams with 20 tokens or more: {megabytes(pid):.0f} MB, from {before:.0f} MB when idle")
    for task in tasks:
        task.cancel()


async def churn(port: int, key: str, pid: int, count: int) -> None:
    async def client() -> None:
        writer = None
        for number in numbers:
            if not number % (count // READINGS):
                print(f"after {number:>7,} requests: {megabytes(pid):.1f} MB", flush=True)
            if writer is None:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            luck = draw.random()
            writer.write(request(key if luck > 0.01 else "wrong", 4, f"{number} " * 50, broken=0.01 < luck < 0.02))
            if luck < 0.98:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"content-length: (\d+)", head)
                body = await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"0\r\n\r\n"))
                status = head[9:12].decode()
                is_whole = length or b"DONE" in body
                outcomes[status if is_whole else f"{status} cut"] += 1
            else:
                outcomes["left"] += 1
            if not 0.01 < luck < 0.98:
                await asyncio.sleep(draw.random() / 100)
                writer.close()
                writer = None
        if writer:
            writer.close()

    numbers = iter(range(count))
    draw = random.Random(0)
    outcomes = Counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    await asyncio.sleep(1)
    print(
        f"after {count:>7,} requests: {megabytes(pid):.1f} MB\noutcomes: {dict(outcomes)}; still held: {held(port):g}"
    )


def main(count: str = "200000") -> None:
    raise_file_limit()
    with tempfile.TemporaryDirectory() as folder, truth_server(100, 1000) as upstream:
        settings = SETTINGS.format(urls=json.dumps([f"http://127.0.0.1:{upstream}"]), slots=STREAMS)
        command, port, (key,) = configured(Path(folder), settings, "t")
        with running(command, port) as gateway:
            uvloop.run(hold_streams(port, key, gateway.pid))
    ports = [free_port(), free_port()]
    sims = [[*TRILEMMA, "sim", "--port", port, "--seed", port, *FAULTS.split(), *QUICK.split()] for port in ports]
    with tempfile.TemporaryDirectory() as folder, running(sims[0], ports[0]), running(sims[1], ports[1]):
        settings = SETTINGS.format(urls=json.dumps([f"http://127.0.0.1:{port}" for port in ports]), slots=24)
        command, port, (key,) = configured(Path(folder), settings, "t")
        with running(command, port) as gateway:
            uvloop.run(churn(port, key, gateway.pid, int(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])
