"""What `calibrate` and `router` both do around a fit: embed many texts, and guard the file that they write."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trilemma.errors import InputError
from trilemma.pipeline.models.encoders import Embedder
from trilemma.pipeline.models.network import Vector

Progress = Callable[[str, int, int], None]
_BATCH, _MOST_THREADS = 200, 8


def embed_all(texts: Iterable[str], embedder: Embedder, progress: Progress) -> dict[str, Vector]:
    """A batch at a time, so that an interrupt has little to wait for."""
    distinct, vectors = list(dict.fromkeys(texts)), dict[str, Vector]()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for start in range(0, len(distinct), _BATCH):
            batch = distinct[start : start + _BATCH]
            vectors.update(zip(batch, pool.map(embedder.embed, batch), strict=True))
            progress("Embedding", len(vectors), len(distinct))
    return vectors


def check_replaceable(path: Path, read: Callable[[Path], object], noun: str) -> None:
    """Only a file of the same kind is written over, since it can be fitted again."""
    try:
        if path.exists():
            read(path)
    except InputError:
        raise InputError(f"--out: {path} exists and is not a {noun}, so it is left as it is; name another") from None
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from None
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"--out: cannot write {path}, since {path.parent} is not a folder that can be written in")
