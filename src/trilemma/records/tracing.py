"""What ties a request to its server's account of it: the ids in `traceparent`, and `Server-Timing`."""

import hashlib
import re
from collections.abc import Sequence

from trilemma.records.record import Record
from trilemma.text import quote

SPANS = "spans.jsonl"
_LONGEST, _MOST = 8192, 32
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_METRIC = re.compile(
    r"\s*([\w!#$%&'*+.^`|~-]{1,64})\s*(?:;.*?)?;\s*dur\s*=\s*\"?([0-9.]+(?:e-?\d)?)\"?\s*(?:;.*)?", re.I
)


def ids_of(salt: str, record: Record, *, cold: bool = False) -> tuple[str, str]:
    """Of its trace and its span. They follow from the run's salt and the request's place, so no record stores them."""
    place = f"{salt}:{record.index}:{record.turn or 0}:{record.step or 0}:{record.branch or 0}"
    digest = hashlib.blake2b(f"{place}{':cold' * cold}".encode(), digest_size=24).hexdigest()
    return digest[:32], digest[32:]


def server_timing(header: str, secrets: Sequence[str] = ()) -> dict[str, float] | None:
    """Each name's milliseconds, added up where it is repeated. Descriptions are dropped: they may hold any text."""
    plain = _QUOTED.sub(lambda found: re.sub("[,;]", " ", found[0]), header[:_LONGEST])
    found: dict[str, float] = {}
    for metric in filter(None, map(_METRIC.fullmatch, plain.split(",")[:_MOST])):
        if metric[2].count(".") < 2 and metric[2].strip(".")[:1].isdigit() and (ms := float(metric[2])) < 1e9:
            name = quote(metric[1], secrets)
            found[name] = found.get(name, 0.0) + ms
    return found or None
