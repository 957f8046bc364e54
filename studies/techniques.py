"""Five techniques on a real local engine, each on against off, beside the twin's prediction and the usual claim.

usage: python -m studies.techniques [FOLDER]     a folder of an earlier try goes on where that stopped
"""

import contextlib
import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from scripts.install_engines import download
from studies.techniques_page import FIGURES, page
from studies.tools import enter, kept, publish, records, trilemma
from tests import engines

THREADS, SLOTS, DRAFTED, HOURLY_USD = 2, 4, 3, 0.10
ALONE, TOGETHER = "--concurrency 1 --requests 36 --blocks 6", f"--concurrency {SLOTS} --requests 48 --blocks 6"
LONG = "Answer, and then explain in detail how you know.", 32
SHORT = "Answer in one short sentence.", 16
CHATML = '''TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
'''
STAGES = ((1, 20, 24), (1, 130, 6), (2, 60, 12), (4, 20, 24), (4, 100, 6))  # at a time, tokens in, tokens out
STRETCHES = 1, 1.5, 0.7  # of the prompts, in each round of those stages


class Trial(NamedTuple):
    """Each side is a variant for `compare`, and the techniques that `predict` is told of for it."""

    title: str
    off: tuple[str, list[str]]
    on: tuple[str, list[str]]
    figure: str
    claim: tuple[float, float] | None  # how many times better it is said to get; None is as much as replies shrink
    load: str = ALONE
    twin: str = "twin-llama"


def write_golden_set(file: str, instruction: str, limit: int) -> None:
    """Three questions about each of twelve made-up traders, all listed in the system prompt."""
    draw = random.Random(0)
    goods = "apples rope tea nails soap wool glass rice paint salt books candles".split()  # noqa: SIM905
    towns = "Oslo Lima Cairo Paris Tokyo Rome Delhi Berlin Madrid Sydney Boston Dublin".split()  # noqa: SIM905
    names = "Anna Boris Clara David Elena Frank Greta Hugo Irene Jonas Karin Leo".split()  # noqa: SIM905
    traders = list(zip(names, goods, towns, strict=True))
    facts = " ".join(f"{name} sells {load} in {town}." for name, load, town in traders)
    cases = [
        case
        for name, load, town in traders
        for case in (
            (f"What does {name} sell?", load),
            (f"In which city is {name}?", town),
            (f"Who sells {load}?", name),
        )
    ]
    draw.shuffle(cases)
    shared = {"system": facts, "max_tokens": limit, "temperature": 0}
    Path(file).write_text(
        "\n".join(json.dumps(shared | {"prompt": f"{own} {instruction}", "contains": right}) for own, right in cases)
    )


@contextlib.contextmanager
def llama(files: dict[str, str], *flags: object) -> Iterator[str]:
    own = ["-t", THREADS, "-c", 4096, "--parallel", SLOTS, "--chat-template", "chatml", *flags]
    with engines.llama_cpp(Path.cwd(), files["q8"], *own) as url:
        yield url


def warm(*server: object, slots: int = 1) -> None:
    """Each slot then has the system prompt."""
    load = "--concurrency", slots, "--requests", slots, "--warmup", 0, "--output-tokens", 1
    trilemma("bench", *server, "--golden", "long.jsonl", *load)


def fitted(name: str, *server: object) -> dict:
    """On cores whose speed drifts, `fit` may refuse so few runs. It then gets more, with other lengths."""
    runs, flags = [], ("--prefix-cache", "--max-sequences", SLOTS, "--out", f"{name}.twin.json")
    for stretch in STRETCHES:
        for together, given, made in STAGES:
            lengths = "--input-tokens", round(given * stretch), "--output-tokens", made
            load = "--concurrency", together, "--requests", 12, "--warmup", 0
            runs.append(trilemma("bench", *server, *load, *lengths)["run"])
        if "error" not in (twin := trilemma("fit", *runs, *flags, may_refuse=stretch != STRETCHES[-1])):
            break
    return twin


def acceptance(url: str) -> dict:
    """The chance that a drafted token is taken if those before it were, from the server's own counts."""
    drafted = taken = 0
    for row in map(json.loads, Path("long.jsonl").read_text().splitlines()[:6]):
        messages = [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}]
        body = json.dumps({"messages": messages, "max_tokens": row["max_tokens"], "temperature": 0})
        timings = json.loads(engines.get(f"{url}/v1/chat/completions", body.encode()))["timings"]
        drafted, taken = drafted + timings["draft_n"], taken + timings["draft_n_accepted"]

    def error(chance: float) -> float:
        return abs(statistics.fmean(chance**place for place in range(1, DRAFTED + 1)) - taken / drafted)

    return {"percent": min(range(1, 100), key=lambda percent: error(percent / 100))}


def compared(name: str, trial: Trial) -> dict:
    sides = "--golden", "long.jsonl", "--variant", f"off {trial.off[0]}", "--variant", f"on {trial.on[0]}"
    metrics = (f"--metric={figure}" for figure in FIGURES)
    flags = f"{trial.load} --warmup 0 --golden-ignore-case --price-replica-hour {HOURLY_USD} --html {name}.html"
    return trilemma("compare", *sides, *metrics, *flags.split())


def used(comparison: dict, side: str) -> dict[str, float]:
    """The mean tokens of a side's requests."""
    blocks = Path(comparison["run"]).glob(f"*-{side}")
    own = [row for block in blocks for row in records(block) if not row["error"]]
    return {kind: statistics.fmean(row[f"{kind}_tokens"] or 0 for row in own) for kind in ("input", "output", "cached")}


