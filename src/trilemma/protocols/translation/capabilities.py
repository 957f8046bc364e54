"""The capability table: what each API and each family of models accepts, with the source of each row.

A model name that is newer than the table gets the rules of its maker's latest family, which are the strictest.
"""

import enum
import functools
import re
from typing import Literal, NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NO_FAMILY = "none"  # as a pool's `family`, it says that its models' names mean nothing
_AZURE_DEPLOYMENT = re.compile(r"/deployments/([^/]+)")


class SamplingSupport(enum.Enum):
    """When a model takes `temperature`, `top_p` and `top_k`."""

    ALWAYS = enum.auto()
    WITHOUT_REASONING = enum.auto()
    NEVER = enum.auto()


class ReasoningStyle(enum.Enum):
    """The kind of setting that controls how much a model reasons."""

    NONE = enum.auto()
    OPENAI_EFFORT = enum.auto()
    CLAUDE_BUDGET = enum.auto()
    CLAUDE_ADAPTIVE = enum.auto()
    GEMINI_BUDGET = enum.auto()
    GEMINI_LEVEL = enum.auto()
    NOVA_EFFORT = enum.auto()


class ModelFamily(msgspec.Struct, frozen=True, kw_only=True):
    """What a family of models accepts. `pattern` is searched for in a model's name."""

    pattern: str
    source: str
    max_output_tokens: int | None = None
    needs_limit_on_bedrock: bool = False  # whose default limit for it is below its maximum
    max_temperature: float = 2.0
    sampling: SamplingSupport = SamplingSupport.ALWAYS
    temperature_with_top_p: bool = True
    top_k_path: str | None = None  # dotted, within Bedrock's additionalModelRequestFields
    penalties: bool = True
    stop_sequences: bool = True
    reasoning: ReasoningStyle = ReasoningStyle.NONE
    efforts: tuple[str, ...] = ()  # in rising order; "none" if reasoning can be turned off
    reasons_by_default: bool = False
    thinking_budget: bool = False  # whether it takes Anthropic's `budget_tokens`
    tools: bool = True
    streamed_tools: bool = True
    tools_with_reasoning: bool = True
    tools_with_format: bool = True
    forced_choices: tuple[str, ...] = ("required", "named")
    tool_id_pattern: str | None = None  # where it is narrower than the API's
    schema_root_keywords: frozenset[str] | None = None  # where only some may stand at the top of a tool's schema
    simple_property_names: bool = False  # whether it restricts the names of a tool's arguments
    structured_output: bool = True  # `strict` and a JSON schema for the answer
    system_prompt: bool = True
    prefill: bool = True  # whether the last message may be the assistant's
    text_beside_tool_results: bool = True
    images: bool = True
    documents: bool = True
    cache_marks: tuple[str, ...] = ()  # where they may stand: "tools" and "messages"
    hour_cache: bool = False


