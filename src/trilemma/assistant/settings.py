"""The settings of `[assistants.NAME]` in a gateway's file, and the flags of `index`, `calibrate` and `router`.

A stage whose section is missing is None, and is left out. An empty section turns a stage on with its defaults.
`resolve_assistant` completes the settings with what only the gateway knows.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Protocol
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from trilemma import units
from trilemma.config.loading import NamedTables, Subtable, parse_table_name
from trilemma.config.schema import Option, Setting, Settings
from trilemma.config.values import (
    DELAY,
    DURATION,
    FLAG,
    FOLDER,
    NAME,
    PATH,
    SHARE,
    SWITCH,
    TEXT,
    Count,
    FileName,
    FilePath,
    InlineTable,
    Number,
    ValueSource,
    ValueType,
    as_text,
    byte_size,
    choice,
    expand_header,
    parse_choice,
    parse_header,
    parse_name,
    share,
)
from trilemma.errors import InputError, suggestion
from trilemma.net.url import Url, basic_auth, find_proxy

ANY_MODEL = "*"
HUB_PREFIX = "hf:"
FLOAT_SUFFIX = "@float"
DEFAULT_EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_RERANK_DEPTH = 10
PERSONAL_KINDS = ("email", "iban", "card", "ssn", "ip", "phone")
MEDIA_KIND = "media"  # an image, a sound or a file, which no pattern can read
BUILT_IN_KINDS = ("secret", *PERSONAL_KINDS, "personal", MEDIA_KIND)
MCP_PLACEHOLDERS = ("question", "tenant", "user", "groups")

_PATHS = ("routing", "context", "cache", "guardrail")
_SPAN_NAMES = ("transport", "rules", "plugins", "search", "rerank", "synthesis", "check", "scoring", "admission")
_MAX_PLUGINS_OR_STAGES = 32
_MAX_NAME_LENGTH = 256
_HUB_REPOSITORY = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


# Kinds of value


def parse_served_model(text: str) -> str:
    """Checks the name under which the gateway serves a model or an assistant."""
    if len(parse_name(text)) > _MAX_NAME_LENGTH:
        raise InputError(f"expected a name of up to {_MAX_NAME_LENGTH} characters")
    return text


def parse_label(value: Any, what: str = "it") -> str:
    """Checks a document's tenant, group, id or metadata, which may be written as a text or an integer."""
    name = str(value).strip() if type(value) in (str, int) else ""
    if not name or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"{what} must be a name of 1 to {_MAX_NAME_LENGTH} printable characters")
    return name


