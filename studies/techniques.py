"""Measures five techniques on a real local engine, and sets each beside the twin's prediction and the usual claim.

usage: python -m studies.techniques [FOLDER]

Given the folder of an interrupted study, it continues where that stopped.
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
from studies.techniques_page import FIGURES, QuantizedSizes, TrialResult, format_results
from studies.tools import enter_folder, publish, read_records, run_once, trilemma
from tests import engines

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
THREADS = 2
SLOTS = 4
DRAFT_TOKENS = 3
DRAFT_COST = 135 / 362  # the draft model's share of the parameters
HOURLY_USD = 0.10
CHATML = '''TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
'''
# The twin is fitted to runs of these shapes: concurrency, input tokens and output tokens.
FIT_SHAPES = ((1, 20, 24), (1, 130, 6), (2, 60, 12), (4, 20, 24), (4, 100, 6))
INPUT_SCALES = (1, 1.5, 0.7)  # one for each round of those runs
PROMPT_CACHE = "prompt-cache hit={hit} prefix={hit}"
TRADERS = (
    ("Anna", "apples", "Oslo"),
    ("Boris", "rope", "Lima"),
    ("Clara", "tea", "Cairo"),
    ("David", "nails", "Paris"),
    ("Elena", "soap", "Tokyo"),
    ("Frank", "wool", "Rome"),
    ("Greta", "glass", "Delhi"),
    ("Hugo", "rice", "Berlin"),
    ("Irene", "paint", "Madrid"),
    ("Jonas", "salt", "Sydney"),
    ("Karin", "books", "Boston"),
    ("Leo", "candles", "Dublin"),
)


class Side(NamedTuple):
    """One side of a trial: its settings for `compare --variant`, and its values for `predict --technique`.

    In a technique, {hit} stands for the measured share of cached input, and {by} for how much the replies shrank.
    """

    variant: str
    techniques: list[str]


class Trial(NamedTuple):
    """A comparison of one technique, off against on. `figure` and `claim` are as in TrialResult."""

    name: str
    title: str
    off: Side
    on: Side
    figure: str
    claim: tuple[float, float] | None
    concurrency: int = 1
    requests: int = 36
    twin: str = "twin-llama"


def write_golden_set(file: str, instruction: str, max_tokens: int) -> None:
    """Writes three questions about each made-up trader. The system prompt holds all the answers."""
    facts = " ".join(f"{name} sells {goods} in {town}." for name, goods, town in TRADERS)
    cases = []
    for name, goods, town in TRADERS:
        cases.append((f"What does {name} sell?", goods))
        cases.append((f"In which city is {name}?", town))
        cases.append((f"Who sells {goods}?", name))
    random.Random(0).shuffle(cases)
    shared = {"system": facts, "max_tokens": max_tokens, "temperature": 0}
    rows = [shared | {"prompt": f"{question} {instruction}", "contains": answer} for question, answer in cases]
    Path(file).write_text("\n".join(map(json.dumps, rows)))


@contextlib.contextmanager
def serve_llama(model_file: str, *extra_flags: object) -> Iterator[str]:
    """Runs llama.cpp's server with the study's settings, and yields its URL."""
    flags = ["-t", THREADS, "-c", 4096, "--parallel", SLOTS, "--chat-template", "chatml", *extra_flags]
    with engines.llama_cpp(Path.cwd(), model_file, *flags) as url:
        yield url


def warm_cache(*server: object, slots: int = 1) -> None:
    """Puts the system prompt into the cache of each slot."""
    load = f"--concurrency {slots} --requests {slots} --warmup 0 --output-tokens 1"
    trilemma("bench", *server, "--golden", "long.jsonl", *load.split())


def fit_twin(name: str, *server: object) -> dict:
    """Fits a twin to short runs. On cores whose speed drifts, `fit` may refuse so few, and then gets another round."""
    flags = ("--prefix-cache", "--max-sequences", SLOTS, "--out", f"{name}.twin.json")
    runs = []
    for scale in INPUT_SCALES:
        for concurrency, input_tokens, output_tokens in FIT_SHAPES:
            load = f"--concurrency {concurrency} --requests 12 --warmup 0"
            lengths = f"--input-tokens {round(input_tokens * scale)} --output-tokens {output_tokens}"
            runs.append(trilemma("bench", *server, *load.split(), *lengths.split())["run"])
        is_last_round = scale == INPUT_SCALES[-1]
        twin = trilemma("fit", *runs, *flags, may_refuse=not is_last_round)
        if "error" not in twin:
            break
    return twin


def measure_acceptance(url: str) -> dict:
    """Returns the chance that a drafted token is accepted if those before it were, from the server's own counts."""
    drafted = 0
    accepted = 0
    for case in map(json.loads, Path("long.jsonl").read_text().splitlines()[:6]):
        messages = [{"role": "system", "content": case["system"]}, {"role": "user", "content": case["prompt"]}]
        body = json.dumps({"messages": messages, "max_tokens": case["max_tokens"], "temperature": 0})
        timings = json.loads(engines.get(f"{url}/v1/chat/completions", body.encode()))["timings"]
        drafted += timings["draft_n"]
        accepted += timings["draft_n_accepted"]

    def error(percent: int) -> float:
        expected_share = statistics.fmean((percent / 100) ** position for position in range(1, DRAFT_TOKENS + 1))
        return abs(expected_share - accepted / drafted)

    return {"percent": min(range(1, 100), key=error)}


