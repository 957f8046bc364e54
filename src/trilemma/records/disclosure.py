"""The facts about what served a run, without which its figures cannot be compared or repeated."""

from collections.abc import Mapping

from trilemma.errors import InputError
from trilemma.records.manifest import Fact

NOT_DISCLOSED = Fact("not disclosed", "none")
EXECUTOR = {
    "model_size": ("the model's size", "8B parameters"),
    "precision": ("the precision of its weights", "FP8"),
    "accelerator": ("the accelerators and their number, or the CPU", "2 x H100 80GB"),
    "driver": ("the accelerator's driver", "NVIDIA 570.86"),
    "runtime": ("the compute runtime", "CUDA 12.8"),
    "framework": ("the framework", "PyTorch 2.7"),
    "server": ("the model server", "vLLM 0.10"),
    "batch_policy": ("how requests are batched", "continuous, up to 256 sequences"),
}
_NO_ANSWERS = (NOT_DISCLOSED.value, "undisclosed", "unknown", "?", "-", "tbd", "todo")


def stated(values: Mapping[str, str | None]) -> dict[str, Fact]:
    """What the user says. Words that only mean "I don't know" leave the gap open."""
    return {
        name: Fact(text.strip(), "user")
        for name, text in values.items()
        if text and text.strip().lower() not in _NO_ANSWERS
    }


def combined(known: Mapping[str, Fact], said: Mapping[str, Fact]) -> dict[str, Fact]:
    """What a server or a machine told stands. If the user says otherwise, that is shown beside it."""
    facts = dict(known)
    for name, fact in said.items():
        told = known.get(name)
        if told is None or told.source == "user":
            facts[name] = fact
        elif fact.value.casefold() not in told.value.casefold():
            facts[name] = Fact(f"{told.value} (stated: {fact.value})", told.source)
    return facts


def refuse_gaps(facts: Mapping[str, Fact], *, model_known: bool) -> None:
    if not model_known:
        raise InputError("--strict: the model is not disclosed; name it with --model")
    if gaps := [name for name in EXECUTOR if name not in facts]:
        flag = f"--executor-{gaps[0].replace('_', '-')}"
        raise InputError(
            f"--strict: not disclosed: {', '.join(gaps)}. State each under [executor] in trilemma.toml, or with a "
            f"flag, as in {flag} '{EXECUTOR[gaps[0]][1]}'; 'none' is an answer too"
        )
