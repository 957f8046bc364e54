"""Measures an assistant's stages in parallel and in series, with `bench` through a real gateway.

usage: python -m benchmarks.pipeline formula|real|overload

formula   Stages that sleep for known times, against the formula; and what `explain` makes of the spans.
real      The real stages over this project's docs: patterns, embeddings, a classifier, search and reranking. The
          models that write and route are a server with a TTFT of 100 ms. Every question is new, so none is cached.
overload  The real stages at several times what the local models can do.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import TRILEMMA, configure_gateway, free_port, print_header, print_row, running

DOCS = Path(__file__).absolute().parent.parent / "docs"
MODEL_MS = 100
BASE_SETTINGS = """
[pools.p]
url = "http://127.0.0.1:{upstream}"
[tracing]
record = true
[assistants.bot]
model = "m"
"""
CASES = ((150, 40, 30, 60, 80), (60, 80, 120, 30, 80), (60, 80, 20, 120, 80))  # the milliseconds of each of STAGES
STAGES = ("stages.routing", "stages.context", "stages.cache", "stages.guardrail", "plugins.p")
REAL_STAGES = """
rules = { redact = ["personal"], block = ["secret"] }
context = {}
cache = { semantic = true }
plugins.docs = { index = "index" }
[assistants.bot.guardrail]
topics = { investing = ["Which stocks should I buy?"] }
classifier = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
labels = ["NEGATIVE"]
threshold = 1
"""
ROUTED = {
    "All local": """
[assistants.bot.plugins.other]
function = "benchmarks.pipeline:sleep_0"
examples = ["Will it rain?"]
""",
    "A model routes, and one guards": """
model = "guard"
[assistants.bot.routing]
picker = "picker"
small = "m"
""",
}


class Measurement(NamedTuple):
    """The client's summary of a load, the gateway's own report, and the formula that `explain` found."""

    client: dict
    gateway: dict
    formula: str | None


def __getattr__(name: str) -> object:
    """Returns a stage for the gateway to import: `sleep_80` waits for 80 ms, and `vary_80` for 20 to 140 ms."""
    kind, _, milliseconds = name.partition("_")
    if kind not in ("sleep", "vary"):
        raise AttributeError(name)

    async def stage(request: dict) -> None:
        factor = random.uniform(0.25, 1.75) if kind == "vary" else 1
        await asyncio.sleep(int(milliseconds) / 1000 * factor)

    return stage


def run_in(folder: Path, *arguments: object) -> dict:
    """Runs a command in a folder, and returns its JSON."""
    done = subprocess.run([*TRILEMMA, *map(str, arguments), "--json"], cwd=folder, capture_output=True)
    if not done.stdout:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)


def measure(folder: Path, settings: str, load: str, order: str = "parallel") -> Measurement:
    """Sends a load to the assistant on a new gateway, whose stages run in "parallel" or "serial" order."""
    with tempfile.TemporaryDirectory() as runs:
        command, port, _ = configure_gateway(folder, settings)
        command += ["--out", runs]
        if order == "serial":
            command.append("--serial")
        url = f"http://127.0.0.1:{port}"
        with running(command, port):
            warmup = [*TRILEMMA, "bench", url, "--model=m", "--requests=1"]
            subprocess.run(warmup, cwd=folder, capture_output=True)
            client = run_in(folder, "bench", url, "--model=bot", "--warmup=0", "--workers=1", *load.split())
        report = run_in(folder, "report", runs)
        explanation = run_in(folder, "explain", runs, "--ignore", "gateway chat")
    return Measurement(client, report, explanation.get("formula"))


def sleeping_stages(kind: str, delays_ms: tuple[int, ...]) -> str:
    """Returns settings in which each of STAGES only waits."""
    return "\n".join(
        f'{stage} = {{ function = "benchmarks.pipeline:{kind}_{delay_ms}" }}'
        for stage, delay_ms in zip(STAGES, delays_ms, strict=True)
    )


def print_formula_check(folder: Path, base_settings: str) -> None:
    """Prints the TTFT of sleeping stages beside the formula's, and then the formula that `explain` finds."""
    load = "--rate 10 --output-tokens 5"
    print_header("Routing, context, cache, guardrail, plugin", "Order", "Formula", "TTFT p50", "p95", "Error at p50")
    for delays_ms in CASES:
        routing, context, cache, guardrail, plugin = delays_ms
        expected_by_order = {
            "parallel": max(routing, context + max(cache, guardrail)) + plugin + MODEL_MS,
            "serial": sum(delays_ms) + MODEL_MS,
        }
        settings = base_settings + sleeping_stages("sleep", delays_ms)
        for order, expected_ms in expected_by_order.items():
            ttft = measure(folder, settings, f"{load} --requests 100", order).client["latency_ms"]["ttft"]
            print_row(
                ", ".join(map(str, delays_ms)),
                order,
                f"{expected_ms} ms",
                f"{ttft['p50']:.1f} ms",
                f"{ttft['p95']:.1f} ms",
                f"{ttft['p50'] / expected_ms - 1:+.1%}",
            )
    settings = base_settings + sleeping_stages("vary", (120, 50, 60, 60, 80))
    print()
    print(measure(folder, settings, f"{load} --requests 300").formula)