def compare_sides(trial: Trial) -> dict:
    """Runs the live comparison of a trial's two sides."""
    variants = ("--variant", f"off {trial.off.variant}", "--variant", f"on {trial.on.variant}")
    metrics = [f"--metric={figure}" for figure in FIGURES]
    load = f"--concurrency {trial.concurrency} --requests {trial.requests} --blocks 6 --warmup 0"
    flags = f"--golden long.jsonl --golden-ignore-case --price-replica-hour {HOURLY_USD} --html {trial.name}.html"
    return trilemma("compare", *variants, *metrics, *load.split(), *flags.split())


def mean_tokens(comparison: dict, side: str) -> dict[str, float]:
    """Returns the mean input, output and cached tokens of one side's successful requests."""
    blocks = Path(comparison["run"]).glob(f"*-{side}")
    records = [record for block in blocks for record in read_records(block) if not record["error"]]
    return {
        kind: statistics.fmean(record[f"{kind}_tokens"] or 0 for record in records)
        for kind in ("input", "output", "cached")
    }


def predict_figures(trial: Trial, tokens: dict[str, float], techniques: list[str]) -> dict[str, float]:
    """Returns the twin's figures for requests of these lengths, with these techniques."""
    twin = Path(f"{trial.twin}.twin.json")
    server = json.loads(twin.read_text())["server"]
    input_tokens = round((tokens["input"] - server["template_tokens"]) / server["token_ratio"])
    load = f"--concurrency {trial.concurrency} --requests 400 --warmup 0 --price-replica-hour {HOURLY_USD}"
    lengths = f"--input-tokens {input_tokens} --output-tokens {round(tokens['output'])}"
    technique_flags = [f"--technique={technique}" for technique in techniques]
    prediction = trilemma("predict", twin, *load.split(), *lengths.split(), *technique_flags)
    figures = {f"{metric}.p50": prediction["latency_ms"][metric]["p50"] for metric in ("ttft", "tpot", "e2e")}
    figures["throughput.tokens"] = prediction["throughput"]["output_tokens"]["per_s"]
    figures["cost.mean"] = prediction["cost_usd"]["per_request"]
    return figures


def run_trial(trial: Trial, cached_share: str | None = None) -> TrialResult:
    """Measures and predicts both sides. The twin gets only the lengths of the off side, and the technique's figures."""
    comparison = run_once(trial.name, lambda: compare_sides(trial))
    off_tokens = mean_tokens(comparison, "off")
    on_tokens = mean_tokens(comparison, "on")
    length_ratio = off_tokens["output"] / on_tokens["output"]
    cached_share = cached_share or f"{on_tokens['cached'] / on_tokens['input']:.0%}"

    def predict(side: Side) -> dict[str, float]:
        techniques = [text.format(hit=cached_share, by=f"{1 - 1 / length_ratio:.0%}") for text in side.techniques]
        return predict_figures(trial, off_tokens, techniques)

    return TrialResult(
        title=trial.title,
        figure=trial.figure,
        claim=trial.claim,
        changes=comparison["changes"],
        predicted_off=predict(trial.off),
        predicted_on=predict(trial.on),
        cached_share=cached_share,
        length_ratio=length_ratio,
    )


def plain_side(url: str) -> Side:
    """Returns the side that uses a llama.cpp server as it is, with its prompt cache."""
    return Side(f"url={url}", [PROMPT_CACHE])


def try_caching(url: str) -> TrialResult:
    """Measures prompt caching."""
    off = Side(f"url={url} body=cache_prompt=false", [])
    return run_trial(Trial("caching", "Prompt caching", off, plain_side(url), "ttft.p50", (2, 10)))


