"""Failed replies: what kind of failure each is, whose fault it is, and whether and when to retry.

To find whose fault an error is, the name that the provider gave it counts first, then its message, then its status.
The status alone misleads: providers report an empty account as 400, a full queue as 503, and a bad request inside a
reply with status 200.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from trilemma.records.record import Failure

JSON_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)  # all that decoding untrusted JSON can raise

# The response headers of the simulated server and of the gateway.
SIMULATED_HEADER = "x-trilemma-simulated"
SHED_HEADER = "x-trilemma-shed"
DEGRADED_HEADER = "x-trilemma-degraded"

_MAX_EXCERPT_BYTES = 20_000
_MESSAGE_KEYS = ("error", "message", "Message", "detail", "msg", "response")
_MAX_MESSAGE_DEPTH = 4


class ReplyError(Exception):
    """A failed reply. `document` is the server's error body, and `code` is the error's name if that came separately."""

    def __init__(self, kind: Failure, message: str, document: bytes = b"", code: str = "") -> None:
        self.kind = kind
        self.message = message
        self.document = document
        self.code = code
        self.at: int | None = None  # when the failing event arrived, if it was one of a batch


def stream_error(document: bytes) -> ReplyError:
    """Returns the failure for an error document that came inside a reply with status 200."""
    return ReplyError(Failure.STREAM_ERROR, error_text(document), document)


def unexpected_json_error(detail: str) -> ReplyError:
    """Returns the failure for a reply that does not have its API's form."""
    return ReplyError(Failure.MALFORMED, f"not the JSON that this API sends: {detail}")


def error_text(body: bytes) -> str:
    """Returns the message inside an error document of any usual shape, or else the start of the document."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return excerpt(body)
    for _ in range(_MAX_MESSAGE_DEPTH):
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            value = next((value[key] for key in _MESSAGE_KEYS if value.get(key)), None)
    return value if isinstance(value, str) else excerpt(body)


def excerpt(data: bytes) -> str:
    """Returns the start of a body as text. It is far longer than what is shown, so secrets are hidden before a cut."""
    return data[:_MAX_EXCERPT_BYTES].decode(errors="replace").strip()


# HTTP error statuses

_FAILURE_BY_STATUS = {
    401: Failure.AUTH,
    402: Failure.QUOTA,
    403: Failure.AUTH,
    404: Failure.NOT_FOUND,
    405: Failure.NOT_FOUND,
    407: Failure.PROXY,
    408: Failure.TIMEOUT,
    429: Failure.QUOTA,
}
_MAX_RATE_LIMIT_HEADERS = 20
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"(\d{1,9}(?:\.\d{1,9})?)s"')


def status_to_failure(status: int) -> Failure:
    """Returns the kind of failure that an HTTP status other than success is recorded as."""
    if 300 <= status < 400:
        return Failure.NOT_FOUND  # a redirect is never followed: it leads to a host that the user did not name
    return _FAILURE_BY_STATUS.get(status, Failure.SERVER_ERROR if status >= 500 else Failure.REJECTED)


def describe_http_error(status: int, headers: Mapping[str, str], body: bytes) -> str:
    """Returns the status with the server's message, or with the target of its redirect."""
    detail = f"redirected to {headers['location']}" if "location" in headers else error_text(body)
    return f"HTTP {status}: {detail}" if detail else f"HTTP {status}"


def rate_limit_headers(headers: Mapping[str, str]) -> list[str]:
    """Returns the headers about rate limits, as `name: value` lines."""
    names = [name for name in headers if "ratelimit" in name.replace("-", "") or name.startswith("retry-after")]
    return [f"{name}: {headers[name]}" for name in names[:_MAX_RATE_LIMIT_HEADERS]]


def may_retry(status: int, headers: Mapping[str, str], body: bytes) -> bool:
    """Returns whether sending the same request again may succeed."""
    if advice := headers.get("x-should-retry"):
        return advice == "true"
    return (status in (408, 409, 429) or status >= 500) and b"insufficient_quota" not in body


def retry_after_s(headers: Mapping[str, str], now_unix: float, body: bytes = b"") -> float | None:
    """Returns how long the server wants the client to wait. Google puts it in the body, as a `retryDelay`."""
    for name, unit_s in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            wait_s = float(headers[name]) * unit_s
            if math.isfinite(wait_s):
                return max(0.0, wait_s)
    if "retry-after" not in headers:
        delay = _RETRY_DELAY.search(body)
        return float(delay[1]) if delay else None
    from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

    try:
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - now_unix)
    except (ValueError, OverflowError):
        return None


# Whose fault an error is


class ErrorCause(StrEnum):
    """Whose fault a backend's error is."""

    CLIENT = "client"  # the request itself is bad
    UNSUPPORTED = "unsupported"  # this backend cannot take the request, and another may
    BACKPRESSURE = "backpressure"  # the backend is healthy, but at capacity
    ACCOUNT = "account"  # the operator's key, credit or permissions
    BACKEND = "backend"


class ClassifiedError(NamedTuple):
    """An error's cause and status. The status is HTTP's, or the one that an error inside a stream states, or 0."""

    cause: ErrorCause
    status: int