def predicted(trial: Trial, tokens: dict[str, float], techniques: list[str]) -> dict[str, float]:
    server = json.loads(Path(twin := f"{trial.twin}.twin.json").read_text())["server"]
    given = round((tokens["input"] - server["template_tokens"]) / server["token_ratio"])
    load = *trial.load.split()[:2], "--requests", 400, "--warmup", 0, "--price-replica-hour", HOURLY_USD
    lengths = "--input-tokens", given, "--output-tokens", round(tokens["output"])
    own = trilemma("predict", twin, *load, *lengths, *(f"--technique={technique}" for technique in techniques))
    return {f"{metric}.p50": own["latency_ms"][metric]["p50"] for metric in ("ttft", "tpot", "e2e")} | {
        "throughput.tokens": own["throughput"]["output_tokens"]["per_s"],
        "cost.mean": own["cost_usd"]["per_request"],
    }


def resident_mb(file: str) -> float:
    runners = psutil.Process(engines.PIDS["ollama"]).children(recursive=True)
    return sum(own.memory_info().rss for own in runners if file in own.cmdline()) / 1e6


def tried(name: str, trial: Trial, hit: str | None = None) -> dict:
    """The twin is told only of the side that is off, of its lengths, and of what the technique is."""
    comparison = kept(name, lambda: compared(name, trial))
    off, on = used(comparison, "off"), used(comparison, "on")
    shrinks = off["output"] / on["output"]
    facts = {"hit": hit or f"{on['cached'] / on['input']:.0%}", "by": f"{1 - 1 / shrinks:.0%}"}
    guesses = [predicted(trial, off, [own.format(**facts) for own in side[1]]) for side in (trial.off, trial.on)]
    return {"trial": trial, "changes": comparison["changes"], "predicted": guesses, "shrinks": shrinks} | facts


def on_llama(files: dict[str, str]) -> Iterator[dict]:
    cached = ["prompt-cache hit={hit} prefix={hit}"]
    draft = f"-md {files['draft']} --spec-type draft-simple --spec-draft-n-max {DRAFTED} --spec-draft-p-min 0".split()
    with llama(files) as url:
        kept("fit-llama", lambda: fitted("twin-llama", url, "--ignore-eos"))
        warm(url, slots=SLOTS)
        plain, uncached = (f"url={url}", cached), (f"url={url} body=cache_prompt=false", [])
        yield tried("caching", Trial("Prompt caching", uncached, plain, "ttft.p50", (2, 10)))
        with llama(files, *draft) as other:
            chance, cost = kept("acceptance", lambda: acceptance(other))["percent"], 135 / 362
            said = f"speculative acceptance={chance}% draft-tokens={DRAFTED} draft-cost={cost:.0%}"
            on = f"url={other}", [*cached, said]
            yield tried("speculation", Trial("Speculative decoding", plain, on, "tpot.p50", (2, 3))) | {"said": said}
        for name, title, flags, said in (
            ("batching", "against batches that run to their end", ["--no-cont-batching"], "batching=dynamic"),
            ("one-slot", "against one request at a time", ["--parallel", 1], "sequences=1"),
        ):
            with llama(files, *flags) as other:
                warm(other, slots=SLOTS)
                warm(url, slots=SLOTS)
                off = f"url={other}", [*cached, f"continuous-batching {said}"]
                yield tried(
                    name, Trial(f"Continuous batching, {title}", off, plain, "throughput.tokens", (2, 10), TOGETHER)
                )
        on = f"url={url} golden=short.jsonl", [*cached, "shorter-outputs by={by}"]
        yield tried("shaping", Trial("Output shaping", plain, on, "e2e.p50", None))


def on_ollama(url: str, files: dict[str, str], hit: str) -> dict:
    """It caches prompts without saying so, so the share is the one that llama.cpp reported."""
    kept("fit-ollama", lambda: fitted("twin-ollama", url, "--api", "ollama", "--model", "f16"))
    for model in ("f16", "q8"):
        warm(url, "--model", model)
    smaller = Path(files["f16"]).stat().st_size / Path(files["q8"]).stat().st_size
    cached, said = "prompt-cache hit={hit} prefix={hit}", f"quantization speedup={smaller:.2f}"
    off, on = (f"url={url} api=ollama model={model}" for model in ("f16", "q8"))
    trial = Trial(
        "Quantization", (off, [cached]), (on, [cached, said]), "throughput.tokens", (2, 3), twin="twin-ollama"
    )
    memory = kept("memory", lambda: {model: resident_mb(files[model]) for model in ("f16", "q8")})
    return tried("quantization", trial, hit) | {"said": said, "memory": memory, "smaller": smaller}


def main() -> None:
    enter(__doc__, "study-techniques")
    download("HuggingFaceTB/SmolLM2-360M-Instruct", engines.FOLDER / "model-360m")
    write_golden_set("long.jsonl", *LONG)
    write_golden_set("short.jsonl", *SHORT)
    with engines.ollama_with(Path.cwd(), SLOTS) as (url, convert):
        settings = f"{CHATML}PARAMETER num_thread {THREADS}"
        files = {"f16": convert("f16", "model-360m", settings, None), "q8": convert("q8", "model-360m", settings)}
        files["draft"] = convert("draft", "model", "")
        *first, shaping = on_llama(files)
        quantization = on_ollama(url, files, first[0]["hit"])
    publish("study-techniques.md", *page([*first, quantization, shaping]))


if __name__ == "__main__":
    main()
