"""A twin's file: the engine, what it was fitted to, the range that it has seen, and its error."""

from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.records.manifest import DisclosedFact
from trilemma.records.storage import read_document, write_document
from trilemma.twin.model import Twin

FORMAT = "trilemma-twin"
FORMAT_VERSION = 1
# Twins once had no way to say "unknown", and wrote false with this sentence.
_CACHE_NEVER_SHOWED = "No stage shared prefixes, so the twin has no prefix cache (--prefix-cache)."
CACHE_NOT_SHOWN = "No stage shared prefixes, so whether there is a prefix cache is unknown (--prefix-cache)."
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_Error = Annotated[float, msgspec.Meta(ge=0, le=100)]


class Server(msgspec.Struct, kw_only=True):
    """The server counts `token_ratio` times the tokens that are asked for, and `template_tokens` more.

    Prompts of the user's, whose length is estimated from their bytes, have `text_ratio` in its place.
    """

    model: str | None = None
    executor: dict[str, DisclosedFact] = {}
    simulated: bool = False
    streams: bool = True
    generates: bool = True
    template_tokens: Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)] = 0.0
    token_ratio: Annotated[float, msgspec.Meta(gt=0, le=100)] = 1.0
    text_ratio: Annotated[float, msgspec.Meta(gt=0, le=100)] | None = None
    output_share: _Amount = 1.0  # of the length limit, to which replies ran

    def counts(self, asked: int, ratio: float | None = None) -> int:
        return max(1, round(asked * (ratio or self.token_ratio) + self.template_tokens))


class Seen(msgspec.Struct, kw_only=True):
    """Lengths are the lowest and highest that stages had much of. Loads are the highest mean of any, on one replica."""

    input_tokens: tuple[_Amount, _Amount]
    output_tokens: tuple[_Amount, _Amount]
    sequences: _Amount
    kv_tokens: _Amount
    saturation: bool
    prefix_sharing: bool
    only_lengths: tuple[_Amount, _Amount] | None = None  # the mean input and output, if there were no others
    always_repeated: _Share = 0.0  # the largest share of its input that a stage repeated, if all repeated theirs


class Miss(msgspec.Struct):
    """Of one statistic, as shares of what was measured."""

    stages: int
    mean: _Error
    worst: _Error


class HeldOutStage(msgspec.Struct):
    """Its mean lengths and running requests. An error is the prediction over the measurement, less 1."""

    name: str
    input_tokens: _Amount
    output_tokens: _Amount
    sequences: _Amount
    errors: dict[str, Annotated[float, msgspec.Meta(gt=-1, le=100)]]


class HeldOut(msgspec.Struct, kw_only=True):
    """`speed` is how much slower or faster than the twin's the server's steps may be."""

    speed: _Error
    statistics: dict[str, Miss]
    stages: list[HeldOutStage]


class Fitted(msgspec.Struct, kw_only=True):
    """One that was written by hand needs only `engine`."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str | None = None
    engine: Twin
    server: Server = msgspec.field(default_factory=Server)
    seen: Seen | None = None
    held_out: HeldOut | None = None
    replicas: int = 1
    sources: list[str] = []
    published: list[str] = []  # the engine's settings that the server published, or that its counters proved
    assumed: list[str] = []


def read_twin(path: Path) -> Fitted:
    if not path.is_file():
        what = (
            "a folder; `trilemma fit` makes a twin of runs" if path.is_dir() else "missing; `trilemma fit` writes one"
        )
        raise InputError(f"expected a twin's file, and {path} is {what}")
    fitted = read_document(path, Fitted, FORMAT, FORMAT_VERSION)
    if fitted.engine.prefix_cache is False and _CACHE_NEVER_SHOWED in fitted.assumed:
        fitted.engine = msgspec.structs.replace(fitted.engine, prefix_cache=None)
        fitted.assumed[fitted.assumed.index(_CACHE_NEVER_SHOWED)] = CACHE_NOT_SHOWN
    return fitted


def check_replaceable(path: Path) -> None:
    """Only a twin is ever written over, since it can be fitted again."""
    if not path.exists():
        if not path.parent.is_dir():
            raise InputError(f"cannot write the twin to {path}: there is no folder {path.parent}")
        return
    try:
        read_twin(path)
    except InputError:
        raise InputError(f"{path} exists and is not a twin, so it is left as it is; name another file") from None


def write_twin(path: Path, fitted: Fitted) -> None:
    check_replaceable(path)
    write_document(path, fitted)