def _parse_metadata(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError("it takes KEY=VALUE, such as product=mail")
    return parse_label(key, "a KEY"), parse_label(value, "a VALUE")


def _parse_local_model(text: str, folder: Path) -> str:
    """Checks `hf:OWNER/NAME` or a folder. A folder is made absolute, since files store the model's name."""
    name = text.removesuffix(FLOAT_SUFFIX)
    if name.startswith(HUB_PREFIX):
        if not _HUB_REPOSITORY.fullmatch(name.removeprefix(HUB_PREFIX)):
            raise InputError(f"expected a model such as {DEFAULT_EMBEDDER}, not {text[:100]!r}")
        return text
    if not name.strip() or not name.isprintable():
        raise InputError(f"expected a model's folder, or a name such as {DEFAULT_EMBEDDER}")
    path = folder / (Path(name).expanduser() if name.startswith("~/") else name)
    if not path.is_dir():
        fix = f"; for the Hugging Face Hub's, write {HUB_PREFIX}{name}" if _HUB_REPOSITORY.fullmatch(name) else ""
        raise InputError(f"{path} is not a model's folder{fix}")
    return f"{path.absolute()}{text.removeprefix(name)}"


def _parse_function(text: str, folder: Path) -> str:
    parts = re.fullmatch(r"(.+):(\w+)", text)
    if parts is None:
        raise InputError("expected a file or a module and a function in it, such as plugins.py:look_up")
    if parts[1].endswith(".py"):
        return f"{(folder / Path(parts[1]).expanduser()).absolute()}:{parts[2]}"
    return text


def _parse_text(text: str) -> str:
    if not text.strip():
        raise InputError("expected a text that is not blank")
    return text


def _parse_pattern(text: str) -> str:
    from trilemma.quality.scoring import UnscorableError, build_test
    from trilemma.records.record import QualityCheck

    try:
        matches_everything = build_test(QualityCheck.REGEX, text)("")
    except UnscorableError as error:
        raise InputError(f"{error} on the empty text; simplify it") from None
    if matches_everything:
        raise InputError("it matches the empty text, and so every text")
    return text


def _parse_url(text: str) -> str:
    find_proxy(Url.parse(text), os.environ)  # which raises if the proxy for it is invalid
    return text


class _RelativeToFile(ValueType[str]):
    """A name that may hold a path, which counts from the folder of the settings file."""

    def __init__(self, metavar: str, parse_in_folder: Callable[[str, Path], str]) -> None:
        super().__init__(metavar, lambda text: parse_in_folder(text, Path()))
        self._parse_in_folder = parse_in_folder

    def read(self, value: object, source: ValueSource) -> str:
        """Returns the name, with its path made absolute."""
        return self._parse_in_folder(as_text(value), Path(source.folder))


class _ExpectedValue(ValueType[Any]):
    """The value of a golden set's check, in any form that the check takes."""

    def __init__(self, check: str) -> None:
        super().__init__("VALUE", str)
        self._check = check

    def read(self, value: object, source: ValueSource) -> object:
        """Returns the value as it is, once a test can be built from it."""
        from trilemma.quality.scoring import build_test
        from trilemma.records.record import QualityCheck

        build_test(QualityCheck(self._check), value)
        return value


def _parse_header_entry(name: str, value: object) -> tuple[str, str]:
    name, text = parse_header(f"{name}: {as_text(value)}")
    return name, expand_header(name, text)


def _parse_pattern_entry(name: str, pattern: object) -> tuple[str, str]:
    if name in BUILT_IN_KINDS:
        raise InputError(f"{name!r} must be a new name, of letters, digits or _.-")
    return parse_table_name(name), _parse_pattern(as_text(pattern))


def _parse_topic_entry(name: str, examples: object) -> tuple[str, list[str]]:
    texts = examples if isinstance(examples, list) else [examples]
    if not texts:
        raise InputError(f"the topic {name[:64]} needs a list of example questions")
    return parse_table_name(name), [_parse_text(as_text(text)) for text in texts]


def _parse_argument_entry(name: str, value: object) -> tuple[str, object]:
    try:
        placeholders = re.findall(r"\{\{(\w+)\}\}", json.dumps([name, value]))
    except TypeError:
        raise InputError("write a date or a time as a text, in quotes") from None
    for placeholder in placeholders:
        if placeholder not in MCP_PLACEHOLDERS:
            raise InputError(f"{placeholder[:60]} is no placeholder; use {', '.join(MCP_PLACEHOLDERS)}")
    return name, value


HEADERS = InlineTable(_parse_header_entry)
_MODEL = ValueType("MODEL", parse_served_model)
_LOCAL_MODEL = _RelativeToFile("MODEL", _parse_local_model)
_FUNCTION = _RelativeToFile("FILE.py:NAME", _parse_function)
_PATTERN = ValueType("PATTERN", _parse_pattern)
_ANY_TEXT = ValueType("TEXT", str)
_PROSE = ValueType("TEXT", _parse_text)
_LABEL = ValueType("NAME", parse_label)
_THRESHOLD = Number("X", units.parse_number, 0.01, 1, "a number above 0, up to 1")
_USD = ValueType("USD", units.parse_usd)
_ON_FAILURE = choice("skip|fail", "skip", "fail")

_Deadline = Annotated[float, Option(DURATION, "The stage fails if it takes longer than this.")]
_FailurePolicy = Annotated[
    str, Option(_ON_FAILURE, "If the stage fails, `skip` answers without it, and `fail` refuses with status 503.")
]


# The stages


class RulesSettings(Settings, frozen=True):
    """Patterns that find sensitive text. If this stage fails, the request always fails."""

    redact: Annotated[
        tuple[str, ...],
        Option(
            NAME,
            "Replace text of these kinds by a mark such as [EMAIL]. The kinds are email, phone, card, iban, ssn and "
            "ip, which together are personal; secret; media; and the names of `patterns`.",
            repeated=True,
        ),
    ] = ()
    sensitive: Annotated[
        tuple[str, ...],
        Option(NAME, "Send a request with text of these kinds only to `sensitive_model`.", repeated=True),
    ] = ()
    block: Annotated[
        tuple[str, ...], Option(NAME, "Answer a request with text of these kinds with the `refusal`.", repeated=True)
    ] = ()
    patterns: Annotated[
        dict[str, str], Option(InlineTable(_parse_pattern_entry), "Kinds of your own, as `{ NAME = 'PATTERN' }`.")
    ] = {}
    deadline_s: _Deadline = 1.0

    def validate(self) -> None:
        """Checks that every kind is known, and that every pattern is used."""
        for setting in (RulesSettings.redact, RulesSettings.sensitive, RulesSettings.block):
            for kind in self.value(setting):
                try:
                    parse_choice(kind, (*BUILT_IN_KINDS, *self.patterns))
                except InputError as error:
                    raise self.error(setting, str(error)) from None
        used_kinds = {*self.redact, *self.sensitive, *self.block}
        for name in self.patterns:
            if name not in used_kinds:
                raise self.error(RulesSettings.patterns, f"{name} has no effect; list it in redact, sensitive or block")
        if not used_kinds:
            fix = 'list some kinds here, in sensitive or in block, such as ["personal", "secret"]'
            raise self.error(RulesSettings.redact, fix)


class ContextSettings(Settings, frozen=True):
    """The budget for a chat's history, and the rewriting of follow-up questions."""

    history_tokens: Annotated[int, Option(Count(0, 10**8), "Keep earlier turns within this many tokens.")] = 4000
    rewriter: Annotated[
        str | None, Option(_MODEL, "A model that turns a follow-up into a question that stands alone, for the plugins.")
    ] = None
    deadline_s: _Deadline = 2.0
    on_failure: _FailurePolicy = "skip"


class CacheSettings(Settings, frozen=True):
    """The cache of answers. If this stage fails, that is a miss."""

    semantic: Annotated[
        bool, Option(FLAG, "Also reuse the answer to a question that means the same.", flag="--semantic-cache")
    ] = False
    calibration: Annotated[
        str | None, Option(FileName(), "A file from `trilemma calibrate`, for a semantic cache.")
    ] = None
    ttl_s: Annotated[float, Option(DURATION, "Serve an answer for this long.")] = 3600.0
    stale_s: Annotated[float, Option(DELAY, "Serve it this much longer under the ladder's step `cached-answers`.")] = (
        86_400.0
    )
    max_entries: Annotated[
        int, Option(Count(1, 10**6), "The most answers in each worker. Valkey keeps about as many.")
    ] = 10_000
    max_size: Annotated[
        int, Option(byte_size(10**5, 10**12, "a size of 100kB or more"), "The most memory for answers in each worker.")
    ] = 128 * 10**6
    max_temperature: Annotated[
        float | None,
        Option(
            Number("X", units.parse_number, 0, 100, "a number from 0"),
            "A request with a higher temperature, or with none, bypasses the cache.",
            default="any",
        ),
    ] = None
    shared: Annotated[
        bool, Option(SWITCH, "Share answers between workers and machines through the gateway's [valkey].")
    ] = False
    deadline_s: _Deadline = 0.5

    def validate(self) -> None:
        """Checks that a calibration comes with a choice of `semantic`."""
        if self.calibration and not self.is_set(CacheSettings.semantic):
            raise self.error(CacheSettings.calibration, "it is for a semantic cache; add semantic = true")


class ServiceSettings(Settings, frozen=True):
    """How a guardrail or a plugin reaches an HTTP service."""

    url: Annotated[
        str | None,
        Option(
            ValueType("URL", _parse_url),
            "The address of an HTTP service. HTTPS_PROXY is obeyed, and redirects are not.",
        ),
    ] = None
    headers: Annotated[
        dict[str, str],
        Option(HEADERS, "Headers for the service. A value may hold ${VARIABLE}."),
    ] = {}
    ca: Annotated[str | None, Option(FileName(), "A file of CA certificates to trust for the service.")] = None

    @property
    def request_url(self) -> str:
        """The service's URL without its login."""
        url = Url.parse(self.url or "")
        return url.origin + url.target

    @property
    def request_headers(self) -> dict[str, str]:
        """The headers, with the URL's login as basic authorization."""
        login = Url.parse(self.url or "").login
        return {"authorization": basic_auth(login)} | self.headers if login else self.headers

    @property
    def proxy_url(self) -> str | None:
        """The proxy that the environment names for the service."""
        proxy = find_proxy(Url.parse(self.url or ""), os.environ)
        if proxy is None:
            return None
        login = f"{quote(proxy.login, ':')}@" if proxy.login else ""
        return f"http://{login}{proxy.host_and_port}"

    def validate(self) -> None:
        """Checks that `headers` and `ca` come with a `url`."""
        if not self.url and (self.headers or self.ca):
            raise self.error(ServiceSettings.headers if self.headers else ServiceSettings.ca, "it goes with a url")


class GuardrailSettings(ServiceSettings, frozen=True):
    """Checks that block a request. A service at `url` must answer in the form of OpenAI's moderation API."""

    topics: Annotated[
        dict[str, list[str]],
        Option(InlineTable(_parse_topic_entry), 'Topics to block, as `{ NAME = ["an example question"] }`.'),
    ] = {}
    similarity: Annotated[
        float, Option(_THRESHOLD, "Block a text or a sentence whose cosine with a topic's example is at least this.")
    ] = 0.6
    classifier: Annotated[
        str | None, Option(_LOCAL_MODEL, "A local text classifier, as hf:OWNER/NAME or a folder.")
    ] = None
    labels: Annotated[tuple[str, ...], Option(NAME, "The classifier's labels that block.", repeated=True)] = ()
    threshold: Annotated[float, Option(_THRESHOLD, "Block if one of the `labels` has at least this probability.")] = 0.5
    trusted: Annotated[bool, Option(SWITCH, "The service may see sensitive requests.")] = False
    model: Annotated[str | None, Option(_MODEL, "A model that answers `safe` or `unsafe`, as Llama Guard does.")] = None
    deadline_s: _Deadline = 2.0
    on_failure: _FailurePolicy = "fail"

    def validate(self) -> None:
        """Checks that there is something to check with."""
        super().validate()
        if not (self.topics or self.classifier or self.url or self.model):
            fix = "give topics, a classifier, a url or a model; patterns go in the section rules"
            raise self.error(GuardrailSettings.topics, fix)


class RoutingSettings(Settings, frozen=True):
    """The choice of plugins, and between a small and a large model."""

    small: Annotated[str | None, Option(_MODEL, "The model for easy questions.")] = None
    hard: Annotated[str | None, Option(_PATTERN, "Send questions that match this pattern to the large model.")] = None
    router: Annotated[str | None, Option(FileName(), "A file from `trilemma router`, which tells easy from hard.")] = (
        None
    )
    large_share: Annotated[
        float | None,
        Option(SHARE, "The share of questions that the router sends to the large model.", default="the file's"),
    ] = None
    picker: Annotated[
        str | None, Option(_MODEL, "A model that picks plugins and tells easy from hard. It must take a JSON schema.")
    ] = None
    deadline_s: _Deadline = 2.0
    on_failure: _FailurePolicy = "skip"

    def validate(self) -> None:
        """Checks that `large_share` comes with a router."""
        if self.large_share is not None and not self.router:
            raise self.error(RoutingSettings.large_share, "it needs a router, from `trilemma router`")


class AnswerCheckSettings(Settings, frozen=True):
    """The checks of an answer, which escalation and scoring share."""

    contains: Annotated[
        Any, Option(_ExpectedValue("contains"), "The answer must hold this text, or all of a list.")
    ] = None
    regex: Annotated[Any, Option(_ExpectedValue("regex"), "The answer must match this pattern.")] = None
    schema: Annotated[Any, Option(_ExpectedValue("schema"), "The answer must be JSON that fits this schema.")] = None
    avoid: Annotated[str | None, Option(_PATTERN, "The answer must not match this pattern.")] = None
    cites: Annotated[bool, Option(SWITCH, "The answer must cite one of its sources, if it had any.")] = False
    scorer: Annotated[
        str | None,
        Option(
            _FUNCTION,
            "A function `score(answer, row)`, whose row has `prompt`, `tenant` and `passages`. Escalation needs a 1.",
        ),
    ] = None
    judge: Annotated[str | None, Option(_MODEL, "A model that grades the answer. It sees the passages too.")] = None
    rubric: Annotated[str | None, Option(_PROSE, "What the judge should find in a right answer.")] = None

    @property
    def golden_row(self) -> dict[str, Any]:
        """The checks as a row of a golden set would state them."""
        row = {"contains": self.contains, "regex": self.regex, "schema": self.schema, "rubric": self.rubric}
        return {check: expected for check, expected in row.items() if expected is not None}

    def validate(self) -> None:
        """Checks that a judge and a rubric come together."""
        if bool(self.rubric) != bool(self.judge):
            missing = AnswerCheckSettings.judge if self.rubric else AnswerCheckSettings.rubric
            raise self.error(missing, "a judge is a model, and a rubric tells it what is right; give both")


class EscalationSettings(AnswerCheckSettings, frozen=True):
    """Checks of the small model's answer, which is held back until it passes. Otherwise the large model answers."""

    deadline_s: _Deadline = 10.0


class LiveScoringSettings(AnswerCheckSettings, frozen=True):
    """Checks of a sample of answers after their replies have gone, which give the metric `quality`."""

    sample: Annotated[float, Option(SHARE, "Score this share of requests.")] = 0.05
    deadline_s: _Deadline = 60.0


class PluginSettings(ServiceSettings, frozen=True):
    """A plugin, which has one of `index`, `function`, `url` and `command`. Without a condition, it always runs."""

    index: Annotated[str | None, Option(FileName("FOLDER"), "Search this index, from `trilemma index`.")] = None
    passages: Annotated[int, Option(Count(1, 20), "Give the model this many passages from the index.")] = 4
    rerank: Annotated[bool, Option(SWITCH, "Rerank the best passages with a cross-encoder.")] = True
    reranker: Annotated[str, Option(_LOCAL_MODEL, "The cross-encoder, as hf:OWNER/NAME or a folder.")] = (
        DEFAULT_RERANKER
    )
    rerank_depth: Annotated[int, Option(Count(2, 200), "Rerank this many passages.")] = DEFAULT_RERANK_DEPTH
    rerank_budget_s: Annotated[float, Option(DURATION, "Stop reranking after this long.")] = 0.5
    function: Annotated[str | None, Option(_FUNCTION, "Call this function, as file.py:name or module:name.")] = None
    command: Annotated[
        tuple[str, ...],
        Option(
            _ANY_TEXT,
            "Start an MCP server with this program and its arguments, in the folder of the settings.",
            repeated=True,
        ),
    ] = ()
    env: Annotated[
        dict[str, str],
        Option(
            InlineTable(lambda name, value: (name, expand_header("", as_text(value)))),
            "The MCP server's environment variables. It gets none of the gateway's keys.",
        ),
    ] = {}
    tool: Annotated[
        str | None, Option(NAME, "Call this tool on the MCP server at `url`, or that `command` starts.")
    ] = None
    arguments: Annotated[
        dict[str, Any],
        Option(
            InlineTable(_parse_argument_entry),
            "The tool's arguments, in which {{question}}, {{tenant}}, {{user}} and {{groups}} are filled in.",
            default='{ query = "{{question}}" }',
        ),
    ] = msgspec.field(default_factory=lambda: {"query": "{{question}}"})
    pattern: Annotated[str | None, Option(_PATTERN, "Run the plugin if the question matches this pattern.")] = None
    examples: Annotated[
        tuple[str, ...], Option(_PROSE, "Run the plugin if the question is similar to one of these.", repeated=True)
    ] = ()
    similarity: Annotated[
        float, Option(_THRESHOLD, "The lowest cosine with one of the `examples` that runs the plugin.")
    ] = 0.5
    description: Annotated[
        str | None, Option(_PROSE, "Run the plugin if the `picker` chooses it by this description.")
    ] = None
    trusted: Annotated[
        bool | None, Option(SWITCH, "The plugin may see sensitive requests.", default="true for an index or a function")
    ] = None
    redact: Annotated[bool, Option(SWITCH, "The rules redact its results. They mark sensitive ones either way.")] = True
    cacheable: Annotated[
        bool | None, Option(SWITCH, "An answer that used it may be cached.", default="true for an index")
    ] = None
    max_tokens: Annotated[int, Option(Count(1, 10**6), "The most tokens of its results in the prompt.")] = 2000
    deadline_s: _Deadline = 5.0
    on_failure: Annotated[
        str,
        Option(
            _ON_FAILURE,
            "If the plugin fails, `skip` tells the model so, and `fail` refuses with status 503. With `fail`, the "
            "ladder's step `no-tools` spares it.",
        ),
    ] = "skip"

    @property
    def always_runs(self) -> bool:
        """Whether the plugin has no condition."""
        return not (self.pattern or self.examples or self.description)

    @property
    def is_trusted(self) -> bool:
        """Whether the plugin may see sensitive requests."""
        return bool(self.index or self.function) if self.trusted is None else self.trusted

    @property
    def is_cacheable(self) -> bool:
        """Whether an answer that used the plugin may be cached."""
        return bool(self.index) if self.cacheable is None else self.cacheable

    @property
    def working_folder(self) -> Path:
        """The folder in which `command` runs, which is that of the settings file."""
        source = self.source(PluginSettings.command)
        return Path(source.folder if source else "").absolute()

    def validate(self) -> None:
        """Checks that the plugin is of exactly one kind, and has only the settings of that kind."""
        super().validate()
        cls = PluginSettings
        if self.command and not self.tool:
            raise self.error(cls.tool, "name the MCP server's tool to call")
        self.require([cls.passages, cls.rerank, cls.reranker, cls.rerank_depth, cls.rerank_budget_s], needs=[cls.index])
        self.require([cls.arguments, cls.env], needs=[cls.tool])
        if len([kind for kind in (self.index, self.function, self.url, self.command) if kind]) != 1:
            raise InputError(f"{self.table_label}: give one of index, function, url and command")
        if self.tool and not (self.command or self.url):
            raise self.error(cls.tool, "it is for an MCP server, which has a url or a command")
        if self.command:
            program = self.command[0]
            if not shutil.which(str(self.working_folder / program) if "/" in program else program):
                cause = f'{program[:80]!r} is no program here; give a list, as in ["python", "server.py"]'
                raise self.error(cls.command, cause)
        if self.index and self.rerank and self.rerank_budget_s >= self.deadline_s:
            raise self.error(cls.rerank_budget_s, "it must be below the plugin's deadline")


class CustomStageSettings(Settings, frozen=True, kw_only=True):
    """A stage of your own."""

    function: Annotated[str, Option(_FUNCTION, "The function to call, as file.py:name or module:name.")]
    path: Annotated[
        str | None,
        Option(
            choice("PATH", *_PATHS),
            "Where it runs: routing, context, cache or guardrail.",
            default="the stage's name, if that is one of these",
        ),
    ] = None
    deadline_s: _Deadline = 2.0
    on_failure: Annotated[
        str | None,
        Option(
            _ON_FAILURE,
            "If the stage fails, `skip` answers without it, and `fail` refuses with status 503.",
            default="fail on the guardrail's path, else skip",
        ),
    ] = None


# The assistant


class ValkeyConnection(msgspec.Struct, frozen=True, kw_only=True):
    """The gateway's [valkey], as a shared cache needs it."""

    url: str
    password: str | None = None
    ca: str | None = None
    prefix: str = "trilemma"
    timeout_s: float = 0.5


class AssistantSettings(Settings, frozen=True):
    """An assistant. The name "*" takes chat for every other model, and passes the client's choice of model on."""

    model: Annotated[
        str | None, Option(_MODEL, "The model that answers, or the large one.", default="the assistant's name")
    ] = None
    sensitive_model: Annotated[
        str | None, Option(_MODEL, "The only model that sees requests that the rules mark as sensitive.")
    ] = None
    system: Annotated[str | None, Option(_ANY_TEXT, "The system prompt, which comes before the client's.")] = None
    refusal: Annotated[str, Option(TEXT, "The reply to a blocked request.")] = "I can't help with that."
    embedder: Annotated[
        str,
        Option(
            _LOCAL_MODEL,
            "The local model for topics, examples and an uncalibrated cache. An index, a calibration and a router "
            "name their own.",
        ),
    ] = DEFAULT_EMBEDDER
    list_sources: Annotated[
        bool, Option(SWITCH, "End an answer with its sources, unless it has a `response_format`.")
    ] = True
    cache_markers: Annotated[
        bool | None,
        Option(
            SWITCH,
            "Mark the prompt's prefix, for providers that cache a prompt only up to a marker.",
            default='true, except for "*"',
        ),
    ] = None
    serial: Annotated[bool, Option(FLAG, "Run an assistant's stages one after another, for comparison.")] = False
    max_backlog_s: Annotated[
        float,
        Option(
            DURATION,
            "Shed requests when this much work waits for the local models. While those are busy, a request's wait to "
            "be read counts too.",
        ),
    ] = 0.25
    rules: Annotated[
        RulesSettings | None, Option(Subtable(RulesSettings), "Redact, confine or block sensitive text.")
    ] = None
    context: Annotated[
        ContextSettings | None, Option(Subtable(ContextSettings), "Trim the history, and rewrite follow-ups.")
    ] = None
    cache: Annotated[CacheSettings | None, Option(Subtable(CacheSettings), "Reuse answers.")] = None
    guardrail: Annotated[GuardrailSettings | None, Option(Subtable(GuardrailSettings), "Block unwanted questions.")] = (
        None
    )
    routing: Annotated[
        RoutingSettings | None, Option(Subtable(RoutingSettings), "Pick plugins, and a small or a large model.")
    ] = None
    escalation: Annotated[
        EscalationSettings | None, Option(Subtable(EscalationSettings), "Check the small model's answers.")
    ] = None
    scoring: Annotated[
        LiveScoringSettings | None, Option(Subtable(LiveScoringSettings), "Score a sample of answers.")
    ] = None
    plugins: Annotated[
        dict[str, PluginSettings],
        Option(NamedTables(PluginSettings), "Sources of material for the answer, up to 32."),
    ] = {}
    stages: Annotated[
        dict[str, CustomStageSettings], Option(NamedTables(CustomStageSettings), "Stages of your own, up to 32.")
    ] = {}

    # `resolve_assistant` sets these.
    name: str = ""
    valkey: ValkeyConnection | None = None  # if the cache is shared
    digest: str = ""  # of the settings, and of the files and pools that they use

    @property
    def answering_models(self) -> list[str]:
        """The models whose answers a client may get. Without a `model`, the one that the client names answers too."""
        small = self.routing.small if self.routing else None
        return [model for model in (self.model, small, self.sensitive_model) if model]

    @property
    def models(self) -> list[str]:
        """Every model that the assistant may call."""
        return list(dict.fromkeys([*self.answering_models, *(model for _, _, model in self.named_models())]))

    @property
    def guards(self) -> bool:
        """Whether any stage checks every request, so that the gateway must let none get around it."""
        return bool(self.rules or self.guardrail or any(stage.path == "guardrail" for stage in self.stages.values()))

    @property
    def reranks(self) -> bool:
        """Whether any plugin reranks passages."""
        return any(plugin.index and plugin.rerank for plugin in self.plugins.values())

    @property
    def needs_local_work(self) -> bool:
        """Whether requests need local models or patterns. A cache does not count: it steps aside if those are busy."""
        has_local_guardrail = self.guardrail and (self.guardrail.topics or self.guardrail.classifier)
        has_router = self.routing and self.routing.router
        has_local_plugin = any(plugin.index or plugin.examples for plugin in self.plugins.values())
        return bool(self.rules or has_local_guardrail or has_router or has_local_plugin)

    def named_models(self) -> Iterator[tuple[Settings, Setting, str]]:
        """Yields each model that a setting names, after the section and the setting that name it."""
        places: list[tuple[Settings | None, str | None]] = [
            (self, AssistantSettings.model),
            (self, AssistantSettings.sensitive_model),
            (self.context, ContextSettings.rewriter),
            (self.guardrail, GuardrailSettings.model),
            (self.routing, RoutingSettings.small),
            (self.routing, RoutingSettings.picker),
            (self.escalation, AnswerCheckSettings.judge),
            (self.scoring, AnswerCheckSettings.judge),
        ]
        for section, setting in places:
            if section and (model := section.value(setting)):
                yield section, setting, model


class ServingPool(Protocol):
    """What decides a pool's answers: its models' upstream names, and the body fields that it adds and drops."""

    @property
    def models(self) -> Mapping[str, str]: ...

    @property
    def body(self) -> object: ...

    @property
    def drop(self) -> Sequence[str]: ...


def resolve_assistant(
    name: str,
    settings: AssistantSettings,
    *,
    table: object,
    pools: Sequence[ServingPool],
    chat_models: Sequence[str],
    valkey: ValkeyConnection | None,
) -> AssistantSettings:
    """Checks an assistant's settings against each other and the gateway's, and fills in what follows from them.

    `table` is its section as it was written, and `chat_models` are the names that the pools serve for chat.
    """
    for section, setting, model in settings.named_models():
        if model == ANY_MODEL or (model not in chat_models and ANY_MODEL not in chat_models):
            raise section.error(setting, f"no pool serves {model[:80]!r} for chat; {suggestion(model, chat_models)}")
    if settings.model is None and name != ANY_MODEL:
        if not any(name in pool.models for pool in pools):
            raise settings.error(AssistantSettings.model, 'name the model that answers, as in model = "large"')
        settings = replace(settings, model=name)
    if settings.cache and settings.cache.shared:
        if valkey is None:
            fix = 'it needs a store; add [valkey] with url = "valkey://10.0.0.5:6379"'
            raise settings.cache.error(CacheSettings.shared, fix)
        settings = replace(settings, valkey=valkey)
    if settings.cache_markers is None:
        settings = replace(settings, cache_markers=name != ANY_MODEL)
    if settings.routing is None and not all(plugin.always_runs for plugin in settings.plugins.values()):
        settings = replace(settings, routing=RoutingSettings())
    stages = {stage_name: _resolve_stage(stage_name, stage) for stage_name, stage in settings.stages.items()}
    settings = replace(settings, name=name, stages=stages)
    _check_names(settings)
    _check_stages_fit_together(settings)
    return replace(settings, digest=_compute_digest(settings, table, pools))


def describe_assistant(settings: AssistantSettings) -> Iterator[str]:
    """Yields the lines that tell an operator what an assistant does, and what to watch out for."""
    is_semantic = bool(settings.cache and settings.cache.semantic)
    sections = {
        "rules": settings.rules,
        "routing": settings.routing,
        "context": settings.context,
        "semantic cache" if is_semantic else "cache": settings.cache,
        "guardrail": settings.guardrail,
        "escalation": settings.escalation,
        "scoring": settings.scoring,
    }
    names = [name for name, section in sections.items() if section]
    stages = ", ".join([*names, *settings.stages, *settings.plugins]) or "no stages"
    title = "Chat for any model" if settings.name == ANY_MODEL else f"Assistant {settings.name}"
    yield f"{title}: {stages}, one after another." if settings.serial else f"{title}: {stages}."
    if is_semantic and settings.cache and not settings.cache.calibration:
        yield "A semantic cache sometimes answers the wrong question; `trilemma calibrate` measures how often on yours."
    if settings.sensitive_model and (guardrail := settings.guardrail):
        has_untrusted_service = guardrail.url and not guardrail.trusted
        if has_untrusted_service or guardrail.model not in (None, settings.sensitive_model):
            outcome = "refused" if guardrail.on_failure == "fail" else "not checked by it"
            yield f"Its guardrail may not see sensitive requests, so those are {outcome}."


def _resolve_stage(name: str, stage: CustomStageSettings) -> CustomStageSettings:
    path = stage.path or name
    if path not in _PATHS:
        raise stage.error(CustomStageSettings.path, f"it is needed: one of {', '.join(_PATHS)}")
    default_on_failure = "fail" if path == "guardrail" else "skip"
    return replace(stage, path=path, on_failure=stage.on_failure or default_on_failure)


def _check_names(settings: AssistantSettings) -> None:
    """Checks that every stage and plugin has a name of its own, since spans and metrics are filed under it."""
    taken = {*_SPAN_NAMES, *(path for path in _PATHS if getattr(settings, path))}
    for key, names in (("stages", settings.stages.keys()), ("plugins", settings.plugins.keys())):
        if len(names) > _MAX_PLUGINS_OR_STAGES:
            raise InputError(f"{settings.table_label}.{key}: expected at most {_MAX_PLUGINS_OR_STAGES}")
        for name in names:
            if name in taken:
                raise InputError(f"{settings.table_label}.{key}.{name}: another stage has this name; choose another")
        taken.update(names, _PATHS)  # a stage may be named after a path, and a plugin may not


def _check_stages_fit_together(settings: AssistantSettings) -> None:
    def error(key: str, cause: str) -> InputError:
        return InputError(f"{settings.table_label}.{key}: {cause}")

    marks_sensitive = bool(settings.rules and settings.rules.sensitive)
    if marks_sensitive and not settings.sensitive_model:
        raise error("sensitive_model", "rules mark text as sensitive, so name the model that may see it")
    if settings.sensitive_model and not marks_sensitive:
        raise error("rules.sensitive", "nothing would go to sensitive_model; list the kinds that should")

    routing = settings.routing or RoutingSettings()
    needs_small = routing.hard or routing.router or settings.escalation
    has_custom_routing = any(stage.path == "routing" for stage in settings.stages.values())
    if routing.small and not (needs_small or routing.picker or has_custom_routing):
        raise error("routing.small", "say what is too hard for it, with hard, router, picker or an escalation")
    if needs_small and not routing.small:
        raise error("routing.small", "name the small model, for easy questions")
    for plugin in settings.plugins.values():
        if plugin.description and not routing.picker:
            raise plugin.error(PluginSettings.description, "it is for a model to read; name one as routing.picker")

    scoring = settings.scoring
    if scoring and not (scoring.golden_row or scoring.avoid or scoring.cites or scoring.scorer):
        raise error("scoring", "give contains, regex, schema, avoid, cites, a scorer or a judge")


def _compute_digest(settings: AssistantSettings, table: object, pools: Sequence[ServingPool]) -> str:
    """Returns a hash that is the same on every machine with these settings, files and models, so they share answers."""
    functions = [plugin.function for plugin in settings.plugins.values()]
    functions += [stage.function for stage in settings.stages.values()]
    functions += [checks.scorer for checks in (settings.escalation, settings.scoring) if checks]
    files = [name.rpartition(":")[0] for name in functions if name and re.search(r"\.py:\w+$", name)]
    if settings.cache and settings.cache.semantic and settings.cache.calibration:
        files.append(settings.cache.calibration)
    if settings.routing and settings.routing.router:
        files.append(settings.routing.router)
    used_pools = {
        repr((sorted(pool.models.items()), pool.body, list(pool.drop)))
        for pool in pools
        if not settings.model or pool.models.keys() & {*settings.models, ANY_MODEL}
    }
    digest = hashlib.sha256(repr((settings.name, repr(table), sorted(used_pools))).encode())
    for file in files:
        with contextlib.suppress(OSError):  # whatever loads the file reports why it cannot
            if Path(file).is_file():
                with Path(file).open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


# The commands

_Embedder = Annotated[str, Option(_LOCAL_MODEL, "The embedding model, as hf:OWNER/NAME or a folder.")]


class IndexSettings(Settings, frozen=True, kw_only=True):
    """The flags of `trilemma index`."""

    paths: Annotated[
        tuple[Path, ...],
        Option(PATH, "A file to index, or a folder of them.", flag="PATH", positional=True, repeated=True),
    ] = ()
    out: Annotated[Path, Option(FOLDER, "The folder of the index.")]
    tenant: Annotated[
        tuple[str, ...],
        Option(
            _LABEL,
            "The one tenant that may see the documents, or with --search the one that asks.",
            default="every tenant",
            repeated=True,
        ),
    ] = ()
    group: Annotated[
        tuple[str, ...],
        Option(_LABEL, "A reader must be in one of these groups. With --search, the reader's groups.", repeated=True),
    ] = ()
    metadata: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            ValueType("KEY=VALUE", _parse_metadata),
            "A label to filter by, which replaces a row's own for that key. With --search, the filter.",
            repeated=True,
        ),
    ] = ()
    embedder: Annotated[
        str | None,
        Option(
            _LOCAL_MODEL,
            "The embedding model, as hf:OWNER/NAME or a folder. Another model needs a new --out.",
            default="the index's, or all-MiniLM-L6-v2",
        ),
    ] = None
    ignore_field: Annotated[
        tuple[str, ...],
        Option(NAME, "Leave out this field of the rows or of front matter, or metadata.KEY.", repeated=True),
    ] = ()
    widen: Annotated[bool, Option(FLAG, "Lift a --tenant or --group that these paths were indexed with.")] = False
    remove: Annotated[
        bool, Option(FLAG, "Drop the paths' documents, for --tenant or else for all. The files need not exist.")
    ] = False
    search: Annotated[
        str | None,
        Option(ValueType("QUESTION", str), "Search the index, as a reader with this --tenant, --group and --metadata."),
    ] = None
    passages: Annotated[int, Option(Count(1, 1000), "With --search, show this many passages.")] = 5
    reranker: Annotated[
        str | None,
        Option(
            _LOCAL_MODEL,
            "With --search, rerank the first 10 passages, by ms-marco-MiniLM-L6-v2 unless you name a model.",
            bare=DEFAULT_RERANKER,
        ),
    ] = None

    @property
    def tenant_name(self) -> str:
        """The tenant, or "" for every tenant."""
        return self.tenant[0] if self.tenant else ""

    def validate(self) -> None:
        """Checks that the flags belong to one task: searching, removing or indexing."""
        cls = IndexSettings
        indexing_only = [cls.embedder, cls.ignore_field, cls.widen]
        excluded: list[Setting]
        if self.search is not None:
            task = "--search"
            excluded = [cls.remove, *indexing_only]
        elif self.remove:
            task = "--remove"
            excluded = [cls.group, cls.metadata, *indexing_only, cls.passages, cls.reranker]
        else:
            task = "indexing"
            excluded = [cls.passages, cls.reranker]
        if bool(self.paths) == (self.search is not None):
            raise InputError("give either files or folders, or --search with a question in quotes")
        if self.search is not None and not self.search.strip():
            raise InputError("--search needs a question")
        if misplaced := self.first_set(excluded):
            raise InputError(f"{misplaced.flag} does not go with {task}; see `trilemma index --help`")
        if len(self.tenant) > 1:  # refused, since taking the last could give documents to the wrong tenant
            raise InputError("--tenant takes one name; run the command once for each tenant")