class ApiRules(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """What an API accepts, whatever the model. It is hashed by identity, so that look-ups can be cached."""

    name: Literal["self-hosted", "hosted", "openai", "anthropic", "gemini", "bedrock"]
    source: str
    families: tuple[ModelFamily, ...] = ()  # the first that matches counts
    unknown_family: ModelFamily
    fields: frozenset[str] = frozenset()  # of a chat request, that reach it as they are or translated
    native_fields: frozenset[str] = frozenset()  # its own, which a client may add to a chat request
    native_parts: frozenset[str] = frozenset()
    native_tools: frozenset[str] = frozenset()  # in lower case, without underscores
    max_temperature: float = 2.0
    max_stop_sequences: int = 4
    blank_stop_sequences: bool = True
    tool_id_pattern: str = r"(?s).+"
    tool_name_pattern: str = r"[a-zA-Z0-9_-]{1,64}"
    max_tools: int = 2048  # the gateway's own bound, where the API states none
    image_types: frozenset[str] = frozenset(("image/png", "image/jpeg", "image/gif", "image/webp"))
    image_schemes: tuple[str, ...] = ("http", "https")
    document_types: frozenset[str] = frozenset(("application/pdf",))
    audio: bool = False
    video: bool = False
    max_cache_marks: int = 4


class OutputTraits(NamedTuple):
    """A model's limit on output tokens, if known, and whether it may bill output that it does not stream."""

    max_output_tokens: int | None
    hides_reasoning: bool


class Capabilities(NamedTuple):
    """What one model accepts through one API."""

    api: ApiRules
    family: ModelFamily

    @property
    def is_known(self) -> bool:
        """Whether the table has a row for the model."""
        return self.family is not self.api.unknown_family

    def output_traits(self, *, is_paid_api: bool) -> OutputTraits:
        """Returns what a budget needs to know. An unknown model behind a paid API is assumed to hide its reasoning."""
        if not self.is_known:
            return OutputTraits(None, hides_reasoning=is_paid_api)
        hides_reasoning = self.family.reasoning is not ReasoningStyle.NONE
        return OutputTraits(self.family.max_output_tokens, hides_reasoning)


def identify_model(
    model: str,
    *,
    dialect: str,
    provider: str | None,
    host: str,
    chat_path: str,
    stated_family: str | None,
    priced_as: str | None,
    is_paid_api: bool,
    is_listed: bool,
) -> Capabilities:
    """Returns what a backend accepts for `model`, which is the backend's name for it.

    The keywords are what the operator's settings reveal. `stated_family` overrides every other name, `priced_as` is the
    name under which the model's list prices are found, and `is_listed` means that the settings name the model.
    """
    names = [stated_family] if stated_family else _candidate_names(model, priced_as, chat_path)
    if dialect != "openai":
        return find_capabilities(TRANSLATED_APIS[dialect], names)
    if stated_family == NO_FAMILY:
        return _SELF_HOSTED_MODEL
    if provider in ("openai", "azure"):
        return find_capabilities(AZURE if provider == "azure" else OPENAI, names)
    # An engine may be given any name, such as gpt-4o, for the sake of its clients. So a name alone is weak evidence.
    as_openai = find_capabilities(OPENAI, names)
    is_listed_reasoner = is_listed and as_openai.family.reasoning is not ReasoningStyle.NONE
    if as_openai.is_known and (stated_family or is_paid_api or is_listed_reasoner):
        return as_openai
    return _HOSTED_MODEL if host.endswith(HOSTED_DOMAINS) else _SELF_HOSTED_MODEL


def find_capabilities(api: ApiRules, names: list[str]) -> Capabilities:
    """Returns the capabilities for the first of a model's names that the table knows."""
    for name in names:
        if family := _find_family(api, name):
            return Capabilities(api, family)
    return Capabilities(api, api.unknown_family)


def is_family(name: str) -> bool:
    """Returns whether the table has a row for a model of this name."""
    return any(_find_family(api, name) for api in (OPENAI, *TRANSLATED_APIS.values()))


def _candidate_names(model: str, priced_as: str | None, chat_path: str) -> list[str]:
    """Returns the names that may reveal the model's family, the most reliable first."""
    names = [priced_as] if priced_as else []
    if deployment := _AZURE_DEPLOYMENT.search(chat_path):
        names.append(unquote(deployment[1]))
    return [*names, model]


@functools.lru_cache(maxsize=1024)
def _find_family(api: ApiRules, name: str) -> ModelFamily | None:
    return next((family for family in api.families if re.search(family.pattern, name.lower())), None)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOW_TO_HIGH = ("low", "medium", "high")

# OpenAI's models

_OPENAI_MODELS = "https://developers.openai.com/api/docs/models"
_GPT_4 = ModelFamily(pattern=r"gpt-4o", source=_OPENAI_MODELS, max_output_tokens=16_384)
_O_SERIES = ModelFamily(
    pattern=r"(^|[^a-z0-9])o[134]($|[^a-z0-9])",
    source="https://developers.openai.com/api/docs/guides/reasoning",
    max_output_tokens=100_000,
    sampling=SamplingSupport.WITHOUT_REASONING,
    stop_sequences=False,
    reasoning=ReasoningStyle.OPENAI_EFFORT,
    efforts=_LOW_TO_HIGH,
    reasons_by_default=True,
)
_GPT_5 = replace(_O_SERIES, pattern=r"gpt-5(?![.\d])", max_output_tokens=128_000, efforts=("minimal", *_LOW_TO_HIGH))
_GPT_5_1 = replace(_GPT_5, pattern=r"gpt-5\.1(?!\d)", efforts=("none", *_LOW_TO_HIGH), reasons_by_default=False)
_GPT_5_2 = replace(_GPT_5_1, pattern=r"gpt-5\.[23](?!\d)", efforts=("none", *_LOW_TO_HIGH, "xhigh"))
_GPT_5_4 = replace(
    _GPT_5_2,
    pattern=r"gpt-5\.4",
    source="https://developers.openai.com/api/docs/guides/deployment-checklist",
    tools_with_reasoning=False,
)
_GPT_5_6 = replace(_GPT_5_4, pattern=r"gpt-(5\.\d|6-(sol|luna)|6\.1-terra)", reasons_by_default=True)
_GPT_6 = replace(_GPT_5_6, pattern=r"gpt-[6-9]", efforts=(*_LOW_TO_HIGH, "xhigh"))
_OPENAI_FAMILIES = (
    replace(_GPT_4, pattern=r"gpt-5-chat", stop_sequences=False),
    replace(_GPT_5, pattern=r"gpt-5\.\d-chat", source=_OPENAI_MODELS, max_output_tokens=16_384, efforts=("medium",)),
    _GPT_5,
    _GPT_5_1,
    _GPT_5_2,
    _GPT_5_4,
    _GPT_5_6,
    _GPT_6,
    replace(_GPT_4, pattern=r"gpt-4\.1", max_output_tokens=32_768),
    replace(_GPT_4, pattern=r"gpt-4o-2024-05-13", max_output_tokens=4096, structured_output=False),
    _GPT_4,
    replace(_GPT_4, pattern=r"gpt-(4-turbo|3\.?5-turbo)", max_output_tokens=4096, structured_output=False),
    _O_SERIES,
)

# Anthropic's models

_CLAUDE_3 = ModelFamily(
    pattern=r"claude-3",
    source="https://platform.claude.com/docs/en/about-claude/models/overview",
    max_output_tokens=4096,
    needs_limit_on_bedrock=True,
    max_temperature=1.0,
    top_k_path="top_k",
    simple_property_names=True,
    structured_output=False,
    cache_marks=("tools", "messages"),
)
_CLAUDE_4 = replace(
    _CLAUDE_3,
    pattern=r"claude-(3[-.]7|sonnet-4|4-sonnet)",
    source="https://platform.claude.com/docs/en/build-with-claude/extended-thinking",
    max_output_tokens=64_000,
    sampling=SamplingSupport.WITHOUT_REASONING,
    reasoning=ReasoningStyle.CLAUDE_BUDGET,
    thinking_budget=True,
    efforts=("none", "minimal", *_LOW_TO_HIGH),
)
_CLAUDE_4_5 = replace(
    _CLAUDE_4,
    pattern=r"claude-[a-z]+-4[-.]5",
    source="https://platform.claude.com/docs/en/about-claude/models/migrating-to-claude-4",
    temperature_with_top_p=False,
    structured_output=True,
    hour_cache=True,
)
_CLAUDE_4_6 = replace(
    _CLAUDE_4_5,
    pattern=r"claude-[a-z]+-4[-.]6",
    max_output_tokens=128_000,
    reasoning=ReasoningStyle.CLAUDE_ADAPTIVE,
    efforts=("none", *_LOW_TO_HIGH, "max"),
    prefill=False,
)
_CLAUDE_4_7 = replace(
    _CLAUDE_4_6,
    pattern=r"claude-[a-z]+-4[-.][7-9]",
    source="https://platform.claude.com/docs/en/models/sonnet-5/migration-guide",
    sampling=SamplingSupport.NEVER,
    thinking_budget=False,
    efforts=("none", *_LOW_TO_HIGH, "xhigh", "max"),
)
_CLAUDE_5 = replace(
    _CLAUDE_4_7, pattern=r"claude-((opus|sonnet)-5(?![-.]\d(?!\d))|haiku-5[-.]5)", reasons_by_default=True
)
_CLAUDE_5_5 = replace(
    _CLAUDE_5,
    pattern=r"claude-([a-z]+-[5-9]|mythos)",
    source="https://platform.claude.com/docs/en/models/opus-5-5/migration-guide",
    efforts=(*_LOW_TO_HIGH, "xhigh", "max"),
    forced_choices=(),
)
_CLAUDE_FAMILIES = (
    _CLAUDE_4_5,
    _CLAUDE_4_6,
    _CLAUDE_4_7,
    _CLAUDE_5,
    replace(_CLAUDE_5_5, pattern=r"claude-(fable|mythos)-5(?![-.]\d(?!\d))", forced_choices=("required", "named")),
    _CLAUDE_5_5,
    replace(_CLAUDE_4, pattern=r"claude-opus-4[-.]1", max_output_tokens=32_000, temperature_with_top_p=False),
    replace(_CLAUDE_4, pattern=r"claude-(opus-4|4-opus)", max_output_tokens=32_000),
    _CLAUDE_4,
    replace(_CLAUDE_3, pattern=r"claude-3[-.]5", max_output_tokens=8192),
    _CLAUDE_3,
)

# Google's models

_GEMINI_2 = ModelFamily(
    pattern=r"gemini-(1\.5|2\.0)",
    source="https://ai.google.dev/gemini-api/docs/models",
    max_output_tokens=8192,
    tools_with_format=False,
)
_GEMINI_2_5 = replace(
    _GEMINI_2,
    pattern=r"gemini-2\.5",
    source="https://ai.google.dev/gemini-api/docs/thinking",
    max_output_tokens=65_536,
    penalties=False,
    reasoning=ReasoningStyle.GEMINI_BUDGET,
    efforts=("none", "minimal", *_LOW_TO_HIGH),
    reasons_by_default=True,
)
_GEMINI_3 = replace(
    _GEMINI_2_5,
    pattern=r"gemini-3(-flash|\.1-flash|\.5-flash)",
    reasoning=ReasoningStyle.GEMINI_LEVEL,
    efforts=("minimal", *_LOW_TO_HIGH),
    tools_with_format=True,
)
_GEMINI_3_6 = replace(
    _GEMINI_3,
    pattern=r"gemini-3\.(6|5-flash-lite)",
    source="https://ai.google.dev/gemini-api/docs/whats-new-gemini-3.6",
    sampling=SamplingSupport.NEVER,
    prefill=False,
)
_GEMINI_FAMILIES = (
    _GEMINI_2,
    replace(_GEMINI_2_5, pattern=r"gemini-2\.5-pro", efforts=("minimal", *_LOW_TO_HIGH)),
    replace(_GEMINI_2_5, pattern=r"gemini-2\.5-flash-lite", reasons_by_default=False),
    _GEMINI_2_5,
    _GEMINI_3_6,
    _GEMINI_3,
    replace(_GEMINI_3, pattern=r"gemini-3-pro", efforts=("low", "high")),
    replace(_GEMINI_3, pattern=r"gemini-3\.1-pro", efforts=_LOW_TO_HIGH),
    replace(_GEMINI_3_6, pattern=r"gemini-(3\.\d|(flash|flash-lite|pro)-latest)", efforts=_LOW_TO_HIGH),
    replace(_GEMINI_3_6, pattern=r"gemini-[4-9]", max_output_tokens=None, efforts=_LOW_TO_HIGH),
)

# Other models on Bedrock

_CONVERSE_MODELS = (
    "https://docs.aws.amazon.com/bedrock/latest/userguide/conversation-inference-supported-models-features.html"
)
_ON_BEDROCK = ModelFamily(pattern="", source=_CONVERSE_MODELS, prefill=False)
_NOVA = ModelFamily(
    pattern=r"nova-(lite|pro|premier)",
    source="https://docs.aws.amazon.com/nova/latest/userguide/complete-request-schema.html",
    max_output_tokens=10_000,
    top_k_path="inferenceConfig.topK",
    schema_root_keywords=_names("type properties required $defs definitions"),
    structured_output=False,
    cache_marks=("messages",),
)
_LLAMA = replace(
    _ON_BEDROCK,
    pattern=r"llama3-[13]",
    max_output_tokens=4096,
    stop_sequences=False,
    streamed_tools=False,
    forced_choices=(),
    structured_output=False,
    text_beside_tool_results=False,
    images=False,
)
_MISTRAL = replace(
    _LLAMA,
    pattern=r"mistral-(large|small)-24",
    stop_sequences=True,
    forced_choices=("required",),
    tool_id_pattern=r"[a-zA-Z0-9]{9}|tooluse_[\w-]{22}",
)
_BEDROCK_FAMILIES = (
    replace(
        _CLAUDE_3,
        pattern=r"claude-3-(opus|sonnet|haiku|5-sonnet-20240620)",
        source="https://docs.aws.amazon.com/bedrock/latest/userguide/prompt-caching.html",
        cache_marks=(),
    ),
    *_CLAUDE_FAMILIES,
    _NOVA,
    replace(_NOVA, pattern=r"nova-micro", images=False, documents=False),
    replace(
        _NOVA,
        pattern=r"nova-[2-9]",
        source="https://docs.aws.amazon.com/nova/latest/nova2-userguide/extended-thinking.html",
        max_output_tokens=64_000,
        reasoning=ReasoningStyle.NOVA_EFFORT,
        efforts=("none", "low", "medium"),  # "high" takes no limit on output
    ),
    _LLAMA,
    replace(_LLAMA, pattern=r"llama3-2-(11|90)b", images=True),
    replace(_LLAMA, pattern=r"llama(2|3-2-[13]b|3-(8|70)b)", max_output_tokens=2048, tools=False),
    replace(_LLAMA, pattern=r"llama4", max_output_tokens=8192, images=True),
    _MISTRAL,
    replace(_MISTRAL, pattern=r"mistral-7b|mixtral", tools=False, system_prompt=False),
    replace(_MISTRAL, pattern=r"pixtral", max_output_tokens=16_384, streamed_tools=True, images=True),
    replace(
        _ON_BEDROCK,
        pattern=r"mistral-large-3|ministral|magistral|devstral",
        stop_sequences=False,
        tool_id_pattern=_MISTRAL.tool_id_pattern,
    ),
    replace(_LLAMA, pattern=r"deepseek\.r1", max_output_tokens=None, stop_sequences=True, tools=False),
    replace(_LLAMA, pattern=r"titan-text", max_output_tokens=None, tools=False, system_prompt=False),
    replace(_ON_BEDROCK, pattern=r"(deepseek|qwen|google|zai|openai)\.", stop_sequences=False),
)

# The APIs

_VLLM_DOCS = "https://docs.vllm.ai/en/latest/serving/openai_compatible_server.html"
_ANY_MODEL = ModelFamily(pattern="", source=_VLLM_DOCS)
_TRANSLATED_FIELDS = _names("messages temperature top_p top_k stop tools tool_choice response_format reasoning_effort")

SELF_HOSTED = ApiRules(name="self-hosted", source=_VLLM_DOCS, unknown_family=_ANY_MODEL)
"""vLLM, SGLang, llama.cpp, Ollama and other OpenAI-compatible servers get a request as it came."""

HOSTED = ApiRules(name="hosted", source="https://console.groq.com/docs/openai", unknown_family=_ANY_MODEL)
"""OpenAI-compatible services that refuse the fields of self-hosted engines."""

HOSTED_DOMAINS = (".groq.com", ".mistral.ai", ".cerebras.ai", ".googleapis.com")

OPENAI = ApiRules(
    name="openai",
    source="the openai SDK's CompletionCreateParams",
    families=_OPENAI_FAMILIES,
    unknown_family=ModelFamily(pattern="", source=_OPENAI_MODELS),
    fields=_names(
        """messages audio frequency_penalty function_call functions logit_bias logprobs metadata modalities moderation
        n parallel_tool_calls prediction presence_penalty prompt_cache_key prompt_cache_options prompt_cache_retention
        reasoning_effort response_format safety_identifier seed service_tier stop store temperature tool_choice tools
        top_logprobs top_p user verbosity web_search_options"""
    ),
    tool_id_pattern=r"(?s).{1,40}",
    max_tools=128,
    audio=True,
)
AZURE = replace(
    OPENAI,
    source="https://learn.microsoft.com/azure/ai-foundry/openai/reference",
    native_fields=_names("data_sources user_security_context"),
)
ANTHROPIC = ApiRules(
    name="anthropic",
    source="the anthropic SDK's MessageCreateParams",
    families=_CLAUDE_FAMILIES,
    unknown_family=replace(_CLAUDE_4_5, pattern="", max_output_tokens=None),
    fields=_TRANSLATED_FIELDS | _names("parallel_tool_calls cache_control"),
    native_fields=_names(
        """system output_config stop_sequences container diagnostics inference_geo speed context_management
        mcp_servers"""
    ),
    native_parts=_names("image document search_result thinking redacted_thinking tool_use tool_result"),
    max_temperature=1.0,
    max_stop_sequences=8191,
    blank_stop_sequences=False,
    tool_id_pattern=r"[a-zA-Z0-9_-]+",
)
GEMINI = ApiRules(
    name="gemini",
    source="the google-genai SDK's types",
    families=_GEMINI_FAMILIES,
    unknown_family=ModelFamily(pattern="", source=_GEMINI_2.source, penalties=False),
    fields=_TRANSLATED_FIELDS | _names("seed presence_penalty frequency_penalty"),
    native_fields=_names("generationConfig safetySettings systemInstruction toolConfig cachedContent"),
    native_parts=_names("inlineData fileData functionCall functionResponse executableCode codeExecutionResult"),
    native_tools=_names("functiondeclarations googlesearch googlemaps codeexecution urlcontext filesearch retrieval"),
    max_stop_sequences=5,
    tool_name_pattern=r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,63}",
    max_tools=512,
    image_types=_names("image/png image/jpeg image/webp image/heic image/heif"),
    audio=True,
    video=True,
)
VERTEX = replace(
    GEMINI,
    source="https://cloud.google.com/vertex-ai/generative-ai/docs/model-reference/inference",
    native_fields=GEMINI.native_fields | _names("labels modelArmorConfig"),
    image_schemes=("http", "https", "gs"),
)
BEDROCK = ApiRules(
    name="bedrock",
    source="botocore's model of Converse",
    families=_BEDROCK_FAMILIES,
    unknown_family=replace(_ON_BEDROCK, temperature_with_top_p=False, prefill=True),
    fields=_TRANSLATED_FIELDS | _names("cache_control"),
    native_fields=_names(
        """system inferenceConfig toolConfig guardrailConfig additionalModelRequestFields promptVariables
        additionalModelResponseFieldPaths requestMetadata performanceConfig serviceTier outputConfig"""
    ),
    native_parts=_names("image document video audio guardContent reasoningContent toolUse toolResult"),
    native_tools=_names("toolspec systemtool"),
    max_temperature=1.0,
    blank_stop_sequences=False,
    tool_id_pattern=r"[a-zA-Z0-9_-]{1,64}",
    tool_name_pattern=r"[a-zA-Z][a-zA-Z0-9_-]{0,63}",
    image_schemes=(),
    document_types=_names(
        """application/pdf application/msword application/vnd.ms-excel
        application/vnd.openxmlformats-officedocument.wordprocessingml.document
        application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"""
    ),
)
TRANSLATED_APIS = {"anthropic": ANTHROPIC, "gemini": GEMINI, "vertex": VERTEX, "bedrock": BEDROCK}
_SELF_HOSTED_MODEL = Capabilities(SELF_HOSTED, _ANY_MODEL)
_HOSTED_MODEL = Capabilities(HOSTED, _ANY_MODEL)

