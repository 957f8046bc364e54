"""The reference deployment: planned with `size`, served, and loaded with `bench` through a tenfold burst.

usage: python -m studies.reference [FOLDER]     a folder of an earlier try goes on where that stopped
"""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gateways import TRILEMMA, configured, free_port, running
from studies.reference_page import page
from studies.reference_traffic import questions
from studies.tools import DOCS, enter, kept, publish, records, trilemma

HERE = Path(__file__).absolute().parent
RATE, OUTPUT, SLOWER = 2, (60, 180), 4
BURST = "--burst", "10x for 60s at 90s", "--duration", "4m"
PROVIDER = "--ttft-offset-ms 350 --step-ms 15 --prefill-ms 0 --decode-ms 0 --context-ms 0 --attention-ms 0"


def write_twins() -> None:
    twin = json.loads((HERE / "gpu-twin.json").read_text())
    Path("small.json").write_text(json.dumps(twin))
    steps = {name: own * SLOWER for name, own in twin["engine"].items() if name.endswith("_ms") and "ttft" not in name}
    Path("large.json").write_text(json.dumps(twin | {"engine": twin["engine"] | steps}))


@contextlib.contextmanager
def served(replicas: int, folder: str) -> Iterator[str]:
    """Its URL. The key is in the variable that `bench` reads."""
    with contextlib.ExitStack() as stack:

        def sim(flags: str) -> str:
            stack.enter_context(running([*TRILEMMA, "sim", "--port", port := free_port(), *flags.split()], port))
            return f"http://127.0.0.1:{port}"

        settings = (HERE / "reference-gateway.toml").read_text()
        settings = settings.replace('["LARGE"]', json.dumps([sim("--twin large.json") for _ in range(replicas)]))
        settings = settings.replace("SMALL", sim("--twin small.json")).replace("PROVIDER", sim(PROVIDER))
        command, port, (os.environ["TRILEMMA_API_KEY"],) = configured(Path.cwd(), settings, "app")
        shutil.rmtree(folder, ignore_errors=True)
        stack.enter_context(running([*command, "--out", folder], port))
        yield f"http://127.0.0.1:{port}"


def loaded(name: str, replicas: int, seed: int, *load: str) -> dict:
    Path(prompts := f"{name}.jsonl").write_text("\n".join(map(json.dumps, questions(1900, seed, OUTPUT))))
    with served(replicas, f"{name}-gateway") as url:
        flags = f"--model help --prompts {prompts} --rate {RATE} --workers 1 --label {name}"
        seen = trilemma("bench", url, *flags.split(), *load)
    return {"client": seen, "gateway": trilemma("report", f"{name}-gateway", "--html", f"{name}-gateway.html")}


def findings(pilot: dict) -> dict[str, object]:
    """What the plan needs to know. It has no cache, so it covers the requests that miss."""
    asked = [own for own in records("pilot-gateway") if own["phase"] == "measure" and not own["error"]]
    misses = [own for own in asked if own["outcome"] in ("small", "large")]
    stages = pilot["gateway"]["assistant"]["stages"]
    given = sorted(own["input_tokens"] for own in misses)
    low, high = (given[len(given) * tenth // 10] for tenth in (1, 9))
    return {
        "RATE": round(RATE * len(misses) / len(asked), 2),
        "SMALL_SHARE": f"{sum(own['outcome'] == 'small' for own in misses) / len(misses):.0%}",
        "INPUT": f"{low}..{high}",
        "STAGES": f"{stages['plugins']['start_ms'] + stages['search']['time_ms']['p50']:.0f} ms",
        "RERANKING": f"{stages['rerank']['time_ms']['p50']:.0f} ms",
    }


def planned(found: dict[str, object]) -> dict:
    text = (HERE / "reference-plan.toml").read_text().replace('"RATE"', "RATE")
    for name, value in (found | {"OUTPUT": "{}..{}".format(*OUTPUT)}).items():
        text = text.replace(name, str(value))
    Path("plan.toml").write_text(text)
    return trilemma("size", "large.json", "--config", "plan.toml", *BURST, "--html", "plan.html")


def packed(result: dict) -> dict:
    """A client cannot see which pool served it, so the cost is the gateway's."""
    cost = f"cost.mean={result['gateway']['cost_usd']['per_request']}usd from the gateway's records"
    shutil.rmtree("pack", ignore_errors=True)
    more = "--include", "burst-gateway", "--degradation-plan", "gateway.toml", "--html", "report.html"
    report = trilemma("report", result["client"]["run"], "--declare", cost, "--evidence", "pack", *more)
    return {"report": report, "verified": trilemma("verify", "pack")}


def main() -> None:
    enter(__doc__, "study-reference")
    write_twins()
    subprocess.run([*TRILEMMA, "index", DOCS, "--out", "index"], check=True)
    found = findings(kept("pilot", lambda: loaded("pilot", 1, 1, "--duration", "90s")))
    plan = kept("plan", lambda: planned(found))
    result = kept("burst", lambda: loaded("burst", plan["replicas"]["needed"], 2, "--preset", "reference", *BURST))
    publish("study-reference.md", *page(found, plan, result, packed(result), found["RATE"] / RATE))


if __name__ == "__main__":
    main()
