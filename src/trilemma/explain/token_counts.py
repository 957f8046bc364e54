"""Tokens in an object of usage, as Langfuse, MLflow, LangSmith and the providers' own replies spell it."""

import math
from typing import Any, NamedTuple

_LARGEST = 1e12
_INPUT = ("input", "inputtokens", "prompttokens", "prompttokencount", "inputusage")
_OUTPUT = ("output", "outputtokens", "completiontokens", "candidatestokencount", "outputusage")
_TOTAL = ("total", "totaltokens", "totaltokencount", "totalusage")
_CACHED = ("cacheread", "cached", "cachehit")
_WRITTEN = ("cachecreation", "cachewrite")
_REASONING = ("reasoning", "thoughts")


class Counts(NamedTuple):
    """A count that is not given is NaN."""

    input: float = math.nan
    output: float = math.nan
    cached: float = math.nan
    written: float = math.nan
    reasoning: float = math.nan
    total: float = math.nan

    def inclusive(self) -> "Counts":
        """With the cache's tokens inside the input, and reasoning inside the output, as prices take them.

        Anthropic's and Bedrock's input leaves the cache out, and Gemini's output leaves reasoning out. That shows
        where a part is larger than its whole, or where the total has room for it.
        """
        in_cache = _or_zero(self.cached) + _or_zero(self.written)
        reasoning = _or_zero(self.reasoning)
        unexplained = self.total - self.input - self.output
        input_tokens = self.input
        output_tokens = self.output
        if in_cache > self.input or (in_cache and unexplained in (in_cache, in_cache + reasoning)):
            input_tokens += in_cache
            unexplained -= in_cache
        if reasoning > self.output or (reasoning and unexplained == reasoning):
            output_tokens += reasoning
        return self._replace(input=input_tokens, output=output_tokens)

    def with_the_total(self) -> "Counts":
        """Counts tokens that are only in the total as reasoning, as is done for a reply."""
        beyond = self.total - self.input - self.output
        if not (beyond > 0 and self.input > 0 and self.output > 0):
            return self
        return self._replace(output=self.output + beyond, reasoning=_or_zero(self.reasoning) + beyond)


def number_of(value: Any) -> float:
    if value is None:
        return math.nan
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if 0 <= number <= _LARGEST else math.nan


def counts_in(usage: dict[str, Any]) -> Counts:
    """Langfuse's own kinds of tokens come on top of its `input` and `output`, unless the total says otherwise."""
    flat = _numbers({name: value for name, value in usage.items() if "." not in name})
    # Langfuse passes on a span's attribute that it does not know, such as prompt_details.cache_read. That is a part
    # of the input or output, although Langfuse's total adds it.
    details = _numbers({name: value for name, value in usage.items() if "." in name})
    if details and 2 * flat.get("total", 0) == sum(flat.values()) + sum(details.values()):
        flat.pop("total", None)
    for name, inner in usage.items():
        if isinstance(inner, dict):
            details |= {_plain(name) + kind: count for kind, count in _numbers(inner).items()}
    every = details | flat
    counts = Counts(
        input=next((flat[name] for name in _INPUT if name in flat), math.nan),
        output=next((flat[name] for name in _OUTPUT if name in flat), math.nan),
        cached=_largest(every, _CACHED),
        written=_largest(every, _WRITTEN),
        reasoning=_largest(every, _REASONING),
        total=next((flat[name] for name in _TOTAL if name in flat), math.nan),
    )
    if counts.input + counts.output == counts.total or flat.keys() & {*_INPUT[1:], *_OUTPUT[1:]}:
        return counts
    inputs = [count for name, count in flat.items() if "input" in name or "prompt" in name]
    outputs = [count for name, count in flat.items() if "output" in name or "completion" in name]
    return counts._replace(input=sum(inputs) if inputs else math.nan, output=sum(outputs) if outputs else math.nan)


def _numbers(usage: dict[str, Any]) -> dict[str, float]:
    numbers = {_plain(name): number_of(value) for name, value in usage.items()}
    return {name: count for name, count in numbers.items() if count >= 0 and "cost" not in name}


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace(".", "")


def _largest(counts: dict[str, float], words: tuple[str, ...]) -> float:
    """A kind may come under several names. Writes to a cache may also be split by how long they are kept."""
    wholes = []
    parts = []
    for name, count in counts.items():
        if "uncached" in name or not any(word in name for word in words):
            continue
        if "5m" in name or "1h" in name:
            parts.append(count)
        else:
            wholes.append(count)
    if parts:
        wholes.append(sum(parts))
    return max(wholes, default=math.nan)


def _or_zero(count: float) -> float:
    return count if count > 0 else 0.0
