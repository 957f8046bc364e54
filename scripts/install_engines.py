"""Installs Ollama, llama.cpp, Valkey and a 135M model into a folder, for the tests against real servers.

usage: install_engines.py FOLDER [ollama|llama|valkey]...    needs micromamba on the PATH; finished steps are skipped
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = {  # the conda-forge package of each server, and the program that it installs
    "ollama": ("ollama=*=cpu*", "ollama"),
    "llama": ("llama.cpp=*=cpu*", "llama-server"),
    "valkey": ("valkey-server", "valkey-server"),
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def install(folder: Path, names: list[str]) -> None:
    """Installs the named servers and the model, unless they are there already."""
    for name in names:
        package, program = PACKAGES[name]
        if (folder / name / "bin" / program).exists():
            continue
        if not shutil.which("micromamba"):
            sys.exit("micromamba is needed to install the servers, and is not on the PATH")
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", folder / name, *channel, package], check=True)

    if not (folder / "ready").exists():
        download(MODEL, folder / "model")
        (folder / "ready").touch()


def download(model: str, folder: Path) -> None:
    """Downloads the files of a model that are missing from the folder."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    for file in MODEL_FILES:
        if not (folder / file).exists():
            hf_hub_download(model, file, local_dir=folder)


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[2:]) - set(PACKAGES):
        sys.exit(__doc__)
    install(Path(sys.argv[1]).expanduser().resolve(), sys.argv[2:] or list(PACKAGES))
