"""Small local models on ONNX Runtime: embedders, cross-encoders and classifiers.

Calls block, release the GIL, and may come from several threads. Each model is loaded once in a process, however many
stages name it. A model takes one text at a time, which wastes nothing on padding, and keeps each text's result
independent of its neighbors'.

This is the only module that may import ONNX Runtime, because it must turn the runtime's telemetry off first.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.assistant.settings import FLOAT_SUFFIX, HUB_PREFIX
from trilemma.errors import InputError, needs_extra
from trilemma.files.text import decode_text
from trilemma.text import replace_surrogates

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
with needs_extra("pipeline", "A local model"):
    import onnxruntime
    import tokenizers
    from onnx import TensorProto, helper, numpy_helper
    from safetensors.numpy import load_file

Vector = NDArray[np.float32]
Tensors = Mapping[str, NDArray[Any]]

_PROBE_TEXT = "Which 3 rivers don't reach the sea, and why?"
_MIN_PROBE_SIMILARITY = 0.98
_PROBE_DECIMALS = 5
_E5_PROMPTS = {"query": "query: ", "passage": "passage: "}
_MAX_TOKENS = 512
_MAX_CHARACTERS_PER_TOKEN = 24
_DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]  # slower than the two steps that it fuses
_LOG_FATAL_ONLY = 4


class Embedder:
    """A model that turns a text into a vector of length 1.

    `probe` is its vector of a fixed text. Files store that to recognize the model, since a name cannot: the content of
    a folder or of a hub's repository may change.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.model = OnnxModel(name, is_classifier=False)
        folder = self.model.folder
        modules = str(_read_json(folder / _MODULES_FILE))
        pooling = _read_json(folder / _POOLING_FILE)
        modes = {mode for mode, is_on in pooling.items() if mode.startswith("pooling_mode_") and is_on}
        if "Dense" in modules or len(modes) > 1 or modes - {"pooling_mode_cls_token", "pooling_mode_mean_tokens"}:
            raise InputError(f"{name} cannot be used: an embedder must give the mean of its tokens, or its first")
        self._uses_cls_token = "pooling_mode_cls_token" in modes or pooling.get("pooling_mode") == "cls"
        prompts = _read_json(folder / _PROMPTS_FILE).get("prompts") or {}
        if not prompts and "e5-" in name.lower().rpartition("/")[2]:  # E5's files do not state its prompts
            prompts = _E5_PROMPTS
        self._query_prompt = prompts.get("query", "")
        self._passage_prompt = prompts.get("document") or prompts.get("passage", "")
        self.probe = self.embed(_PROBE_TEXT)

    @property
    def dimensions(self) -> int:
        """The length of its vectors."""
        return len(self.probe)

    @property
    def stored_probe(self) -> list[float]:
        """The probe as files store it."""
        rounded: list[float] = np.round(self.probe.astype(np.float64), _PROBE_DECIMALS).tolist()
        return rounded

    def embed(self, text: str, *, passage: bool = False) -> Vector:
        """Returns the vector of a question, or of a `passage` of a document."""
        prompt = self._passage_prompt if passage else self._query_prompt
        states = self.model.run(prompt + text)
        vector: Vector = states[0] if self._uses_cls_token else states.mean(0)
        return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))

    def matches_probe(self, probe: list[float]) -> bool:
        """Returns whether a stored probe is this model's."""
        return len(probe) == self.dimensions and float(self.probe @ np.array(probe)) > _MIN_PROBE_SIMILARITY


