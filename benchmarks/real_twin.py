"""Sweeps a real server, fits a twin, predicts a mix that it was never sent, and then measures that mix.

    python -m benchmarks.real_twin [FOLDER]

It starts llama.cpp on loopback (`make engines` installs it), and takes about 14 minutes on a quiet machine.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.engines import llama_cpp, ollama

SWEEP = "--input-tokens 30..90 --output-tokens 10..30 --target e2e.p90<5s --budget 8m"
MIX = [
    "chat share=70% input-tokens=20..60 output-tokens=20..40",
    "rag share=30% input-tokens=120..220 output-tokens=5..15",
]
LOAD_SHARE = 0.55  # of the mix's predicted capacity


def trilemma(*words):
    done = subprocess.run([sys.executable, "-m", "trilemma", *map(str, words), "--json"], stdout=subprocess.PIPE)
    document = json.loads(done.stdout)
    if "error" in document:
        sys.exit(document["error"])
    return document


def main(folder):
    folder.mkdir(exist_ok=True)
    twin, mix = folder / "twin.json", [word for segment in MIX for word in ("--segment", segment)]
    with ollama(folder) as (_, model_file):
        pass
    with llama_cpp(folder, model_file) as url:
        swept = trilemma("sweep", url, "--ignore-eos", *SWEEP.split(), "--out", folder / "sweep", "--twin", twin)
        capacity = trilemma("size", twin, "--rate", 1, *mix)["replica"]["requests_per_min"] / 60
        load = ["--rate", f"{LOAD_SHARE * capacity:.3g}", "--duration", "5m", *mix]
        predicted = trilemma("predict", twin, *load, "--verify", url, "--ignore-eos", "--out", folder / "mix")
    print(f"Saturation {swept['saturation_rps']:.3g}/s; highest rate {swept['max_rate']}; the mix at {load[1]}/s:")
    print("| Figure | Predicted | Range | Measured | Error |\n|---|---|---|---|---|")
    for key, own in predicted["verification"]["figures"].items():
        span = f"{own['low']:.4g} " + (f"to {own['high']:.4g}" if own["high"] else "or more")
        print(f"| {key} | {own['predicted']:.4g} | {span} | {own['measured']:.4g} | {own['error']:+.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
