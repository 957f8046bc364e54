"""Plans the reference deployment with `size`, serves it, and loads it with `bench` through a tenfold burst.

usage: python -m studies.reference [FOLDER]

Given the folder of an interrupted study, it continues where that stopped.
"""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import TRILEMMA, configure_gateway, free_port, running
from studies.reference_page import PilotFindings, format_results
from studies.reference_traffic import make_questions
from studies.tools import DOCS, enter_folder, publish, read_records, run_once, trilemma

HERE = Path(__file__).absolute().parent
RATE = 2
OUTPUT_TOKENS = (60, 180)
LARGE_MODEL_SLOWDOWN = 4
BURST = ("--burst", "10x for 60s at 90s", "--duration", "4m")
PROVIDER = "--ttft-offset-ms 350 --step-ms 15 --prefill-ms 0 --decode-ms 0 --context-ms 0 --attention-ms 0"


def write_twins() -> None:
    """Writes the small model's twin, and the large model's, whose every step is slower."""
    twin = json.loads((HERE / "gpu-twin.json").read_text())
    Path("small.json").write_text(json.dumps(twin))
    engine = twin["engine"]
    for name in engine:
        if name.endswith("_ms") and "ttft" not in name:
            engine[name] *= LARGE_MODEL_SLOWDOWN
    Path("large.json").write_text(json.dumps(twin))


@contextlib.contextmanager
def serve_deployment(replicas: int, out: str) -> Iterator[str]:
    """Runs the gateway and its simulated backends, and yields its URL. The key goes into TRILEMMA_API_KEY."""
    with contextlib.ExitStack() as stack:

        def start_simulator(flags: str) -> str:
            port = free_port()
            stack.enter_context(running([*TRILEMMA, "sim", "--port", port, *flags.split()], port))
            return f"http://127.0.0.1:{port}"

        large_urls = [start_simulator("--twin large.json") for _ in range(replicas)]
        settings = (HERE / "reference-gateway.toml").read_text()
        settings = settings.replace('["LARGE"]', json.dumps(large_urls))
        settings = settings.replace("SMALL", start_simulator("--twin small.json"))
        settings = settings.replace("PROVIDER", start_simulator(PROVIDER))
        gateway = configure_gateway(Path.cwd(), settings, "app")
        os.environ["TRILEMMA_API_KEY"] = gateway.keys[0]
        shutil.rmtree(out, ignore_errors=True)
        stack.enter_context(running([*gateway.command, "--out", out], gateway.port))
        yield f"http://127.0.0.1:{gateway.port}"


def run_load(name: str, replicas: int, seed: int, *load: str) -> dict:
    """Sends questions to a new deployment, and returns the client's summary and the gateway's."""
    prompts = Path(f"{name}.jsonl")
    prompts.write_text("\n".join(map(json.dumps, make_questions(1900, seed, OUTPUT_TOKENS))))
    with serve_deployment(replicas, f"{name}-gateway") as url:
        flags = f"--model help --prompts {prompts} --rate {RATE} --workers 1 --label {name}"
        client = trilemma("bench", url, *flags.split(), *load)
    gateway = trilemma("report", f"{name}-gateway", "--html", f"{name}-gateway.html")
    return {"client": client, "gateway": gateway}


def read_pilot(pilot: dict) -> PilotFindings:
    """Returns what the plan needs to know. A plan has no cache, so it covers only the requests that miss."""
    records = read_records("pilot-gateway")
    served = [record for record in records if record["phase"] == "measure" and not record["error"]]
    misses = [record for record in served if record["outcome"] in ("small", "large")]
    easy = [record for record in misses if record["outcome"] == "small"]
    input_tokens = sorted(record["input_tokens"] for record in misses)
    stages = pilot["gateway"]["assistant"]["stages"]
    miss_rate = round(RATE * len(misses) / len(served), 2)
    return PilotFindings(
        miss_rate=miss_rate,
        miss_share=miss_rate / RATE,
        easy_share=len(easy) / len(misses),
        input_tokens_p10=input_tokens[len(input_tokens) // 10],
        input_tokens_p90=input_tokens[len(input_tokens) * 9 // 10],
        stages_ms=stages["plugins"]["start_ms"] + stages["search"]["time_ms"]["p50"],
        reranking_ms=stages["rerank"]["time_ms"]["p50"],
    )


def size_fleet(pilot: PilotFindings) -> dict:
    """Fills in the plan with the pilot's findings, and returns the result of `size`."""
    placeholders = {
        '"RATE"': str(pilot.miss_rate),
        "SMALL_SHARE": f"{pilot.easy_share:.0%}",
        "INPUT": f"{pilot.input_tokens_p10}..{pilot.input_tokens_p90}",
        "OUTPUT": f"{OUTPUT_TOKENS[0]}..{OUTPUT_TOKENS[1]}",
        "STAGES": f"{pilot.stages_ms:.0f} ms",
        "RERANKING": f"{pilot.reranking_ms:.0f} ms",
    }
    plan = (HERE / "reference-plan.toml").read_text()
    for placeholder, value in placeholders.items():
        plan = plan.replace(placeholder, value)
    Path("plan.toml").write_text(plan)
    return trilemma("size", "large.json", "--config", "plan.toml", *BURST, "--html", "plan.html")


def write_evidence(burst: dict) -> dict:
    """Writes the burst's evidence pack, and returns its report.

    A client cannot see which pool served it, so the cost is declared from the gateway's records.
    """
    cost = f"cost.mean={burst['gateway']['cost_usd']['per_request']}usd from the gateway's records"
    shutil.rmtree("pack", ignore_errors=True)
    flags = "--evidence pack --include burst-gateway --degradation-plan gateway.toml --html report.html"
    return trilemma("report", burst["client"]["run"], "--declare", cost, *flags.split())


def main() -> None:
    """Runs the pilot, the plan and the burst, and writes the page."""
    enter_folder(__doc__, "study-reference")
    write_twins()
    subprocess.run([*TRILEMMA, "index", DOCS, "--out", "index"], check=True)
    pilot = read_pilot(run_once("pilot", lambda: run_load("pilot", 1, 1, "--duration", "90s")))
    plan = run_once("plan", lambda: size_fleet(pilot))
    replicas = plan["replicas"]["needed"]
    burst = run_once("burst", lambda: run_load("burst", replicas, 2, "--preset", "reference", *BURST))
    report = write_evidence(burst)
    verification = trilemma("verify", "pack")
    publish("study-reference.md", format_results(pilot, plan, burst, report, verification))


if __name__ == "__main__":
    main()