class TextClassifier:
    """A model that classifies one text, or as a cross-encoder a pair of texts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.model = OnnxModel(name, is_classifier=True)
        names = self.model.config.get("id2label") or {}
        label_count = len(self.logits(_PROBE_TEXT))
        self.labels = [str(names.get(str(number), f"LABEL_{number}")) for number in range(label_count)]

    def logits(self, text: str, second: str | None = None, max_tokens: int | None = None) -> Vector:
        """Returns one logit for each label."""
        row: Vector = self.model.run(text, second, max_tokens)[0]
        return row

    def probabilities(self, text: str, second: str | None = None) -> dict[str, float]:
        """Returns each label's probability: by a sigmoid if labels are independent, and otherwise by a softmax."""
        logits = self.logits(text, second).astype(np.float64)
        if len(logits) == 1 or self.model.config.get("problem_type") == "multi_label_classification":
            shares = np.exp(-np.logaddexp(0, -logits))
        else:
            shares = np.exp(logits - np.logaddexp.reduce(logits))
        return dict(zip(self.labels, shares.tolist(), strict=True))


load_embedder = lru_cache(maxsize=8)(Embedder)
load_classifier = lru_cache(maxsize=8)(TextClassifier)


def unload_models() -> None:
    """Frees the loaded models, in a process that only had to check them."""
    load_embedder.cache_clear()
    load_classifier.cache_clear()


class OnnxModel:
    """One loaded model: its tokenizer and its session. It truncates a text that has more than `max_tokens`."""

    def __init__(self, name: str, *, is_classifier: bool) -> None:
        self.name = name
        self.folder = find_model_folder(name)
        self.config = _read_json(self.folder / _CONFIG_FILE)
        weights = _find_weights(self.folder)
        if weights is None:
            raise InputError(f"{name} has no {_ONNX_FILES[0]}, and no {_TENSORS_FILE} of a BERT or RoBERTa model")
        try:
            stated_limit = _read_json(self.folder / _SENTENCE_CONFIG_FILE).get("max_seq_length")
            limit = stated_limit or self.config.get("max_position_embeddings", _MAX_TOKENS)
            self.max_tokens = min(int(limit), _MAX_TOKENS)
            self._tokenizer = _load_tokenizer(self.folder)
            self._session = self._open_session(weights, is_classifier=is_classifier)
            self._input_names = [node.name for node in self._session.get_inputs()]
            self._output_names = [self._session.get_outputs()[0].name]
            gives_one_row = len(self.run("a short text")) == 1
            if is_classifier and not gives_one_row:
                raise InputError("it gives a vector for each token")
            if gives_one_row and not is_classifier:
                raise InputError("it gives no vectors of tokens")
        except Exception as error:  # the libraries raise nothing narrower
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            kind = "a classifier or a cross-encoder" if is_classifier else "an embedder"
            raise InputError(f"{name} cannot be loaded as {kind}: {cause[:300]}") from None

    def count_tokens(self, text: str) -> int:
        """Returns the number of tokens in a text, without special tokens."""
        return len(self._tokenizer.encode(replace_surrogates(text), add_special_tokens=False))

    def split_into_windows(self, text: str) -> Iterator[str]:
        """Yields overlapping parts of a text, each short enough to be read whole."""
        length = self.max_tokens * 4
        if len(text) <= length and self.count_tokens(text) <= self.max_tokens - 2:
            yield text
            return
        length = min(length, len(text) * 2 // 3)
        overlap = length // 8
        for start in range(0, len(text) - overlap, length - overlap):
            yield from self.split_into_windows(text[start : start + length])

    def run(self, text: str, second: str | None = None, max_tokens: int | None = None) -> Vector:
        """Returns a row for each token, or a classifier's one row of logits."""
        max_tokens = min(max_tokens or self.max_tokens, self.max_tokens)
        max_characters = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        texts = [replace_surrogates(part[:max_characters]) for part in (text, second) if part is not None]
        truncation = tokenizers.Truncation(max_tokens)
        encoding = self._tokenizer.encode(texts[0] if second is None else texts, truncation=truncation)
        ids = np.array([encoding.ids], np.int64)
        has_token_types = self.config.get("type_vocab_size", 2) > 1
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.array([encoding.type_ids], np.int64) if has_token_types else np.zeros_like(ids),
            "position_ids": np.arange(ids.size, dtype=np.int64)[None],
        }
        output: Vector = self._session.run(self._output_names, {name: inputs[name] for name in self._input_names})[0]
        return output.reshape(-1, output.shape[-1])

    def _open_session(self, weights: Path, *, is_classifier: bool) -> Any:
        """Gives each call one thread: the caller decides how many run at once, and idle threads would spin."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.inter_op_num_threads = 1
        options.log_severity_level = _LOG_FATAL_ONLY
        graph: str | bytes = str(weights)
        if weights.name == _TENSORS_FILE:
            quantize = not self.name.endswith(FLOAT_SUFFIX)
            graph = _build_graph(self.config, load_file(weights), is_classifier=is_classifier, quantize=quantize)
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(graph, options, providers, disabled_optimizers=_DISABLED_OPTIMIZERS)


def _load_tokenizer(folder: Path) -> Any:
    if (folder / _TOKENIZER_FILE).is_file():
        tokenizer = tokenizers.Tokenizer.from_str(decode_text((folder / _TOKENIZER_FILE).read_bytes()))
    else:
        tokenizer = _build_wordpiece_tokenizer(folder)
    tokenizer.padding = None
    tokenizer.truncation = None
    return tokenizer.compile()


def _build_wordpiece_tokenizer(folder: Path) -> Any:
    """Builds BERT's tokenizer for an older model, which has only a vocabulary."""
    lines = decode_text((folder / _VOCABULARY_FILE).read_bytes()).removesuffix("\n").split("\n")
    words = {word: number for number, word in enumerate(lines)}
    lowercase = bool(_read_json(folder / _TOKENIZER_CONFIG_FILE).get("do_lower_case", "The" not in words))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(words))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    single: list[dict[str, Any]] = [{"ids": [words["[CLS]"]]}, {"seq": "A"}, {"ids": [words["[SEP]"]]}]
    pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [words["[SEP]"]], "type_id": 1}]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single, pair)
    return tokenizer


