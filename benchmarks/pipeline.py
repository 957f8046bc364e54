"""An assistant's stages side by side and one after another, measured by `bench` through a real gateway.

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

from benchmarks.gateways import TRILEMMA, configured, free_port, running

DOCS = Path(__file__).absolute().parent.parent / "docs"
MODEL_MS = 100
HEAD = """
[pools.p]
url = "http://127.0.0.1:{upstream}"
[tracing]
record = true
[assistants.bot]
model = "m"
"""
CASES = ((150, 40, 30, 60, 80), (60, 80, 120, 30, 80), (60, 80, 20, 120, 80))
STAGES = ("stages.routing", "stages.context", "stages.cache", "stages.guardrail", "plugins.p")
REAL = """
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
    "All local": '[assistants.bot.plugins.other]\nfunction = "{here}:sleep_0"\nexamples = ["Will it rain?"]\n',
    "A model routes, and one guards": 'model = "guard"\n[assistants.bot.routing]\npicker = "picker"\nsmall = "m"\n',
}


def __getattr__(name: str) -> object:
    """sleep_80 waits for 80 ms, and vary_80 for 20 to 140."""
    kind, _, ms = name.partition("_")
    if kind not in ("sleep", "vary"):
        raise AttributeError(name)

    async def stage(request: dict) -> None:
        await asyncio.sleep(int(ms) / 1000 * (random.uniform(0.25, 1.75) if kind == "vary" else 1))

    return stage


def output_of(*command: object, folder: Path) -> dict:
    done = subprocess.run([*TRILEMMA, *map(str, command), "--json"], cwd=folder, capture_output=True, check=False)
    return json.loads(done.stdout) if done.stdout else sys.exit(done.stderr.decode())


def measured(folder: Path, settings: str, load: str, *flags: str) -> tuple[dict, dict]:
    """What the client saw, and the gateway's own report."""
    with tempfile.TemporaryDirectory() as runs:
        command, port, _ = configured(folder, settings)
        with running([*command, "--out", runs, *flags], port):
            subprocess.run(
                [*TRILEMMA, "bench", f"http://127.0.0.1:{port}", "--model=m", "--requests=1"],
                cwd=folder,
                capture_output=True,
                check=False,
            )
            seen = output_of(
                "bench",
                f"http://127.0.0.1:{port}",
                "--model=bot",
                "--warmup=0",
                "--workers=1",
                *load.split(),
                folder=folder,
            )
        report = output_of("report", runs, folder=folder)
        report["formula"] = output_of("explain", runs, "--ignore", "gateway chat", folder=folder).get("formula")
    return seen, report


def formula(folder: Path, head: str) -> None:
    def staged(kind: str, delays: tuple[int, ...]) -> str:
        lines = (
            f'{name} = {{ function = "benchmarks.pipeline:{kind}_{ms}" }}'
            for name, ms in zip(STAGES, delays, strict=True)
        )
        return head + "\n".join(lines)

    load = "--rate 10 --requests 100 --output-tokens 5"
    print(
        "| Routing, context, cache, guardrail, plugin | Order | Formula | TTFT p50 | p95 | Error at p50 |\n"
        + "|---" * 6
        + "|"
    )
    for delays in CASES:
        routing, context, cache, guardrail, plugin = delays
        for order, ms in (
            ("parallel", max(routing, context + max(cache, guardrail)) + plugin),
            ("serial", sum(delays)),
        ):
            ttft = measured(folder, staged("sleep", delays), load, *(["--serial"] if order == "serial" else []))[0][
                "latency_ms"
            ]["ttft"]
            ms += MODEL_MS
            cells = f"{ms} ms | {ttft['p50']:.1f} ms | {ttft['p95']:.1f} ms | {ttft['p50'] / ms - 1:+.1%}"
            print(f"| {', '.join(map(str, delays))} | {order} | {cells} |", flush=True)
    print("\n" + measured(folder, staged("vary", (120, 50, 60, 60, 80)), load.replace("100", "300"))[1]["formula"])