def prepare_questions(folder: Path, count: int) -> str:
    """Indexes the docs, writes questions about distinct sentences of them, and returns the flags that send those."""
    subprocess.run([*TRILEMMA, "index", DOCS, "--out", folder / "index"], check=True, capture_output=True)
    text = " ".join(page.read_text() for page in sorted(DOCS.rglob("*.md")))
    sentences = sorted(set(re.findall(r"(?<![\w,] )(?<!\w)[A-Z][a-zA-Z ,']{25,140}(?=[.;:])", text)))
    chosen = random.Random(0).sample(sentences, count)
    lines = [json.dumps({"prompt": f"What does this mean: {sentence}?"}) for sentence in chosen]
    (folder / "questions.jsonl").write_text("\n".join(lines))
    return "--prompts questions.jsonl --output-tokens 5"


def print_real_stages(folder: Path, base_settings: str) -> None:
    """Prints the times of the real stages, with one request at a time."""
    load = prepare_questions(folder, 80) + " --concurrency 1 --requests 80"
    print_header("Stages", "Order", "Until the plugins", "TTFT p50", "p95", "Each stage's median, ms", "Outcomes")
    for name, routing_settings in ROUTED.items():
        for order in ("parallel", "serial"):
            measurement = measure(folder, base_settings + REAL_STAGES + routing_settings, load, order)
            ttft = measurement.client["latency_ms"]["ttft"]
            assistant = measurement.gateway["assistant"]
            stages = assistant["stages"]
            print_row(
                name,
                order,
                f"{stages['plugins']['start_ms']:.1f} ms",
                f"{ttft['p50']:.0f} ms",
                f"{ttft['p95']:.0f} ms",
                ", ".join(f"{stage} {figures['time_ms']['p50']:.1f}" for stage, figures in stages.items()),
                f"{assistant['outcomes']} {assistant['degraded']}",
            )


def print_overload(folder: Path, base_settings: str) -> None:
    """Prints what the real stages serve, shed and degrade at rising rates."""
    seconds = 15
    load = prepare_questions(folder, 300) + f" --salt-prompts --duration {seconds}s --target degraded<50%"
    print_header("Requests a second", "Served", "Shed", "Other failures", "Degraded", "TTFT p50", "p95")
    for rate in (1, 10, 40, 160):
        summary = measure(folder, base_settings + REAL_STAGES, f"{load} --rate {rate}").client
        requests = summary["requests"]
        ttft = summary["latency_ms"]["ttft"]
        shed = requests["failures"].get("shed", 0)
        print_row(
            rate,
            f"{requests['ok'] / seconds:.1f}",
            f"{shed / requests['sent']:.0%}",
            f"{(requests['failed'] - shed) / requests['sent']:.0%}",
            f"{summary['targets'][0]['measured']:.0%}",
            f"{ttft['p50']:.0f} ms",
            f"{ttft['p95']:.0f} ms",
        )


def model_reply(request: dict) -> str:
    """Returns the body of a reply that says what the stage that asked wants to hear."""
    answers = {"guard": "safe", "picker": '{"hard": false}'}
    message = {"content": answers.get(request.get("model"), "An answer [1].")}
    key = "delta" if request.get("stream") else "message"
    choice = {"index": 0, key: message, "finish_reason": "stop"}
    body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 5}})
    return f"data: {body}\n\ndata: [DONE]\n\n" if request.get("stream") else body


async def answer_requests(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answers each request on a connection after MODEL_MS, and one without a body at once."""
    while head := await reader.readline():
        head += await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head)
        request = json.loads(await reader.readexactly(int(length[1]))) if length else {}
        await asyncio.sleep(MODEL_MS / 1000 if request else 0)
        body = model_reply(request)
        writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())


async def serve_model(port: int) -> None:
    """Runs the scripted model server."""
    server = await asyncio.start_server(answer_requests, "127.0.0.1", port)
    await server.serve_forever()


def main(what: str, *arguments: str) -> None:
    """Runs one benchmark. The model server is this module again, in another process, as `serve PORT`."""
    if what == "serve":
        asyncio.run(serve_model(int(arguments[0])))
        return
    benchmark = {"formula": print_formula_check, "real": print_real_stages, "overload": print_overload}[what]
    upstream = free_port()
    server = [sys.executable, "-m", "benchmarks.pipeline", "serve", upstream]
    with running(server, upstream), tempfile.TemporaryDirectory() as folder:
        benchmark(Path(folder), BASE_SETTINGS.format(upstream=upstream))


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    main(*sys.argv[1:])
