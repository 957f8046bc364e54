"""Starts the vLLM test bed, and runs a command or a shell beside it in a network namespace that has only loopback."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

from tests.vllm_bed.launch import URL, Hardware, serving, why_missing


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.vllm_bed", description=__doc__)
    for field in fields(Hardware):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, metavar="N", help="(default: %(default)s)")
    parser.add_argument(
        "--vllm", default="", metavar="FLAGS", help="for `vllm serve`, as in --vllm='--max-num-seqs 64'"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="(default: your shell)")
    options = parser.parse_args()
    if reason := why_missing():
        sys.exit(reason)

    hardware = Hardware(**{field.name: getattr(options, field.name) for field in fields(Hardware)})
    command = options.command or [os.environ.get("SHELL", "sh")]
    print("Starting vLLM, which takes about a minute.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as home, serving(Path(home), hardware, *shlex.split(options.vllm)) as server:
        print(f"vLLM answers at {URL} until the command ends. Its log is {home}/vllm.log.", file=sys.stderr)
        return subprocess.call(server.inside(*command))


if __name__ == "__main__":
    sys.exit(main())