# Providers' names for errors, as `_normalize_name` spells them. The first cause that matches applies.
_ERROR_NAMES = {
    ErrorCause.ACCOUNT: {
        *("insufficientquota", "billinghardlimitreached", "billingnotactive", "accountdeactivated"),  # OpenAI
        *("invalidapikey", "accessterminated", "unsupportedcountryregionterritory", "organizationrestricted"),
        *("authentication", "permission", "billing", "enforcedspendlimitreached"),  # Anthropic
        *("apikeyinvalid", "apikeyexpired", "billingdisabled", "servicedisabled", "consumersuspended"),  # Google
        *("unauthenticated", "permissiondenied", "failedprecondition"),
        *("accessdenied", "expiredtoken", "unrecognizedclient", "invalidsignature"),  # Bedrock
        *("budgetexceeded", "blockedapiaccess", "arrearage"),  # LiteLLM, Groq, Alibaba
    },
    ErrorCause.UNSUPPORTED: {
        *("modelnotfound", "deploymentnotfound", "modeldecommissioned", "notfound", "resourcenotfound"),
        *("operationnotsupported", "notsupported", "notimplemented"),
    },
    ErrorCause.BACKPRESSURE: {
        *("ratelimitexceeded", "ratelimit", "overloaded", "slowdown", "serverisoverloaded", "resourceunavailable"),
        *("resourceexhausted", "throttling", "servicequotaexceeded", "modelnotready", "toomanyrequests"),
        *("queueoverflow", "capacityexceeded", "nocapacity"),
    },
    ErrorCause.BACKEND: {"model", "modelstream", "modeltimeout", "generation", "incompletegeneration"},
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
_MAX_ERROR_DEPTH = 3
_MAX_ERRORS_IN_LIST = 8
_MAX_MESSAGE_LENGTH = 500
_MAX_PHRASE_MATCHES = 4


def classify_error(
    status: int, headers: Mapping[str, str], document: bytes, name: str = "", request: bytes = b""
) -> ClassifiedError:
    """Returns whose fault an error is. `name` is the error's name, if it came separately from the document.

    An error may quote the `request`, so a phrase that is also in the request is no evidence about the account.
    """
    objects: list[dict[str, Any]] = []
    with contextlib.suppress(*JSON_ERRORS):
        objects = list(_error_objects(msgspec.json.decode(document), _MAX_ERROR_DEPTH))
    if status < 300:
        status = _stated_status(objects)
    names = {_normalize_name(name), _normalize_name(headers.get("x-amzn-errortype", ""))}
    for error in objects:
        for field in _NAME_FIELDS:
            if isinstance(error.get(field), str):
                names.add(_normalize_name(error[field]))
    message = error_text(document)[:_MAX_MESSAGE_LENGTH]
    cause = _cause_by_wording(status, names, message, request) or _cause_by_status(status, headers, names, message)
    return ClassifiedError(cause, status)


def _cause_by_wording(status: int, names: set[str], message: str, request: bytes) -> ErrorCause | None:
    """Returns the cause that the error's name or message settles, if it does."""
    if _has_unquoted_phrase(_UNSUPPORTED_WORDS, message, request):
        return ErrorCause.UNSUPPORTED
    if _has_unquoted_phrase(_DEAD_ENGINE_WORDS, message, request):  # older versions of vLLM call this a bad request
        return ErrorCause.BACKEND
    if status == 403 and _FORBIDDEN_INPUT_WORDS.search(message):
        return ErrorCause.CLIENT
    if _has_unquoted_phrase(_NO_CREDIT_WORDS, message, request):  # Google names this as it does a rate limit
        return ErrorCause.ACCOUNT
    is_rate_limit = not names.isdisjoint(_ERROR_NAMES[ErrorCause.BACKPRESSURE])
    if status < 500 and not is_rate_limit and _has_unquoted_phrase(_ACCOUNT_WORDS, message, request):
        return ErrorCause.ACCOUNT
    for cause, known_names in _ERROR_NAMES.items():
        if not names.isdisjoint(known_names):
            return cause
    return None


def _cause_by_status(status: int, headers: Mapping[str, str], names: set[str], message: str) -> ErrorCause:
    if status in (401, 402, 403):
        return ErrorCause.ACCOUNT
    if status in (429, 498, 529):
        return ErrorCause.BACKPRESSURE
    if status == 503 and ("retry-after" in headers or SHED_HEADER in headers):
        return ErrorCause.BACKPRESSURE
    if status in (0, 503) and _BUSY_WORDS.search(message):
        return ErrorCause.BACKPRESSURE
    if status in (404, 405, 410, 501):
        return ErrorCause.UNSUPPORTED
    if status in (400, 406, 411, 413, 414, 415, 422, 431):
        return ErrorCause.CLIENT
    if status == 0 and not names.isdisjoint(_CLIENT_NAMES):
        return ErrorCause.CLIENT
    if status in (0, 500) and _TOO_LONG_WORDS.search(message):
        return ErrorCause.CLIENT
    return ErrorCause.BACKEND


def _has_unquoted_phrase(phrases: re.Pattern[str], message: str, request: bytes) -> bool:
    """Returns whether the message has one of the phrases, other than as a quotation from the request."""
    matches = islice(phrases.finditer(message), _MAX_PHRASE_MATCHES)
    return any(match[0].lower().encode() not in request.lower() for match in matches)


def _error_objects(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    """Yields the objects of an error document that may name the error, the outermost first."""
    if isinstance(value, list) and depth >= 0:
        for item in value[:_MAX_ERRORS_IN_LIST]:
            yield from _error_objects(item, depth - 1)
    elif isinstance(value, dict):
        yield value
        if depth > 0:
            for field in _INNER_FIELDS:
                yield from _error_objects(value.get(field), depth - 1)


def _stated_status(objects: list[dict[str, Any]]) -> int:
    for error in objects:
        for field in _STATUS_FIELDS:
            text = str(error.get(field))
            if re.fullmatch("[45][0-9][0-9]", text):
                return int(text)
    return 0


def _normalize_name(name: str) -> str:
    """Returns `ratelimit` for each of `rate_limit_error`, `RateLimitError` and `aws#RateLimitException:url`."""
    name = name.rpartition("#")[2].partition(":")[0]
    return name.lower().replace("_", "").removesuffix("error").removesuffix("exception")
