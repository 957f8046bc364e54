"""Counting tokens: with the user's tokenizer, or by a rule of thumb."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from trilemma.errors import InputError, needs_extra
from trilemma.workload.prompts import CLOSING, WORDS, Prompts

CountTokens = Callable[[str], int]

LARGEST_FILE = 200 * 10**6
_HUB = "hf:"
_FEWEST_WORDS = 32


def estimate_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // 4)


class Tokenizer:
    """From a tokenizer.json, a folder that holds one, or `hf:NAME` on the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        with needs_extra("tokenizer", "--tokenizer"):
            import tokenizers
        try:
            loaded: Any = self._load(tokenizers.Tokenizer)
            if hasattr(loaded, "compile"):  # from version 1
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        except InputError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"--tokenizer: {name} is not a tokenizer that can be loaded: {error}"[:400]) from None
        self._encode = loaded.encode

    def _load(self, library: Any) -> Any:
        if self.name.startswith(_HUB):
            return library.from_pretrained(self.name.removeprefix(_HUB))
        path = Path(self.name).expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"--tokenizer: {path} is not a file; name a tokenizer.json, or hf:NAME to download one")
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"--tokenizer: {path} passes the limit of {LARGEST_FILE // 10**6} MB")
        return library.from_str(path.read_text("utf-8-sig"))

    def count(self, text: str) -> int:
        """Without the special tokens that a server adds."""
        return len(self._encode(text, add_special_tokens=False).ids)

    @cached_property
    def words(self) -> list[str]:
        """Those that are one token wherever they stand, so that a prompt's length needs no counting."""
        candidates = dict.fromkeys([*WORDS, *CLOSING.split()])
        words = [word for word in candidates if self.count(word) == 1 and self.count(f"{word} {word}") == 2]
        if len(words) < _FEWEST_WORDS or self.count(Prompts(0, "", words).text(0, 20_000)) != 20_000:
            raise InputError(f"--tokenizer: {self.name} does not keep English words whole, so lengths cannot be exact")
        return words

    def fit(self, text: str, tokens: int) -> str:
        """Cut or repeated to exactly this length."""
        if (count := self.count(text)) < tokens:
            text = "\n".join([text] * (tokens // max(1, count) + 1))
            count = self.count(text)
        end = len(text)
        while count > tokens:
            end = min(end - 1, end * tokens // count)
            count = self.count(text[:end].rstrip())
        text, count = text[:end].rstrip(), self.count(text[:end].rstrip())
        return " ".join([text, *[self.words[0]] * (tokens - count)]).lstrip() if count < tokens else text