def try_speculation(url: str, files: dict[str, str]) -> TrialResult:
    """Measures speculative decoding, on a second server that has a draft model."""
    flags = f"--spec-type draft-simple --spec-draft-n-max {DRAFT_TOKENS} --spec-draft-p-min 0"
    with serve_llama(files["q8"], "-md", files["draft"], *flags.split()) as drafting_url:
        acceptance = run_once("acceptance", lambda: measure_acceptance(drafting_url))["percent"]
        technique = f"speculative acceptance={acceptance}% draft-tokens={DRAFT_TOKENS} draft-cost={DRAFT_COST:.0%}"
        on = Side(f"url={drafting_url}", [PROMPT_CACHE, technique])
        result = run_trial(Trial("speculation", "Speculative decoding", plain_side(url), on, "tpot.p50", (2, 3)))
    result.twin_setting = technique
    return result


def try_batching(url: str, files: dict[str, str]) -> list[TrialResult]:
    """Measures continuous batching against two servers that lack it."""
    baselines = (
        ("batching", "batches that run to their end", ["--no-cont-batching"], "batching=dynamic"),
        ("one-slot", "one request at a time", ["--parallel", "1"], "sequences=1"),
    )
    results = []
    for name, description, server_flags, twin_setting in baselines:
        with serve_llama(files["q8"], *server_flags) as baseline_url:
            warm_cache(baseline_url, slots=SLOTS)
            warm_cache(url, slots=SLOTS)
            title = f"Continuous batching, against {description}"
            off = Side(f"url={baseline_url}", [PROMPT_CACHE, f"continuous-batching {twin_setting}"])
            on = plain_side(url)
            trial = Trial(name, title, off, on, "throughput.tokens", (2, 10), concurrency=SLOTS, requests=48)
            results.append(run_trial(trial))
    return results


def try_shaping(url: str) -> TrialResult:
    """Measures asking for shorter replies."""
    on = Side(f"url={url} golden=short.jsonl", [PROMPT_CACHE, "shorter-outputs by={by}"])
    return run_trial(Trial("shaping", "Output shaping", plain_side(url), on, "e2e.p50", claim=None))


def resident_mb(model_file: str) -> float:
    """Returns the memory of Ollama's processes that run a model."""
    runners = psutil.Process(engines.PIDS["ollama"]).children(recursive=True)
    return sum(runner.memory_info().rss for runner in runners if model_file in runner.cmdline()) / 1e6


def try_quantization(url: str, files: dict[str, str], cached_share: str) -> TrialResult:
    """Measures quantization on Ollama. Ollama does not report cached tokens, so the share is llama.cpp's."""
    run_once("fit-ollama", lambda: fit_twin("twin-ollama", url, "--api", "ollama", "--model", "f16"))
    for model in ("f16", "q8"):
        warm_cache(url, "--model", model)
    memory_mb = run_once("memory", lambda: {model: resident_mb(files[model]) for model in ("f16", "q8")})
    file_ratio = Path(files["f16"]).stat().st_size / Path(files["q8"]).stat().st_size
    technique = f"quantization speedup={file_ratio:.2f}"
    off = Side(f"url={url} api=ollama model=f16", [PROMPT_CACHE])
    on = Side(f"url={url} api=ollama model=q8", [PROMPT_CACHE, technique])
    trial = Trial("quantization", "Quantization", off, on, "throughput.tokens", (2, 3), twin="twin-ollama")
    result = run_trial(trial, cached_share)
    result.twin_setting = technique
    result.sizes = QuantizedSizes(memory_mb["f16"], memory_mb["q8"], file_ratio)
    return result


def main() -> None:
    """Converts the models, runs every trial, and writes the page."""
    enter_folder(__doc__, "study-techniques")
    download(MODEL, engines.FOLDER / "model-360m")
    write_golden_set("long.jsonl", "Answer, and then explain in detail how you know.", max_tokens=32)
    write_golden_set("short.jsonl", "Answer in one short sentence.", max_tokens=16)
    with engines.ollama_with(Path.cwd(), SLOTS) as (ollama_url, convert):
        settings = f"{CHATML}PARAMETER num_thread {THREADS}"
        files = {
            "f16": convert("f16", "model-360m", settings, quantize=None),
            "q8": convert("q8", "model-360m", settings),
            "draft": convert("draft", "model", ""),
        }
        with serve_llama(files["q8"]) as url:
            run_once("fit-llama", lambda: fit_twin("twin-llama", url, "--ignore-eos"))
            warm_cache(url, slots=SLOTS)
            caching = try_caching(url)
            speculation = try_speculation(url, files)
            batching = try_batching(url, files)
            shaping = try_shaping(url)
        quantization = try_quantization(ollama_url, files, caching.cached_share)
    publish("study-techniques.md", format_results([caching, speculation, *batching, quantization, shaping]))


if __name__ == "__main__":
    main()
