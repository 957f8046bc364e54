"""Measures the timing error of Trilemma and its peers as the load rises, against truth_server.py. Linux only.

usage: python -m benchmarks.accuracy [--aiperf PROGRAM] [--guidellm PROGRAM] [--tokenizer FOLDER]
       python -m benchmarks.accuracy [--tls] [--from TOKENS_A_SECOND]
       python -m benchmarks.accuracy --vllm-rs PROGRAM --tokenizer FOLDER
       python -m benchmarks.accuracy --pauses

Each tool runs at rising loads until it has failed two in a row, with up to three tries at each.
The server has the first core. A peer runs both on the last core and unpinned, and its better result counts.
With --vllm-rs, Trilemma and vLLM's Rust client take turns at fixed loads, with and without pauses, for at most six
minutes. --pauses gives the same table for Trilemma alone.
With peers, everything runs in a new network namespace that has only loopback, so that they can reach nothing else.
"""

import argparse
import fcntl
import json
import math
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import side_by_side
from benchmarks.harness import NO_TELEMETRY, TRILEMMA, fetch, pinned_to_core, print_header, print_row, truth_server

TOKENS_PER_REPLY = 100
LOADS = (500, 1000, 2000, 3000, 5000, 10_000, 15_000, 20_000, 25_000, 30_000, *range(40_000, 160_000, 10_000))
SECONDS = 10
MIN_REQUESTS = 100
TRIES = 3
SERVER_BEHIND_MS = 25  # with gaps this long it writes fewer tokens than the load calls for


class Tool(NamedTuple):
    """A load generator, and the error that it is allowed."""

    name: str
    limit_ms: float
    command: Callable[[str, float, int], list[str]]  # from the URL, the rate and the number of requests
    read_figures: Callable[[Path], dict[str, float]]  # from the folder that it ran in
    env: dict[str, str] | None = None


class Trial(NamedTuple):
    """One run of a tool at one load."""

    error_ms: float
    faults: list[str]  # what else makes the run invalid
    cpu: float | None  # the tool's peak share of its core, if it reports that

    def __str__(self) -> str:
        text = f"{self.error_ms:.2f} ms"
        if self.cpu:
            text += f" at {self.cpu:.0%} of its core"
        return ", ".join([text, *self.faults])


def trilemma(*, secure: bool) -> Tool:
    """Returns `trilemma bench` on one core."""

    def command(url: str, rate: float, count: int) -> list[str]:
        warmup_s = 3 if secure else 0
        flags = f"--model truth --warmup {warmup_s}s --workers 1 --rate {rate} --requests {count} --out run --json"
        return [*pinned_to_core(-1), *TRILEMMA, "bench", url, *flags.split()]

    def read_figures(folder: Path) -> dict[str, float]:
        summary = json.loads((folder / "stdout").read_text())
        figures = {
            "ttft_p99": summary["latency_ms"]["ttft"]["p99"],
            "itl_p99": summary["latency_ms"]["itl"]["p99"],
            "warned": summary["generator"]["saturated"],
            "cpu": summary["generator"]["peak_cpu"],
        }
        if secure:  # the server's clock starts after the handshake, and so must this one
            records = map(json.loads, (folder / "run/requests.jsonl").read_text().splitlines())
            ttfts_ms = sorted(
                record["ttft_ms"] - (record["connect_ms"] or 0) - (record["tls_ms"] or 0)
                for record in records
                if record["phase"] == "measure"
            )
            figures["ttft_p99"] = ttfts_ms[math.ceil(0.99 * len(ttfts_ms)) - 1]
            figures["warmup"] = summary["requests"]["warmup"]
        return figures

    return Tool("Trilemma, one core", 1.0, command, read_figures)


def aiperf(program: str, tokenizer: str, *, pinned: bool) -> Tool:
    """Returns AIPerf, on one core or on all."""

    def command(url: str, rate: float, count: int) -> list[str]:
        flags = f"""profile --model truth --url {url} --endpoint-type chat --streaming --use-server-token-count
            --ui none --no-gpu-telemetry --no-server-metrics --isl 200 --osl {TOKENS_PER_REPLY} --request-rate {rate}
            --request-count {count} --artifact-dir out"""
        arguments = [program, *flags.split(), "--tokenizer", tokenizer]
        return [*pinned_to_core(-1), *arguments, "--workers-max", "1"] if pinned else arguments

    def read_figures(folder: Path) -> dict[str, float]:
        result = json.loads((folder / "out/profile_export_aiperf.json").read_text())
        return {"ttft_p99": result["time_to_first_token"]["p99"]}

    return Tool("AIPerf, one core" if pinned else "AIPerf, unpinned", 5.0, command, read_figures)


def guidellm(program: str, tokenizer: str, *, pinned: bool) -> Tool:
    """Returns GuideLLM, on one core or on all."""

    def command(url: str, rate: float, count: int) -> list[str]:
        flags = f"""run --backend kind=openai_http,target={url},model=truth --profile kind=poisson,rate={rate}
            --data kind=synthetic_text,prompt_tokens=200,output_tokens={TOKENS_PER_REPLY} --disable-progress
            --constraint kind=max_requests,count={count} --output kind=json,path=out.json"""
        arguments = [program, *flags.split(), "--tokenizer", f"kind=huggingface_auto,model={tokenizer}"]
        return [*pinned_to_core(-1), *arguments] if pinned else arguments

    def read_figures(folder: Path) -> dict[str, float]:
        metrics = json.loads((folder / "out.json").read_text())["benchmarks"][0]["metrics"]
        return {"ttft_p99": metrics["time_to_first_token_ms"]["successful"]["percentiles"]["p99"]}

    if pinned:
        return Tool("GuideLLM, one core", 5.0, command, read_figures, {"GUIDELLM__MAX_WORKER_PROCESSES": "1"})
    return Tool("GuideLLM, unpinned", 5.0, command, read_figures)