# The fields of a request, by what is lost without them

OPTIONAL_FIELDS = (
    *("top_p", "temperature", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("reasoning_effort", "verbosity", "prediction", "parallel_tool_calls", "prompt_cache_key", "ignore_eos"),
    *("prompt_cache_retention", "safety_identifier", "chat_template_kwargs", "min_tokens", "stop_token_ids"),
)
"""If a provider refuses one of these by name, the request is retried without it. Earlier ones are dropped first."""

ENGINE_FIELDS = _names(
    """top_k min_p typical_p repetition_penalty repeat_penalty length_penalty min_tokens ignore_eos stop_token_ids
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output chat_template_kwargs priority
    cache_salt cache_prompt mm_processor_kwargs guided_decoding_backend truncate_prompt_tokens separate_reasoning
    add_special_tokens request_id vllm_xargs"""
)
"""Hints that only self-hosted engines take."""

ENGINE_CONSTRAINTS = _names(
    """guided_json guided_regex guided_choice guided_grammar structured_outputs structural_tag grammar json_schema
    regex ebnf allowed_token_ids bad_words prompt_logprobs return_token_ids use_beam_search chat_template documents
    lora_path continue_final_message"""
)
"""Fields of self-hosted engines that decide what the answer is, or what the reply holds."""

ESSENTIAL_FIELDS = ENGINE_CONSTRAINTS | _names(
    "logprobs top_logprobs logit_bias audio functions web_search_options data_sources moderation echo"
)
"""A request that uses one of these cannot be served without it."""
