"""A model's files on this machine. The hub is asked only for a model that is not here yet."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from trilemma.errors import InputError, needs_extra
from trilemma.pipeline.models.names import FLOAT, HUB

CONFIG, TOKENIZER, VOCABULARY, TENSORS = "config.json", "tokenizer.json", "vocab.txt", "model.safetensors"
MODULES, POOLING = "modules.json", "1_Pooling/config.json"
SENTENCES, PROMPTS, CASING = "sentence_bert_config.json", "config_sentence_transformers.json", "tokenizer_config.json"
GRAPHS = ("onnx/model.onnx", "model.onnx")
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
_LARGEST_SETTINGS = 10**7


def folder_of(name: str) -> Path:
    name = name.removesuffix(FLOAT)
    folder = _from_the_hub(name.removeprefix(HUB)) if name.startswith(HUB) else Path(name)
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}; fill it with `hf download OWNER/NAME --local-dir {folder}`")
    return folder


def settings_in(folder: Path, file: str) -> dict[str, Any]:
    """Nothing, if there is no such file."""
    path = folder / file
    try:
        if path.stat().st_size > _LARGEST_SETTINGS:
            raise ValueError("it is too large")
        document = json.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}"[:400]) from None
    return document if isinstance(document, dict) else {"items": document}


def weights_in(folder: Path) -> Path | None:
    """Tensors come first where we know the architecture, since the graph that we build of them is quicker."""
    known = settings_in(folder, CONFIG).get("model_type") in FAMILIES
    return next((folder / own for own in (*[TENSORS] * known, *GRAPHS) if (folder / own).is_file()), None)


def _from_the_hub(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with needs_extra("pipeline", "A model from the hub"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(file: str) -> Path | None:
        with contextlib.suppress(Exception):  # the library's errors differ by version and by the cause
            return Path(hf_hub_download(repository, file))
        return None

    if isinstance(known := try_to_load_from_cache(repository, CONFIG), str) and _is_whole(Path(known).parent):
        return Path(known).parent
    print(f"Downloading {repository} from the Hugging Face Hub.", file=sys.stderr, flush=True)
    if config := fetch(CONFIG):
        for file in (MODULES, POOLING, SENTENCES, PROMPTS, CASING):
            fetch(file)
        tensors = [TENSORS] * (settings_in(config.parent, CONFIG).get("model_type") in FAMILIES)
        if any(map(fetch, (TOKENIZER, VOCABULARY))) and any(map(fetch, (*tensors, *GRAPHS))):
            return config.parent
    raise InputError(
        f"the model {repository} is not on this machine, and its ONNX or safetensors files could not be downloaded; "
        f"run `hf download {repository}`, or name a folder that holds it"
    )


def _is_whole(folder: Path) -> bool:
    has_words = (folder / TOKENIZER).is_file() or (folder / VOCABULARY).is_file()
    return has_words and weights_in(folder) is not None and (folder / MODULES).is_file() <= (folder / POOLING).is_file()