# A model's files

_CONFIG_FILE = "config.json"
_TOKENIZER_FILE = "tokenizer.json"
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_VOCABULARY_FILE = "vocab.txt"
_TENSORS_FILE = "model.safetensors"
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_MODULES_FILE = "modules.json"
_POOLING_FILE = "1_Pooling/config.json"
_SENTENCE_CONFIG_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
_BUILDABLE_ARCHITECTURES = ("bert", "distilbert", "roberta", "xlm-roberta")
_MAX_CONFIG_BYTES = 10**7


def find_model_folder(name: str) -> Path:
    """Returns the folder with a model's files. The hub is contacted only for a model that is not on this machine."""
    name = name.removesuffix(FLOAT_SUFFIX)
    folder = _fetch_from_hub(name.removeprefix(HUB_PREFIX)) if name.startswith(HUB_PREFIX) else Path(name)
    if not (folder / _CONFIG_FILE).is_file():
        raise InputError(f"{folder} has no {_CONFIG_FILE}; fill it with `hf download OWNER/NAME --local-dir {folder}`")
    return folder


def _fetch_from_hub(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with needs_extra("pipeline", "A model from the hub"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def download(file: str) -> Path | None:
        with contextlib.suppress(Exception):  # the library's errors differ by version and by the cause
            return Path(hf_hub_download(repository, file))
        return None

    cached_config = try_to_load_from_cache(repository, _CONFIG_FILE)
    if isinstance(cached_config, str) and _is_complete(Path(cached_config).parent):
        return Path(cached_config).parent
    print(f"Downloading {repository} from the Hugging Face Hub.", file=sys.stderr, flush=True)
    if config := download(_CONFIG_FILE):
        for file in (_MODULES_FILE, _POOLING_FILE, _SENTENCE_CONFIG_FILE, _PROMPTS_FILE, _TOKENIZER_CONFIG_FILE):
            download(file)
        has_tokenizer = any(map(download, (_TOKENIZER_FILE, _VOCABULARY_FILE)))
        if has_tokenizer and any(map(download, _weight_file_names(config.parent))):
            return config.parent
    raise InputError(
        f"the model {repository} is not on this machine, and its ONNX or safetensors files could not be downloaded; "
        f"run `hf download {repository}`, or name a folder that holds it"
    )


def _is_complete(folder: Path) -> bool:
    """Returns whether a download has everything that is needed, since an earlier one may have been interrupted."""
    has_tokenizer = (folder / _TOKENIZER_FILE).is_file() or (folder / _VOCABULARY_FILE).is_file()
    lacks_pooling = (folder / _MODULES_FILE).is_file() and not (folder / _POOLING_FILE).is_file()
    return has_tokenizer and _find_weights(folder) is not None and not lacks_pooling


def _find_weights(folder: Path) -> Path | None:
    return next((folder / name for name in _weight_file_names(folder) if (folder / name).is_file()), None)


def _weight_file_names(folder: Path) -> tuple[str, ...]:
    """Prefers the tensors of a known architecture, since the graph that is built from them is quicker."""
    if _read_json(folder / _CONFIG_FILE).get("model_type") in _BUILDABLE_ARCHITECTURES:
        return (_TENSORS_FILE, *_ONNX_FILES)
    return _ONNX_FILES


def _read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's configuration files. A missing one is empty."""
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is too large")
        document = json.loads(decode_text(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}"[:400]) from None
    return document if isinstance(document, dict) else {"items": document}


# The ONNX graph of a BERT-like encoder, built from its tensors so that no model needs PyTorch or an export

_FUSED_DOMAIN = "com.microsoft"
_OPSET_VERSION = 17
_IR_VERSION = 8
_MAX_QUANTIZED_WEIGHT = 63  # seven bits: with eight, the sums overflow on processors without VNNI


class _EncoderLayerNames(NamedTuple):
    """What an architecture calls the tensors of one layer."""

    query: str
    key: str
    value: str
    attention_output: str
    attention_norm: str
    feed_forward_up: str
    feed_forward_down: str
    output_norm: str


_BERT_LAYER = _EncoderLayerNames(
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    feed_forward_up="intermediate.dense",
    feed_forward_down="output.dense",
    output_norm="output.LayerNorm",
)
_DISTILBERT_LAYER = _EncoderLayerNames(
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    feed_forward_up="ffn.lin1",
    feed_forward_down="ffn.lin2",
    output_norm="output_layer_norm",
)
_CLASSIFIER_HEADS = {  # the layer before the last, its activation, and the last
    "bert": ("pooler.dense", "Tanh", "classifier"),
    "distilbert": ("pre_classifier", "Relu", "classifier"),
    "roberta": ("classifier.dense", "Tanh", "classifier.out_proj"),
}


def _build_graph(config: Mapping[str, Any], tensors: Tensors, *, is_classifier: bool, quantize: bool) -> bytes:
    """Returns a graph that outputs each token's state, or a classifier's logits. A missing tensor raises KeyError."""
    family = config["model_type"].removeprefix("xlm-")
    if config.get("hidden_act", config.get("activation")) != "gelu":
        raise InputError("its activation is not GELU")
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise InputError("its positions are not absolute")
    renamed = {
        name.removeprefix(f"{family}.").replace(".gamma", ".weight").replace(".beta", ".bias"): values
        for name, values in tensors.items()
    }
    graph = _OnnxGraphBuilder(renamed, config.get("layer_norm_eps", 1e-12), quantize=quantize)
    first_position = config.get("pad_token_id", 1) + 1 if family == "roberta" else 0
    state = graph.add_embeddings(first_position)
    stack = "transformer" if family == "distilbert" else "encoder"
    layer = _DISTILBERT_LAYER if family == "distilbert" else _BERT_LAYER
    layer_count = config.get("n_layers") or config["num_hidden_layers"]
    head_count = config.get("n_heads") or config["num_attention_heads"]
    for number in range(layer_count):
        names = _EncoderLayerNames(*(f"{stack}.layer.{number}.{name}" for name in layer))
        # A classifier reads only the first token, so its last layer computes no other.
        first_token_only = is_classifier and number == layer_count - 1
        state = graph.add_layer(state, names, head_count, first_token_only=first_token_only)
    if is_classifier:
        state = graph.add_classifier_head(state, *_CLASSIFIER_HEADS[family])
    return graph.serialize(state)


class _OnnxGraphBuilder:
    """Collects the nodes of a graph. Each method takes and returns the names of values in it."""

    def __init__(self, tensors: Tensors, epsilon: float, *, quantize: bool) -> None:
        self._tensors = tensors
        self._epsilon = epsilon
        self._quantize = quantize
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_embeddings(self, first_position: int) -> str:
        """Adds the normalized sum of the word, token type and position embeddings."""

        def look_up(table: str, ids: str, first_row: int = 0) -> str:
            return self._node("Gather", self._constant(self._tensor(f"embeddings.{table}.weight")[first_row:]), ids)

        state = look_up("word_embeddings", "input_ids")
        if "embeddings.token_type_embeddings.weight" in self._tensors:
            state = self._node("Add", state, look_up("token_type_embeddings", "token_type_ids"))
        positions = look_up("position_embeddings", "position_ids", first_position)
        return self._add_and_norm(state, positions, "embeddings.LayerNorm")

    def add_layer(self, state: str, names: _EncoderLayerNames, head_count: int, *, first_token_only: bool) -> str:
        """Adds one layer of self-attention and its feed-forward network."""
        keys = self._linear(state, names.key)
        values = self._linear(state, names.value)
        if first_token_only:
            state = self._node("Gather", state, self._constant(np.zeros(1, np.int64)), axis=1)
        queries = self._linear(state, names.query)
        attention = self._node("MultiHeadAttention", queries, keys, values, domain=_FUSED_DOMAIN, num_heads=head_count)
        state = self._add_and_norm(self._linear(attention, names.attention_output), state, names.attention_norm)
        hidden = self._node("Gelu", self._linear(state, names.feed_forward_up), domain=_FUSED_DOMAIN)
        return self._add_and_norm(self._linear(hidden, names.feed_forward_down), state, names.output_norm)

    def add_classifier_head(self, state: str, hidden_layer: str, activation: str, last_layer: str) -> str:
        """Adds the layers that give the logits, in full precision."""
        self._quantize = False
        return self._linear(self._node(activation, self._linear(state, hidden_layer)), last_layer)

    def serialize(self, output: str) -> bytes:
        """Returns the ONNX model whose output is this value."""
        used = {name for node in self._nodes for name in node.input}
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"])
            for name in ("input_ids", "token_type_ids", "position_ids")
            if name in used
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "encoder", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET_VERSION), helper.make_opsetid(_FUSED_DOMAIN, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())

    def _linear(self, state: str, name: str) -> str:
        weights = self._tensor(f"{name}.weight").T
        bias = self._constant(self._tensor(f"{name}.bias"))
        if not self._quantize:
            return self._node("Add", self._node("MatMul", state, self._constant(weights)), bias)
        scales = np.maximum(np.abs(weights).max(0), np.float32(1e-12)) / np.float32(_MAX_QUANTIZED_WEIGHT)
        int8 = self._constant(np.rint(weights / scales).astype(np.int8))
        return self._node("DynamicQuantizeMatMul", state, int8, self._constant(scales), "", bias, domain=_FUSED_DOMAIN)

    def _add_and_norm(self, state: str, residual: str, name: str) -> str:
        scale = self._constant(self._tensor(f"{name}.weight"))
        bias = self._constant(self._tensor(f"{name}.bias"))
        return self._node("LayerNormalization", self._node("Add", state, residual), scale, bias, epsilon=self._epsilon)

    def _tensor(self, name: str) -> NDArray[np.float32]:
        return self._tensors[name].astype(np.float32, copy=False)

    def _constant(self, values: NDArray[Any]) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        return name

    def _node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name
