"""The columns of the capability table: what can be said of an API, and of a family of models."""

import enum
from typing import Literal

import msgspec

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Sampling(enum.Enum):
    """When a model takes `temperature`, `top_p` and `top_k`."""

    ALWAYS = enum.auto()
    WITHOUT_REASONING = enum.auto()
    NEVER = enum.auto()


class Reasoning(enum.Enum):
    """The form in which a model is told how much to reason."""

    NONE = enum.auto()
    OPENAI_EFFORT = enum.auto()
    CLAUDE_BUDGET = enum.auto()
    CLAUDE_ADAPTIVE = enum.auto()
    GEMINI_BUDGET = enum.auto()
    GEMINI_LEVEL = enum.auto()
    NOVA_EFFORT = enum.auto()


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """What a family of models accepts. `pattern` is searched for in a model's name."""

    pattern: str
    source: str
    max_output_tokens: int | None = None
    needs_limit_on_bedrock: bool = False  # whose default limit for it is below its maximum
    max_temperature: float = 2.0
    sampling: Sampling = Sampling.ALWAYS
    temperature_with_top_p: bool = True
    top_k_path: str | None = None  # dotted, within Bedrock's additionalModelRequestFields
    penalties: bool = True
    stop_sequences: bool = True
    reasoning: Reasoning = Reasoning.NONE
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
    families: tuple[Family, ...] = ()  # the first that matches counts
    unknown_family: Family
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
