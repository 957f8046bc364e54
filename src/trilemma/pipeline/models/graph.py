"""An ONNX graph of a BERT-like encoder, made from its tensors, so that no model needs PyTorch or an export.

It takes one text at a time. That wastes nothing on padding, and no text's result depends on its neighbours'.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from trilemma.errors import InputError

Tensors = Mapping[str, NDArray[Any]]
_FUSED, _OPSET, _IR = "com.microsoft", 17, 8
_LARGEST_WEIGHT = 63  # seven bits: with eight, the sums overflow on processors without VNNI
_BERT = (
    *(f"attention.self.{own}" for own in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = (*(f"attention.{own}_lin" for own in ("q", "k", "v", "out")), "sa_layer_norm")
_DISTILBERT += ("ffn.lin1", "ffn.lin2", "output_layer_norm")
_HEADS = {  # the layer before the last, its activation, and the last
    "bert": ("pooler.dense", "Tanh", "classifier"),
    "distilbert": ("pre_classifier", "Relu", "classifier"),
    "roberta": ("classifier.dense", "Tanh", "classifier.out_proj"),
}


def graph_of(config: Mapping[str, Any], tensors: Tensors, *, classifies: bool, quantizes: bool) -> bytes:
    """Its output is each token's state, or a classifier's logits. A missing tensor raises KeyError."""
    family = config["model_type"].removeprefix("xlm-")
    if config.get("hidden_act", config.get("activation")) != "gelu":
        raise InputError("its activation is not GELU")
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise InputError("its positions are not absolute")
    plain = {
        name.removeprefix(f"{family}.").replace(".gamma", ".weight").replace(".beta", ".bias"): values
        for name, values in tensors.items()
    }
    graph = _Graph(plain, config.get("layer_norm_eps", 1e-12), quantizes=quantizes)
    state = graph.embeddings(first_position=config.get("pad_token_id", 1) + 1 if family == "roberta" else 0)
    stack, parts = ("transformer", _DISTILBERT) if family == "distilbert" else ("encoder", _BERT)
    layers, heads = config.get("n_layers") or config["num_hidden_layers"], config.get("n_heads")
    for number in range(layers):
        names = [f"{stack}.layer.{number}.{part}" for part in parts]
        only_first = classifies and number == layers - 1
        state = graph.layer(state, names, heads or config["num_attention_heads"], only_first=only_first)
    return graph.finished(graph.head(state, *_HEADS[family]) if classifies else state)


class _Graph:
    def __init__(self, tensors: Tensors, epsilon: float, *, quantizes: bool) -> None:
        self._tensors, self._epsilon, self._quantizes = tensors, epsilon, quantizes
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def embeddings(self, first_position: int) -> str:
        def rows(kind: str, numbers: str, skipped: int = 0) -> str:
            return self._node("Gather", self._constant(self._get(f"embeddings.{kind}.weight")[skipped:]), numbers)

        state = rows("word_embeddings", "input_ids")
        if "embeddings.token_type_embeddings.weight" in self._tensors:
            state = self._node("Add", state, rows("token_type_embeddings", "token_type_ids"))
        return self._normed(state, rows("position_embeddings", "position_ids", first_position), "embeddings.LayerNorm")

    def layer(self, state: str, names: list[str], heads: int, *, only_first: bool) -> str:
        """A classifier reads only the first token, so its last layer computes no other."""
        query, key, value, out, first_norm, up, down, second_norm = names
        keys, values = self._linear(state, key), self._linear(state, value)
        if only_first:
            state = self._node("Gather", state, self._constant(np.zeros(1, np.int64)), axis=1)
        mixed = self._node(
            "MultiHeadAttention", self._linear(state, query), keys, values, domain=_FUSED, num_heads=heads
        )
        state = self._normed(self._linear(mixed, out), state, first_norm)
        inner = self._node("Gelu", self._linear(state, up), domain=_FUSED)
        return self._normed(self._linear(inner, down), state, second_norm)

    def head(self, state: str, inner: str, activation: str, last: str) -> str:
        self._quantizes = False
        return self._linear(self._node(activation, self._linear(state, inner)), last)

    def finished(self, output: str) -> bytes:
        used = {name for node in self._nodes for name in node.input}
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"])
            for name in ("input_ids", "token_type_ids", "position_ids")
            if name in used
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "encoder", inputs, outputs, self._constants)
        sets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_FUSED, 1)]
        return bytes(helper.make_model(graph, opset_imports=sets, ir_version=_IR).SerializeToString())

    def _linear(self, state: str, name: str) -> str:
        weights, bias = self._get(f"{name}.weight").T, self._constant(self._get(f"{name}.bias"))
        if not self._quantizes:
            return self._node("Add", self._node("MatMul", state, self._constant(weights)), bias)
        scales = np.maximum(np.abs(weights).max(0), np.float32(1e-12)) / np.float32(_LARGEST_WEIGHT)
        whole = self._constant(np.rint(weights / scales).astype(np.int8))
        return self._node("DynamicQuantizeMatMul", state, whole, self._constant(scales), "", bias, domain=_FUSED)

    def _normed(self, state: str, skipped: str, name: str) -> str:
        scale, bias = (self._constant(self._get(f"{name}.{part}")) for part in ("weight", "bias"))
        return self._node("LayerNormalization", self._node("Add", state, skipped), scale, bias, epsilon=self._epsilon)

    def _get(self, name: str) -> NDArray[np.float32]:
        return self._tensors[name].astype(np.float32, copy=False)

    def _constant(self, values: NDArray[Any]) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        return name

    def _node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name
