"""Sweeps a real server, fits a twin, predicts a mix that it was never sent, and then measures that mix.

usage: python -m benchmarks.real_twin [FOLDER]

It starts llama.cpp on loopback (`make engines` installs it), and takes about 14 minutes on a quiet machine.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_header, print_row, run_trilemma
from tests.engines import llama_cpp, ollama

SWEEP = "--input-tokens 30..90 --output-tokens 10..30 --target e2e.p90<5s --budget 8m"
MIX = [
    "chat share=70% input-tokens=20..60 output-tokens=20..40",
    "rag share=30% input-tokens=120..220 output-tokens=5..15",
]
LOAD_SHARE = 0.55  # of the mix's predicted capacity


def trilemma(*arguments):
    """Runs a command and returns its JSON, or ends the benchmark if the command fails."""
    result = run_trilemma(*arguments)
    if "error" in result:
        sys.exit(result["error"])
    return result


def main(folder):
    """Prints each predicted figure of the mix beside the measured one."""
    folder.mkdir(exist_ok=True)
    twin = folder / "twin.json"
    mix = [f"--segment={segment}" for segment in MIX]
    with ollama(folder) as (_, model_file):
        pass  # Ollama only converts the model
    with llama_cpp(folder, model_file) as url:
        swept = trilemma("sweep", url, "--ignore-eos", *SWEEP.split(), "--out", folder / "sweep", "--twin", twin)
        capacity = trilemma("size", twin, "--rate", 1, *mix)["replica"]["requests_per_min"] / 60
        rate = f"{LOAD_SHARE * capacity:.3g}"
        load = ["--rate", rate, "--duration", "5m", *mix]
        predicted = trilemma("predict", twin, *load, "--verify", url, "--ignore-eos", "--out", folder / "mix")

    print(f"Saturation {swept['saturation_rps']:.3g}/s; highest rate {swept['max_rate']}; the mix at {rate}/s:")
    print_header("Figure", "Predicted", "Range", "Measured", "Error")
    for name, figure in predicted["verification"]["figures"].items():
        upper_end = f"to {figure['high']:.4g}" if figure["high"] else "or more"
        print_row(
            name,
            f"{figure['predicted']:.4g}",
            f"{figure['low']:.4g} {upper_end}",
            f"{figure['measured']:.4g}",
            f"{figure['error']:+.1%}",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
