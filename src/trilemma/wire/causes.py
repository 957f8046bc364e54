"""Classifies a backend's error by whose fault it is, from its status, its body and errors inside a stream.

A name that the provider gave the error counts first, then its message, then its status. Providers report an empty
account as 400, a full queue as 503, and a bad request inside a reply with status 200.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from trilemma.wire.documents import UNREADABLE, error_text
from trilemma.wire.refusals import SHED_HEADER


class Cause(StrEnum):
    CLIENT = "client"  # the request itself is bad
    UNSUPPORTED = "unsupported"  # this backend cannot take the request, and another may
    BACKPRESSURE = "backpressure"  # the backend works, and has no room now
    ACCOUNT = "account"  # the operator's key, credit or permissions
    BACKEND = "backend"


class Classified(NamedTuple):
    """`status` is HTTP's, or the one that an error inside a stream states. It is 0 if there is none."""

    cause: Cause
    status: int


# In lower case, without underscores or a trailing "error" or "exception". The first cause that matches applies.
_NAMES = {
    Cause.ACCOUNT: {
        *("insufficientquota", "billinghardlimitreached", "billingnotactive", "accountdeactivated"),  # OpenAI
        *("invalidapikey", "accessterminated", "unsupportedcountryregionterritory", "organizationrestricted"),
        *("authentication", "permission", "billing", "enforcedspendlimitreached"),  # Anthropic
        *("apikeyinvalid", "apikeyexpired", "billingdisabled", "servicedisabled", "consumersuspended"),  # Google
        *("unauthenticated", "permissiondenied", "failedprecondition"),
        *("accessdenied", "expiredtoken", "unrecognizedclient", "invalidsignature"),  # Bedrock
        *("budgetexceeded", "blockedapiaccess", "arrearage"),  # LiteLLM, Groq, Alibaba
    },
    Cause.UNSUPPORTED: {
        *("modelnotfound", "deploymentnotfound", "modeldecommissioned", "notfound", "resourcenotfound"),
        *("operationnotsupported", "notsupported", "notimplemented"),
    },
    Cause.BACKPRESSURE: {
        *("ratelimitexceeded", "ratelimit", "overloaded", "slowdown", "serverisoverloaded", "resourceunavailable"),
        *("resourceexhausted", "throttling", "servicequotaexceeded", "modelnotready", "toomanyrequests"),
        *("queueoverflow", "capacityexceeded", "nocapacity"),
    },
    Cause.BACKEND: {"model", "modelstream", "modeltimeout", "generation", "incompletegeneration"},
}
# These are also the general type of errors that are not the client's, so they count only where no status is stated.
_CLIENT_NAMES = {
    *("invalidrequest", "badrequest", "validation", "invalidargument", "contextlengthexceeded", "invalidprompt"),
    *("exceedcontextsize", "requesttoolarge", "contentfilter", "contentpolicyviolation", "unprocessableentity"),
    *("invalidimage", "invalidimageurl", "invalidimageformat", "invalidbase64image", "imagetoolarge"),
    *("imagetoosmall", "imageparse", "imagecontentpolicyviolation", "failedtodownloadimage", "invalidimagemode"),
    *("unsupportedimagemediatype", "emptyimagefile", "imagefilenotfound", "imagefiletoolarge"),
}
_ACCOUNT_WORDS = re.compile(
    r"credit balance|(insufficient|out of|not enough|more) (credits?|balance|funds)|(usage|spend(ing)?) limit"
    r"|billing (hard limit|account|details|is not|has not)|(enable|requires) billing|payment (required|method)"
    r"|(organization|account|project) (has been|is|was) (disabled|suspended|deactivated)"
    r"|organization must be verified|api key (not valid|expired)|(incorrect|invalid) api key"
    r"|location is not supported|have access to the model|use case details|^(\w+: )?operation not allowed",
    re.IGNORECASE,
)
_BUSY_WORDS = re.compile(
    r"queue is full|queue full|currently busy|server busy|backlog limit|overloaded|too many (\w+ )?requests"
    r"|maximum pending requests|no slots? (is |are )?available|high demand|at capacity",
    re.IGNORECASE,
)
_UNSUPPORTED_WORDS = re.compile(
    r"model identifier is invalid|on-demand throughput|is not a valid model|request too large for"
    r"|model version has reached the end",
    re.IGNORECASE,
)
_NO_CREDIT_WORDS = re.compile(r"credits are depleted|exceeded its (monthly )?spending cap", re.IGNORECASE)
_DEAD_ENGINE_WORDS = re.compile(
    r"enginecore encountered|enginedead|background loop (has|is)|out of memory", re.IGNORECASE
)
_FORBIDDEN_INPUT_WORDS = re.compile(r"\bflagged\b|requires moderation|access the file", re.IGNORECASE)
_TOO_LONG_WORDS = re.compile(r"(maximum|model's) context (length|size)|prompt is too long", re.IGNORECASE)
_NAME_FIELDS = ("code", "type", "status", "reason", "error_type", "error_code", "__type")
_STATUS_FIELDS = ("code", "status", "status_code", "http_status_code")
_INNER_FIELDS = ("error", "details", "response")
_DEEPEST = 3
_LONGEST_MESSAGE = 500


