"""Reads the headers of a client's request that the gateway obeys or passes on."""

import random
import re
from collections.abc import Mapping

from trilemma.errors import InputError
from trilemma.gateway.messages import Trace
from trilemma.gateway.problems import invalid
from trilemma.units import parse_seconds

MAX_WAIT_HEADER = "x-trilemma-max-wait"
_PASSED_ON = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta", "openai-beta")
_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the headers that go on to a backend."""
    return {name: headers[name] for name in _PASSED_ON if name in headers and headers[name].isprintable()}


def max_wait_s_in(header: str) -> float:
    try:
        return parse_seconds(header[:32])
    except InputError as error:
        raise invalid(f"{MAX_WAIT_HEADER}: {error}.") from None


def trace_of(header: str, sample: float) -> Trace:
    """A caller that is tracing this request has decided for us."""
    if found := _TRACEPARENT.fullmatch(header):
        return Trace(found[1], found[2], bool(int(found[3], 16) & 1))
    return Trace(f"{random.getrandbits(127) + 1:032x}", "", random.random() < sample)
