"""How a model is named: `hf:OWNER/NAME` on the Hugging Face Hub, or a folder. Either may end in `@float`."""

import re
from pathlib import Path

from trilemma.errors import InputError

HUB, FLOAT = "hf:", "@float"
EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
_REPOSITORY = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


def parse_model_name(text: str, folder: Path = Path()) -> str:
    """A path counts from `folder`, and comes back absolute, since files that name a model are read from anywhere."""
    name, mark = text.removesuffix(FLOAT), FLOAT * text.endswith(FLOAT)
    if name.startswith(HUB):
        if not _REPOSITORY.fullmatch(name.removeprefix(HUB)):
            raise InputError(f"expected a model such as {EMBEDDER}, not {text[:100]!r}")
        return text
    if not name.strip() or not name.isprintable():
        raise InputError(f"expected a model's folder, or a name such as {EMBEDDER}")
    path = folder / (Path(name).expanduser() if name.startswith("~/") else name)
    if not path.is_dir():
        fix = f"; for the Hugging Face Hub's, write {HUB}{name}" * bool(_REPOSITORY.fullmatch(name))
        raise InputError(f"{path} is not a model's folder{fix}")
    return f"{path.absolute()}{mark}"