def run_trial(tool: Tool, url: str, tokens_per_s: int) -> Trial:
    """Runs a tool once, and compares the percentiles that it reports with the server's."""
    rate = tokens_per_s / TOKENS_PER_REPLY
    count = max(MIN_REQUESTS, int(rate * SECONDS))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = os.environ | NO_TELEMETRY | (tool.env or {})
        done = subprocess.run(tool.command(url, rate, count), cwd=folder, env=env, capture_output=True, timeout=400)
        (folder / "stdout").write_bytes(done.stdout)
        try:
            reported = tool.read_figures(folder)
        except (OSError, ValueError):
            sys.exit(f"{tool.name} gave no result:\n{(done.stdout + done.stderr)[-3000:].decode(errors='replace')}")
    truth = json.loads(fetch(f"{url}/truth/{reported.get('warmup', 0)}"))

    faults = []
    if truth["requests"] / truth["span_s"] / rate <= 0.95 - 2 / math.sqrt(count):  # Poisson arrivals vary
        faults.append("rate not reached")
    if reported.get("warned"):
        faults.append("warned")
    if truth["itl_p99"] > SERVER_BEHIND_MS:
        faults.append("server behind")
    error_ms = max(abs(reported[key] - truth[key]) for key in ("ttft_p99", "itl_p99") if key in reported)
    return Trial(error_ms, faults, reported.get("cpu"))


def is_accurate_at(tool: Tool, url: str, tokens_per_s: int) -> bool:
    """Returns whether any try at this load stays within the tool's limit, and prints the tries."""
    trials = []
    for _ in range(TRIES):
        trial = run_trial(tool, url, tokens_per_s)
        trials.append(trial)
        is_accurate = trial.error_ms <= tool.limit_ms and not trial.faults
        if is_accurate or trial.error_ms > 20 * tool.limit_ms:
            break
    print_row(tool.name, f"{tokens_per_s:,}", "; ".join(map(str, trials)))
    return is_accurate


def find_highest_load(tool: Tool, url: str, lowest: int) -> int:
    """Returns the highest load at which a tool is accurate, in tokens a second, or 0 if there is none."""
    highest = 0
    misses = 0
    for load in LOADS:
        if load < lowest:
            continue
        if is_accurate_at(tool, url, load):
            highest = load
            misses = 0
        else:
            misses += 1
        if misses == 2:
            break
    return highest


def compare_tools(peers: list[Tool], lowest: int, *, secure: bool) -> None:
    """Prints the highest load of Trilemma and of each peer."""
    with tempfile.TemporaryDirectory() as folder:
        certificate = create_certificate(Path(folder)) if secure else None
        with truth_server(100, 10, certificate) as port:
            url = f"https://127.0.0.1:{port}" if secure else f"http://127.0.0.1:{port}"
            print_header("Tool", "Tokens a second", "Error at p99, each try")
            our_load = find_highest_load(trilemma(secure=secure), url, lowest)
            peer_loads = [find_highest_load(peer, url, lowest) for peer in peers]

    print(f"\nTrilemma holds {our_load:,} tokens a second within 1 ms.")
    for peer, load in zip(peers, peer_loads, strict=True):
        shown = f"{load:,}" if load else f"less than {LOADS[0]}"
        print(f"{peer.name} holds {shown} within 5 ms.")
    if any(peer_loads):
        print(f"Ratio: {our_load / max(peer_loads):.1f}")
    elif peers:
        print(f"Ratio: over {our_load / LOADS[0]:.1f}")


def create_certificate(folder: Path) -> Path:
    """Writes a key and a certificate for loopback, which this process and its children then trust."""
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    os.environ["SSL_CERT_FILE"] = str(folder / "ca.pem")
    return folder / "server.pem"


def isolate(module: str) -> None:
    """Runs this module again in a new network namespace, and there brings up loopback."""
    if "--isolated" not in sys.argv:
        again = [sys.executable, "-m", module, *sys.argv[1:], "--isolated"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])
    set_flags = 0x8914
    up_and_running = 0x41
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def main() -> None:
    """Runs the comparison that the flags choose."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--aiperf", "--guidellm", "--vllm-rs", "--tokenizer"):
        parser.add_argument(flag, type=lambda text: str(Path(text).absolute()))
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--pauses", action="store_true")
    parser.add_argument("--from", dest="lowest", type=int, default=0)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    peers = []
    for build_tool, program in ((aiperf, options.aiperf), (guidellm, options.guidellm)):
        if program:
            peers += [build_tool(program, options.tokenizer, pinned=pinned) for pinned in (True, False)]
    is_side_by_side = options.vllm_rs or options.pauses
    if is_side_by_side and (peers or options.tls or options.lowest):
        parser.error("--vllm-rs and --pauses have fixed loads; run the other peers, --tls and --from without them")
    if peers or options.vllm_rs:
        if not options.tokenizer:
            parser.error("the peers need --tokenizer")
        isolate("benchmarks.accuracy")
    if is_side_by_side:
        os.environ.update(NO_TELEMETRY)
        side_by_side.compare(options.vllm_rs, options.tokenizer)
    else:
        compare_tools(peers, options.lowest, secure=options.tls)


if __name__ == "__main__":
    main()
