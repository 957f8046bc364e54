"""Installs the vLLM test bed into FOLDER/vllm: vLLM's official wheel, and a small model's tokenizer.

usage: install_vllm.py FOLDER

It needs Linux and no GPU. vLLM's GPU kernels are left out, since the bed's worker only sleeps. Either build of PyTorch
works. The bed takes 3 GB with the CPU build, and 6 GB with the CUDA build, which is pip's default.
"""

import fcntl
import os
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

VLLM = "vllm==0.33.0"
TORCH = "torch==2.13.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
# vLLM requires these only to run a model, or to decode audio and video.
GPU_PACKAGES = re.compile(
    r"torch|nvidia|cuda|nccl|nvtx|numba|flashinfer|tilelang|apache-tvm|pynvvideocodec|fastsafetensors|instanttensor"
    r"|tokenspeed|b12x|\w+-kernels",
    re.IGNORECASE,
)


def install(bed: Path) -> None:
    """Installs the bed, unless it is up to date.

    The file `ready` is written last, so that the next call starts an interrupted install again.
    """
    ready = bed / "ready"
    versions = f"{VLLM} {TORCH}\n"
    if ready.exists() and ready.read_text() == versions and (bed / "bin/python").exists():
        return
    print(f"Installing {VLLM} into {bed}, which takes a few minutes.", flush=True)
    ready.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "venv", "--clear", bed], check=True)
    pip_install(bed, "--no-deps", VLLM)
    pip_install(bed, TORCH, *server_requirements(bed))
    download_tokenizer(bed / "model")
    ready.write_text(versions)


def pip_install(bed: Path, *arguments: str) -> None:
    """Installs packages into the bed's environment."""
    quietly = ("--quiet", "--disable-pip-version-check", "--no-warn-conflicts")
    subprocess.run([bed / "bin/pip", "install", "--no-compile", *quietly, *arguments], check=True)


def server_requirements(bed: Path) -> list[str]:
    """Returns what the installed wheel requires for its API server and its scheduler."""
    site_packages = [str(folder) for folder in bed.glob("lib/python*/site-packages")]
    (wheel,) = distributions(name="vllm", path=site_packages)
    return [line for line in wheel.requires if "extra ==" not in line and not GPU_PACKAGES.match(line)]


def download_tokenizer(folder: Path) -> None:
    """Downloads the model's settings and tokenizer, without its weights."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    for file in MODEL_FILES:
        hf_hub_download(MODEL, file, local_dir=folder)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    engines = Path(sys.argv[1]).expanduser().resolve()
    engines.mkdir(parents=True, exist_ok=True)
    with (engines / "vllm.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two checkouts can share the folder
        install(engines / "vllm")