def with_questions(folder: Path, count: int) -> str:
    """Sentences of the docs, each once."""
    subprocess.run([*TRILEMMA, "index", DOCS, "--out", folder / "index"], check=True, capture_output=True)
    text = " ".join(page.read_text() for page in sorted(DOCS.glob("*.md")))
    sentences = sorted(set(re.findall(r"(?<![\w,] )(?<!\w)[A-Z][a-zA-Z ,']{25,140}(?=[.;:])", text)))
    rows = (
        json.dumps({"prompt": f"What does this mean: {sentence}?"})
        for sentence in random.Random(0).sample(sentences, count)
    )
    (folder / "questions.jsonl").write_text("\n".join(rows))
    return "--prompts questions.jsonl --output-tokens 5"


def real(folder: Path, head: str) -> None:
    load = with_questions(folder, 80) + " --concurrency 1 --requests 80"
    print("| Stages | Order | Until the plugins | TTFT p50 | p95 | Each stage's median, ms |\n" + "|---" * 6 + "|")
    for name, more in ROUTED.items():
        for order in ("parallel", "serial"):
            settings = head + REAL + more.format(here="benchmarks.pipeline")
            seen, report = measured(folder, settings, load, *(["--serial"] if order == "serial" else []))
            ttft = seen["latency_ms"]["ttft"]
            stages = report["assistant"]["stages"]
            each = ", ".join(f"{stage} {figures['time_ms']['p50']:.1f}" for stage, figures in stages.items())
            cells = f"{stages['plugins']['start_ms']:.1f} ms | {ttft['p50']:.0f} ms | {ttft['p95']:.0f} ms | {each}"
            print(
                f"| {name} | {order} | {cells} | {report['assistant']['outcomes']} {report['assistant']['degraded']}",
                flush=True,
            )


def overload(folder: Path, head: str) -> None:
    prompts = with_questions(folder, 300) + " --salt-prompts --duration 15s"
    print("| Requests a second | Served | Shed | Other failures | Degraded | TTFT p50 | p95 |\n" + "|---" * 7 + "|")
    for rate in (1, 10, 40, 160):
        seen = measured(folder, head + REAL, f"{prompts} --rate {rate} --target degraded<50%")[0]
        requests = seen["requests"]
        ttft = seen["latency_ms"]["ttft"]
        shed = requests["failures"].get("shed", 0)
        shares = (
            shed / requests["sent"],
            (requests["failed"] - shed) / requests["sent"],
            seen["targets"][0]["measured"],
        )
        cells = " | ".join([*(f"{share:.0%}" for share in shares), *(f"{ttft[q]:.0f} ms" for q in ("p50", "p95"))])
        print(f"| {rate} | {requests['ok'] / 15:.1f} | {cells} |", flush=True)


async def scripted(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """A model server whose every reply takes MODEL_MS, and is what the stage that asked wants to hear."""
    while head := await reader.readline():
        head += await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head)
        asked = json.loads(await reader.readexactly(int(length[1]))) if length else {}
        await asyncio.sleep(MODEL_MS / 1000 if asked else 0)
        said = {"content": {"guard": "safe", "picker": '{"hard": false}'}.get(asked.get("model"), "An answer [1].")}
        choice = {"index": 0, "delta" if asked.get("stream") else "message": said, "finish_reason": "stop"}
        body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 5}})
        body = f"data: {body}\n\ndata: [DONE]\n\n" if asked.get("stream") else body
        writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())


async def serve(port: int) -> None:
    await (await asyncio.start_server(scripted, "127.0.0.1", port)).serve_forever()


def main(what: str, *more: str) -> None:
    if what == "serve":
        return asyncio.run(serve(int(more[0])))
    upstream = free_port()
    with (
        running([sys.executable, "-m", __spec__.name, "serve", upstream], upstream),
        tempfile.TemporaryDirectory() as folder,
    ):
        return {"formula": formula, "real": real, "overload": overload}[what](
            Path(folder), HEAD.format(upstream=upstream)
        )


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