def classify(
    status: int, headers: Mapping[str, str], document: bytes, name: str = "", request: bytes = b""
) -> Classified:
    """Returns whose fault an error is. `name` is the error's own, where it came apart from the document.

    An error may quote the `request`, so words that are also in that say nothing about the account.
    """
    parts: list[dict[str, Any]] = []
    with contextlib.suppress(*UNREADABLE):
        parts = list(_parts(msgspec.json.decode(document), _DEEPEST))
    if status < 300:
        status = _stated_status(parts)
    names = {_plain(name), _plain(headers.get("x-amzn-errortype", ""))}
    for part in parts:
        for field in _NAME_FIELDS:
            if isinstance(part.get(field), str):
                names.add(_plain(part[field]))
    message = error_text(document)[:_LONGEST_MESSAGE]
    return Classified(_cause(status, headers, names, message, request), status)


def _cause(status: int, headers: Mapping[str, str], names: set[str], message: str, request: bytes) -> Cause:
    if _says(_UNSUPPORTED_WORDS, message, request):
        return Cause.UNSUPPORTED
    if _says(_DEAD_ENGINE_WORDS, message, request):  # older versions of vLLM call this a bad request
        return Cause.BACKEND
    if status == 403 and _FORBIDDEN_INPUT_WORDS.search(message):
        return Cause.CLIENT
    if _says(_NO_CREDIT_WORDS, message, request):  # Google names this as it does a rate limit
        return Cause.ACCOUNT
    is_rate_limit = not names.isdisjoint(_NAMES[Cause.BACKPRESSURE])
    if status < 500 and not is_rate_limit and _says(_ACCOUNT_WORDS, message, request):
        return Cause.ACCOUNT
    for cause, known in _NAMES.items():
        if not names.isdisjoint(known):
            return cause
    if status in (401, 402, 403):
        return Cause.ACCOUNT
    if status in (429, 498, 529):
        return Cause.BACKPRESSURE
    if status == 503 and ("retry-after" in headers or SHED_HEADER in headers):
        return Cause.BACKPRESSURE
    if status in (0, 503) and _BUSY_WORDS.search(message):
        return Cause.BACKPRESSURE
    if status in (404, 405, 410, 501):
        return Cause.UNSUPPORTED
    if status in (400, 406, 411, 413, 414, 415, 422, 431):
        return Cause.CLIENT
    if status == 0 and not names.isdisjoint(_CLIENT_NAMES):
        return Cause.CLIENT
    if status in (0, 500) and _TOO_LONG_WORDS.search(message):
        return Cause.CLIENT
    return Cause.BACKEND


def _says(words: re.Pattern[str], message: str, request: bytes) -> bool:
    """Says whether the message has such words of its own."""
    return any(found[0].lower().encode() not in request.lower() for found in islice(words.finditer(message), 4))


def _parts(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    """Yields the objects of an error document that may name the error, the outermost first."""
    if isinstance(value, list) and depth >= 0:
        for item in value[:8]:
            yield from _parts(item, depth - 1)
    elif isinstance(value, dict):
        yield value
        for field in _INNER_FIELDS:
            if depth > 0:
                yield from _parts(value.get(field), depth - 1)


def _stated_status(parts: list[dict[str, Any]]) -> int:
    for part in parts:
        for field in _STATUS_FIELDS:
            text = str(part.get(field))
            if re.fullmatch("[45][0-9][0-9]", text):
                return int(text)
    return 0


def _plain(name: str) -> str:
    """Returns one spelling for `rate_limit_error`, `RateLimitError` and `aws#RateLimitException:url`."""
    name = name.rpartition("#")[2].partition(":")[0]
    return name.lower().replace("_", "").removesuffix("error").removesuffix("exception")
