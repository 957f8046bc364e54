"""The files under the paths that a user names."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trilemma.pipeline.retrieval.stored import MANIFEST, PART

KINDS = {
    **dict.fromkeys((".txt", ".text", ".rst"), "text"),
    **dict.fromkeys((".md", ".markdown", ".mdx"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".jsonl", ".ndjson"), "rows"),
    ".pdf": "pdf",
}
DEEPEST = 32


class File(NamedTuple):
    path: Path
    source: str  # its name from the indexed path on, which readers see
    kind: str


def absolute(path: Path) -> Path:
    """Links stay, so that `current/docs` is the same path when `current` leads to a new release."""
    return Path(os.path.normpath(path.absolute()))


def files_under(root: Path, skip: Callable[[Path, str], None]) -> Iterator[File]:
    """In the order of their names. Hidden ones, and an index's own, are passed over in silence."""
    real_root = root.resolve()

    def visit(path: Path, source: str, depth: int) -> Iterator[File]:
        if (
            depth
            and path.is_symlink()
            and (path.is_dir() or not Path(os.path.realpath(path)).is_relative_to(real_root))
        ):
            skip(path, "it is a link to a folder, or out of the indexed path; name it as a PATH to index it")
        elif not path.is_dir():
            name = path.name.lower()
            kind = KINDS.get(Path(name if name.endswith(".pdf.gz") else name.removesuffix(".gz")).suffix)
            if kind and path.is_file():
                yield File(path, source, kind)
            else:
                skip(path, "it is not a file" if kind else "it is not named as text, Markdown, HTML, PDF or JSON Lines")
        elif depth >= DEEPEST:
            skip(path, f"it is more than {DEEPEST} folders deep")
        else:
            for name in _names_in(path):
                yield from guarded(path / name, f"{source}/{name}".lstrip("/"), depth + 1)

    def guarded(path: Path, source: str, depth: int) -> Iterator[File]:
        try:
            yield from visit(path, source, depth)
        except OSError as error:
            skip(path, f"it cannot be read: {error.strerror}")

    return guarded(root, absolute(root).name, 0)


def _names_in(folder: Path) -> list[str]:
    names = sorted(own.name for own in folder.iterdir() if not own.name.startswith("."))
    is_index = MANIFEST in names and all(name == MANIFEST or PART.match(name) for name in names)
    return [] if is_index else names
