"""One loaded model: its tokenizer and its session. Calls block, release the GIL, and may come from several threads."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError, needs_extra
from trilemma.pipeline.models import files
from trilemma.pipeline.models.names import FLOAT

# ONNX Runtime reports to its makers unless this is set before it is imported, so no other module imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
with needs_extra("pipeline", "A local model"):
    import onnxruntime
    import tokenizers
    from safetensors.numpy import load_file

    from trilemma.pipeline.models.graph import graph_of

Vector = NDArray[np.float32]
_SLOWER = ["SkipLayerNormFusion"]  # than the two steps that it joins
_LONGEST, _MOST_CHARACTERS_A_TOKEN = 512, 24


class Network:
    """`longest` is the most tokens that it reads; it cuts a text that has more."""

    def __init__(self, name: str, *, classifies: bool) -> None:
        self.name, self.folder = name, files.folder_of(name)
        self.config = files.settings_in(self.folder, files.CONFIG)
        if (weights := files.weights_in(self.folder)) is None:
            raise InputError(f"{name} has no {files.GRAPHS[0]}, and no {files.TENSORS} of a BERT or RoBERTa model")
        try:
            stated = files.settings_in(self.folder, files.SENTENCES).get("max_seq_length")
            self.longest = min(int(stated or self.config.get("max_position_embeddings", _LONGEST)), _LONGEST)
            self._tokenizer = _tokenizer_in(self.folder)
            self._session = self._session_of(weights, classifies=classifies)
            self._inputs = [own.name for own in self._session.get_inputs()]
            self._output = [self._session.get_outputs()[0].name]
            if (len(self.run("a short text")) == 1) != classifies:
                raise InputError("it gives a vector for each token" if classifies else "it gives no vectors of tokens")
        except Exception as error:  # the libraries raise nothing narrower
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            kind = "a classifier or a cross-encoder" if classifies else "an embedder"
            raise InputError(f"{name} cannot be loaded as {kind}: {cause[:300]}") from None

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(_sound(text), add_special_tokens=False))

    def windows(self, text: str) -> Iterator[str]:
        """Overlapping parts of a text, each short enough to be read whole."""
        size = self.longest * 4
        if len(text) <= size and self.count(text) <= self.longest - 2:
            yield text
            return
        size = min(size, len(text) * 2 // 3)
        for start in range(0, len(text) - size // 8, size - size // 8):
            yield from self.windows(text[start : start + size])

    def run(self, text: str, second: str | None = None, longest: int | None = None) -> Vector:
        """A row for each token, or one row of logits."""
        longest = min(longest or self.longest, self.longest)
        texts = [_sound(own[: longest * _MOST_CHARACTERS_A_TOKEN]) for own in (text, second) if own is not None]
        cut = tokenizers.Truncation(longest)
        encoding = self._tokenizer.encode(texts if texts[1:] else texts[0], truncation=cut)
        ids = np.array([encoding.ids], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        given["token_type_ids"] = np.array([encoding.type_ids], np.int64) * (self.config.get("type_vocab_size", 2) > 1)
        given["position_ids"] = np.arange(ids.size, dtype=np.int64)[None]
        output: Vector = self._session.run(self._output, {name: given[name] for name in self._inputs})[0]
        return output.reshape(-1, output.shape[-1])

    def _session_of(self, weights: Path, *, classifies: bool) -> Any:
        """One thread a call: the caller decides how many run at once, and idle threads would spin."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        graph: str | bytes = str(weights)
        if weights.name == files.TENSORS:
            quantizes = not self.name.endswith(FLOAT)
            graph = graph_of(self.config, load_file(weights), classifies=classifies, quantizes=quantizes)
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER)


def _tokenizer_in(folder: Path) -> Any:
    if (folder / files.TOKENIZER).is_file():
        tokenizer = tokenizers.Tokenizer.from_str((folder / files.TOKENIZER).read_text("utf-8-sig"))
    else:
        tokenizer = _word_pieces(folder)
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def _word_pieces(folder: Path) -> Any:
    """Older models have only a list of words."""
    lines = (folder / files.VOCABULARY).read_text("utf-8-sig").removesuffix("\n").split("\n")
    words = {word: number for number, word in enumerate(lines)}
    lowers = bool(files.settings_in(folder, files.CASING).get("do_lower_case", "The" not in words))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(words))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowers)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    single: list[dict[str, Any]] = [{"ids": [words["[CLS]"]]}, {"seq": "A"}, {"ids": [words["[SEP]"]]}]
    pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [words["[SEP]"]], "type_id": 1}]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single, pair)
    return tokenizer


def _sound(text: str) -> str:
    """Without lone surrogates, which JSON can carry and the tokenizer cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
