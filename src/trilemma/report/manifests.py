"""The pieces of an autoscaler's file, in YAML, PromQL and cron, written so that a user's text stays text."""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from trilemma.policy.autoscaling import DAY_S, Pace, Shift
from trilemma.text import printable

Document = dict[str, object]
_WIDTH = 118
_LONGEST_WINDOW_S, _LONGEST_PERIOD_S = 3600, 1800  # the API server refuses more
_POD_STEM_LENGTH = 58  # the API server cuts a generated name here, and adds five random characters
_LONGEST_TEMPLATE_HASH = 10
_GENERATED_CHARACTER = "[bcdfghjklmnpqrstvwxz2456789]"  # of both the hash and the random characters
_STRING_OR_GAP = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)|(?:\s|#[^\r\n]*)+""")


class Metric(NamedTuple):
    name: str
    query: str
    target: str


def as_yaml(document: Document) -> str:
    """Keys are ours, and go as they are. Every string is quoted."""
    return "".join(f"{line}\n" for line in _lines(document))


def comment(sentence: str, *, wrap: bool = True) -> str:
    line = printable(sentence)
    lines = textwrap.wrap(line, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "".join(f"# {own}\n" for own in (lines if wrap else [line]))


def bullets(heading: str, sentences: Iterable[str]) -> str:
    body = "".join(comment(f"- {sentence}") for sentence in sentences)
    return body and comment(heading) + body


def decimal(value: float) -> str:
    """To a thousandth, which is all that an HPA keeps, and never with an exponent, which YAML may read as text."""
    return f"{value:.3f}".rstrip("0").rstrip(".")


def kubernetes_name(text: str, longest: int = 253) -> str:
    """A DNS subdomain. One that is valid already is kept."""
    parts = (re.sub(r"[^a-z0-9-]+", "-", part).strip("-") for part in text.lower().split("."))
    return ".".join(filter(None, parts))[:longest].rstrip("-.") or "pool"


def pod_pattern(deployment: str) -> str:
    """Returns a regular expression for the whole names of a Deployment's pods.

    A pod is named NAME-HASH- and five random characters, with all before those cut to 58 characters. The pattern allows
    only these forms, so that "chat" does not count the pods of "chat-large".
    """
    stem = f"{deployment}-"[:_POD_STEM_LENGTH]
    room = _POD_STEM_LENGTH - len(stem)
    endings = []
    if room >= 2:
        longest_hash = min(_LONGEST_TEMPLATE_HASH, room - 1)
        endings.append(f"{_GENERATED_CHARACTER}{{1,{longest_hash}}}-{_GENERATED_CHARACTER}{{5}}")
    if has_cut_pod_names(deployment):
        endings.append(f"{_GENERATED_CHARACTER}{{{room + 5}}}")
    return f"{stem.replace('.', '[.]')}({'|'.join(endings)})"


def has_cut_pod_names(deployment: str) -> bool:
    """Returns whether a Deployment's name is so long that Kubernetes may cut the names of its pods."""
    return len(f"{deployment}-") + _LONGEST_TEMPLATE_HASH >= _POD_STEM_LENGTH


def one_line(query: str) -> str:
    """PromQL without its comments, one of which would swallow whatever is put after it."""
    return _STRING_OR_GAP.sub(lambda found: found[1] or " ", query).strip()


def over(query: str, window_s: int) -> str:
    """The recent values of an instant query. Without a step, Prometheus would take one a minute."""
    return f"({query})[{window_s}s:{min(5, max(1, window_s // 6))}s]"


def rounded_target(value: float, notes: list[str]) -> str:
    text = decimal(max(value, 0.001))
    if not math.isclose(float(text), value, rel_tol=0.001):
        notes.append(f"The target of {value:g} is rounded to {text}.")
    return text


def scaling_rules(way: str, window_s: int, pace: Pace, notes: list[str]) -> Document:
    if window_s > _LONGEST_WINDOW_S:
        notes.append(f"The {way} window of {window_s} s is cut to {_LONGEST_WINDOW_S} s, the most in Kubernetes.")
    rules: Document = {"stabilizationWindowSeconds": min(window_s, _LONGEST_WINDOW_S)}
    if not pace.replicas and not pace.share:
        return rules | {"selectPolicy": "Disabled"}
    period_s = min(max(1, pace.period_s), _LONGEST_PERIOD_S)
    if period_s != pace.period_s:
        notes.append(f"The {way} pace's period is {period_s} s, as Kubernetes refuses {pace.period_s} s.")
    percent = max(1, round(100 * pace.share)) if pace.share else 0
    if not math.isclose(percent, 100 * pace.share):
        notes.append(f"The {way} pace of {100 * pace.share:g}% is rounded to {percent}%.")
    limits = {"Pods": pace.replicas, "Percent": percent}
    policies = [{"type": kind, "value": value, "periodSeconds": period_s} for kind, value in limits.items() if value]
    return rules | {"selectPolicy": "Max", "policies": policies}


def _span(shift: Shift) -> tuple[float, float]:
    start_s = shift.from_s % DAY_S
    return start_s, (shift.to_s - shift.from_s) % DAY_S or DAY_S


def shift_metric(index: int, shift: Shift) -> Metric:
    start_s, length_s = map(decimal, _span(shift))
    inside = f"(time() - {start_s}) % {DAY_S} < bool {length_s}"
    return Metric(f"shift-{index}", f"vector({shift.replicas} * ({inside}))", "1")


def crons(shift: Shift, notes: list[str]) -> list[Document]:
    start_s, length_s = _span(shift)
    start, end = math.floor(start_s / 60), math.ceil((start_s + length_s) / 60)
    if shift.from_s % 60 or shift.to_s % 60:
        notes.append("Cron counts in minutes, so shifts are widened to whole ones.")
    # KEDA refuses an end that equals the start, so a whole day is two halves.
    spans = [(0, 720), (720, 0)] if 60 * (end - start) >= DAY_S else [(start, end)]
    return [cron(shift.replicas, *span) for span in spans]


def cron(replicas: int, start_min: int, end_min: int) -> Document:
    start, end = (f"{minute % 60} {minute // 60 % 24} * * *" for minute in (start_min, end_min))
    metadata = {"timezone": "Etc/UTC", "start": start, "end": end, "desiredReplicas": str(replicas)}
    return {"type": "cron", "metadata": metadata}


def _lines(mapping: Mapping[str, object]) -> Iterator[str]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield f"{key}:"
            yield from (f"  {line}" for line in _lines(value))
        elif isinstance(value, list):
            yield f"{key}:"
            for item in value:
                yield from (f"  {' ' if index else '-'} {line}" for index, line in enumerate(_lines(item)))
        else:
            yield f"{key}: {_scalar(value)}"


def _scalar(value: object) -> str:
    if isinstance(value, float):
        return decimal(value)
    # YAML has no surrogate pairs, and takes more characters for line breaks than JSON does.
    quoted = json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", quoted)
