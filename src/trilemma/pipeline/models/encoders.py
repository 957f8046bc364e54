"""What the stages ask of a model. Each is loaded once in a process, however many stages name it."""

from functools import lru_cache

import numpy as np

from trilemma.errors import InputError
from trilemma.pipeline.models import files
from trilemma.pipeline.models.network import Network, Vector

_PROBE, _ALIKE = "Which 3 rivers don't reach the sea, and why?", 0.98
_E5_PROMPTS = {"query": "query: ", "passage": "passage: "}


class Embedder:
    """Its vectors have length 1."""

    def __init__(self, name: str) -> None:
        self.name, self.network = name, Network(name, classifies=False)
        folder = self.network.folder
        modules = str(files.settings_in(folder, files.MODULES))
        pooling = files.settings_in(folder, files.POOLING)
        ways = {way for way, is_on in pooling.items() if way.startswith("pooling_mode_") and is_on}
        if "Dense" in modules or len(ways) > 1 or ways - {"pooling_mode_cls_token", "pooling_mode_mean_tokens"}:
            raise InputError(f"{name} cannot be used: an embedder must give the mean of its tokens, or its first")
        self._takes_first = "pooling_mode_cls_token" in ways or pooling.get("pooling_mode") == "cls"
        usual = _E5_PROMPTS if "e5-" in name.lower().rpartition("/")[2] else {}  # its files do not state them
        prompts = files.settings_in(folder, files.PROMPTS).get("prompts") or usual
        self._query, self._passage = prompts.get("query", ""), prompts.get("document") or prompts.get("passage", "")
        self.probe = self.embed(_PROBE)

    @property
    def size(self) -> int:
        return len(self.probe)

    def embed(self, text: str, *, passage: bool = False) -> Vector:
        states = self.network.run((self._passage if passage else self._query) + text)
        vector: Vector = states[0] if self._takes_first else states.mean(0)
        return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))

    def made(self, probe: list[float]) -> bool:
        """Whether a stored `probe` is this model's. A name cannot tell: a folder or a hub's model may change."""
        return len(probe) == self.size and float(self.probe @ np.array(probe)) > _ALIKE


class Classifier:
    """Of one text, or as a cross-encoder of two."""

    def __init__(self, name: str) -> None:
        self.name, self.network = name, Network(name, classifies=True)
        names, count = self.network.config.get("id2label") or {}, len(self.logits(_PROBE))
        self.labels = [str(names.get(str(number), f"LABEL_{number}")) for number in range(count)]

    def logits(self, text: str, second: str | None = None, longest: int | None = None) -> Vector:
        row: Vector = self.network.run(text, second, longest)[0]
        return row

    def chances(self, text: str, second: str | None = None) -> dict[str, float]:
        logits = self.logits(text, second).astype(np.float64)
        if len(logits) == 1 or self.network.config.get("problem_type") == "multi_label_classification":
            shares = np.exp(-np.logaddexp(0, -logits))
        else:
            shares = np.exp(logits - np.logaddexp.reduce(logits))
        return dict(zip(self.labels, shares.tolist(), strict=True))


embedder = lru_cache(maxsize=8)(Embedder)
classifier = lru_cache(maxsize=8)(Classifier)
