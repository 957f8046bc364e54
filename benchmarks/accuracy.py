"""The error of Trilemma and its peers against a server that knows the truth, as the load rises. Linux only.

usage: python -m benchmarks.accuracy [--aiperf PROGRAM] [--guidellm PROGRAM] [--tokenizer FOLDER]
       python -m benchmarks.accuracy [--tls] [--from TOKENS_A_SECOND]
       python -m benchmarks.accuracy --vllm-rs PROGRAM --tokenizer FOLDER
       python -m benchmarks.accuracy --pauses

Each tool climbs the same ladder until it has failed two rungs in a row, with up to three tries a rung.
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
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import side_by_side

TOKENS_PER_REPLY = 100
LADDER = (500, 1000, 2000, 3000, 5000, 10_000, 15_000, 20_000, 25_000, 30_000, *range(40_000, 160_000, 10_000))
SECONDS = 10
MIN_REQUESTS = 100
TRIES = 3
SERVER_BEHIND_MS = 25  # with gaps this long it writes fewer tokens than the load calls for
CORES = sorted(os.sched_getaffinity(0))
PINNED = ["taskset", "-c", str(CORES[-1])]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "NO_PROXY": "*"}


class Tool(NamedTuple):
    name: str
    limit_ms: float
    command: Callable[[str, float, int], list[str]]
    figures: Callable[[Path], dict[str, float]]
    env: dict[str, str] | None = None


def trilemma(*, secure: bool) -> Tool:
    def command(url: str, rate: float, count: int) -> list[str]:
        warmup_s = 3 if secure else 0
        flags = f"--model truth --warmup {warmup_s}s --workers 1 --rate {rate} --requests {count} --out run --json"
        return [*PINNED, sys.executable, "-m", "trilemma", "bench", url, *flags.split()]

    def figures(folder: Path) -> dict[str, float]:
        summary = json.loads((folder / "stdout").read_text())
        found = {f"{metric}_p99": summary["latency_ms"][metric]["p99"] for metric in ("ttft", "itl")}
        if secure:  # the server's clock starts after the handshake, and so must this one
            rows = map(json.loads, (folder / "run/requests.jsonl").read_text().splitlines())
            rows = [row for row in rows if row["phase"] == "measure"]
            found["warmup"] = summary["requests"]["warmup"]
            times = sorted(row["ttft_ms"] - (row["connect_ms"] or 0) - (row["tls_ms"] or 0) for row in rows)
            found["ttft_p99"] = times[math.ceil(0.99 * len(times)) - 1]
        return found | {"warned": summary["generator"]["saturated"], "cpu": summary["generator"]["peak_cpu"]}

    return Tool("Trilemma, one core", 1.0, command, figures)


def aiperf(program: str, tokenizer: str, *, pinned: bool) -> Tool:
    def command(url: str, rate: float, count: int) -> list[str]:
        flags = f"""profile --model truth --url {url} --endpoint-type chat --streaming --use-server-token-count
            --ui none --no-gpu-telemetry --no-server-metrics --isl 200 --osl {TOKENS_PER_REPLY} --request-rate {rate}
            --request-count {count} --artifact-dir out {"--workers-max 1" if pinned else ""}"""
        return [*(PINNED if pinned else []), program, *flags.split(), "--tokenizer", tokenizer]

    def figures(folder: Path) -> dict[str, float]:
        result = json.loads((folder / "out/profile_export_aiperf.json").read_text())
        return {"ttft_p99": result["time_to_first_token"]["p99"]}

    return Tool(f"AIPerf, {'one core' if pinned else 'unpinned'}", 5.0, command, figures)


def guidellm(program: str, tokenizer: str, *, pinned: bool) -> Tool:
    def command(url: str, rate: float, count: int) -> list[str]:
        flags = f"""run --backend kind=openai_http,target={url},model=truth --profile kind=poisson,rate={rate}
            --data kind=synthetic_text,prompt_tokens=200,output_tokens={TOKENS_PER_REPLY} --disable-progress
            --constraint kind=max_requests,count={count} --output kind=json,path=out.json"""
        return [
            *(PINNED if pinned else []),
            program,
            *flags.split(),
            "--tokenizer",
            f"kind=huggingface_auto,model={tokenizer}",
        ]

    def figures(folder: Path) -> dict[str, float]:
        metrics = json.loads((folder / "out.json").read_text())["benchmarks"][0]["metrics"]
        return {"ttft_p99": metrics["time_to_first_token_ms"]["successful"]["percentiles"]["p99"]}

    env = {"GUIDELLM__MAX_WORKER_PROCESSES": "1"} if pinned else None
    return Tool(f"GuideLLM, {'one core' if pinned else 'unpinned'}", 5.0, command, figures, env)


def try_once(tool: Tool, url: str, load: int) -> tuple[float, list[str], str]:
    """Returns the error in ms, what else spoils the try, and how busy the tool was."""
    rate = load / TOKENS_PER_REPLY
    count = max(MIN_REQUESTS, int(rate * SECONDS))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = os.environ | QUIET | (tool.env or {})
        done = subprocess.run(tool.command(url, rate, count), cwd=folder, env=env, capture_output=True, timeout=400)
        (folder / "stdout").write_bytes(done.stdout)
        try:
            reported = tool.figures(folder)
        except (OSError, ValueError):
            sys.exit(f"{tool.name} gave no result:\n{(done.stdout + done.stderr)[-3000:].decode(errors='replace')}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    truth = json.load(direct.open(f"{url}/truth/{reported.pop('warmup', 0)}"))
    warned = bool(reported.pop("warned", False))
    cpu = reported.pop("cpu", None)
    sent = truth["requests"] / truth["span_s"] / rate > 0.95 - 2 / math.sqrt(count)  # Poisson arrivals vary
    faults = {"rate not reached": not sent, "warned": warned, "server behind": truth["itl_p99"] > SERVER_BEHIND_MS}
    error = max(abs(value - truth[key]) for key, value in reported.items())
    return error, [name for name, holds in faults.items() if holds], f" at {cpu:.0%} of its core" if cpu else ""


def climb(tool: Tool, url: str, lowest: int) -> int:
    best = 0
    misses = 0
    for load in (step for step in LADDER if step >= lowest):
        tries = []
        while len(tries) < TRIES:
            error, faults, busy = try_once(tool, url, load)
            tries.append(", ".join([f"{error:.2f} ms{busy}", *faults]))
            held = error <= tool.limit_ms and not faults
            if held or error > 20 * tool.limit_ms:
                break
        print(f"| {tool.name} | {load:,} | {'; '.join(tries)} |", flush=True)
        if held:
            best = load
            misses = 0
        else:
            misses += 1
        if misses == 2:
            break
    return best


def create_certificate(folder: Path) -> Path:
    """A key and a certificate for loopback, which this process and its children then trust."""
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    os.environ["SSL_CERT_FILE"] = str(folder / "ca.pem")
    return folder / "server.pem"


def isolate(module: str) -> None:
    if "--isolated" not in sys.argv:
        again = [sys.executable, "-m", module, *sys.argv[1:], "--isolated"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])
    set_flags = 0x8914
    up_and_running = 0x41
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--aiperf", "--guidellm", "--vllm-rs", "--tokenizer"):
        parser.add_argument(flag, type=lambda text: str(Path(text).absolute()))
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--pauses", action="store_true")
    parser.add_argument("--from", dest="lowest", type=int, default=0)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = [(make, program) for make, program in ((aiperf, options.aiperf), (guidellm, options.guidellm)) if program]
    is_side_by_side = options.vllm_rs or options.pauses
    if is_side_by_side and (chosen or options.tls or options.lowest):
        parser.error("--vllm-rs and --pauses have fixed loads; run the other peers, --tls and --from without them")
    if chosen or options.vllm_rs:
        if not options.tokenizer:
            parser.error("the peers need --tokenizer")
        isolate("benchmarks.accuracy")
    if is_side_by_side:
        os.environ.update(QUIET)
        side_by_side.compare(options.vllm_rs, options.tokenizer)
        return
    peers = [make(program, options.tokenizer, pinned=pinned) for make, program in chosen for pinned in (True, False)]
    command = ["taskset", "-c", str(CORES[0]), sys.executable, Path(__file__).with_name("truth_server.py")]
    folder = tempfile.TemporaryDirectory()
    command += ["100", "10", create_certificate(Path(folder.name))] if options.tls else []
    with folder, subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            scheme = "https" if options.tls else "http"
            url = f"{scheme}://127.0.0.1:{int(server.stdout.readline())}"
            print("| Tool | Tokens a second | Error at p99, each try |\n|---|---|---|")
            our_load, *peer_loads = (
                climb(tool, url, options.lowest) for tool in (trilemma(secure=options.tls), *peers)
            )
        finally:
            server.terminate()
    print(f"\nTrilemma holds {our_load:,} tokens a second within 1 ms.")
    for tool, load in zip(peers, peer_loads, strict=True):
        print(f"{tool.name} holds {f'{load:,}' if load else f'less than {LADDER[0]}'} within 5 ms.")
    if peers:
        print(f"Ratio: {'' if max(peer_loads) else 'over '}{our_load / (max(peer_loads) or LADDER[0]):.1f}")


if __name__ == "__main__":
    main()