class CalibrateSettings(Settings, frozen=True, kw_only=True):
    """The flags of `trilemma calibrate`."""

    pairs: Annotated[
        Path, Option(PATH, "A table or JSON Lines, with the columns a, b and label.", flag="PAIRS", positional=True)
    ]
    false_hits: Annotated[
        float,
        Option(
            share(0.0001, 0.5, "a share from 0.01% to 50%"),
            "The highest share of cache hits that may be for another question.",
        ),
    ] = 0.1
    out: Annotated[Path, Option(PATH, "Write the calibration to this file.")] = Path("calibration.json")
    embedder: _Embedder = DEFAULT_EMBEDDER
    a_column: Annotated[str | None, Option(NAME, "The column with one question.")] = None
    b_column: Annotated[str | None, Option(NAME, "The column with the other question.")] = None
    label_column: Annotated[str | None, Option(NAME, "The column with 1 if they mean the same, and else 0.")] = None


class RouterSettings(Settings, frozen=True, kw_only=True):
    """The flags of `trilemma router`."""

    results: Annotated[
        Path,
        Option(
            PATH,
            "A table or JSON Lines with the columns prompt, small and large, or the golden set of two runs.",
            flag="RESULTS",
            positional=True,
        ),
    ]
    out: Annotated[Path, Option(PATH, "Write the router to this file.")] = Path("router.json")
    large_share: Annotated[float, Option(SHARE, "Send this share of questions to the large model.")] = 0.5
    keep_quality: Annotated[
        float | None, Option(SHARE, "Send as few questions to the large model as keep this share of its quality.")
    ] = None
    group_column: Annotated[
        str | None,
        Option(NAME, "Hold out whole groups by this column, such as subjects, to see how the router does on new ones."),
    ] = None
    embedder: _Embedder = DEFAULT_EMBEDDER
    prompt_column: Annotated[str | None, Option(NAME, "The column with the question, if it is not called prompt.")] = (
        None
    )
    decimal: Annotated[
        str | None,
        Option(
            choice("MARK", "point", "comma"),
            "The decimal mark, point or comma, if a table's numbers could have either.",
        ),
    ] = None
    small_column: Annotated[str | None, Option(NAME, "The column with the small model's score.")] = None
    small_run: Annotated[
        Path | None, Option(FilePath("RUN"), "A run of `bench --golden RESULTS` on the small model.")
    ] = None
    small_cost: Annotated[
        float | None,
        Option(_USD, "The cost of one request to the small model.", default="the column small_cost, or the run's"),
    ] = None
    small_price: Annotated[
        float | None, Option(_USD, "The small model's price for a million tokens, for the column small_tokens.")
    ] = None
    large_column: Annotated[str | None, Option(NAME, "The column with the large model's score.")] = None
    large_run: Annotated[
        Path | None, Option(FilePath("RUN"), "A run of `bench --golden RESULTS` on the large model.")
    ] = None
    large_cost: Annotated[
        float | None,
        Option(_USD, "The cost of one request to the large model.", default="the column large_cost, or the run's"),
    ] = None
    large_price: Annotated[
        float | None, Option(_USD, "The large model's price for a million tokens, for the column large_tokens.")
    ] = None

    @classmethod
    def alternatives(cls) -> list[tuple[Sequence[Setting], Sequence[Setting]]]:
        """The threshold is set by a share or by a quality."""
        return [([cls.large_share], [cls.keep_quality])]

    def validate(self) -> None:
        """Checks that the two models' flags come in pairs, and that scores and costs each have one source."""
        super().validate()
        for kind, small, large in (
            ("run", self.small_run, self.large_run),
            ("cost", self.small_cost, self.large_cost),
            ("price", self.small_price, self.large_price),
        ):
            if (small is None) != (large is None):
                raise InputError(f"--small-{kind} and --large-{kind} go together; give both, or neither")
        if self.small_price is not None and (self.small_run or self.small_cost is not None):
            other = "--small-run" if self.small_run else "--small-cost"
            raise InputError(f"--small-price cannot be used with {other}; leave one pair out")
        if self.small_run and (self.small_column or self.large_column):
            raise InputError(
                "with --small-run the scores come from the runs; leave out --small-column and --large-column"
            )
