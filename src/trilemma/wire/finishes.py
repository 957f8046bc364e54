"""The reasons for which each API's reply may end. Any other reason, an unknown one included, fails the reply.

Reasons are compared in lower case. A filtered reply counts as answered, and a run warns of it.
"""

from trilemma.records.record import Failure
from trilemma.wire.documents import ReplyError

# The model said all that it had to say. TGI and Together end with eos_token, eos and stop_sequence.
COMPLETE = frozenset(
    {"stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete", "completed"}
    | {"tool_calls", "tool_call", "tool_use", "function_call"}
)
# A limit or a pause that the request allowed for ended it, so the text is a fragment.
SHORTENED = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded", "max_messages"}
    | {"incomplete", "repetition", "pause_turn", "compaction", "continuation"}
)

ANTHROPIC = frozenset(
    {"end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded", "pause_turn", "compaction"}
    | {"refusal"}
    | {"stop", "length", "tool_calls"}  # from servers that copy this API over OpenAI's
)
GEMINI = frozenset(
    {"stop", "max_tokens", "continuation"}
    | {"safety", "recitation", "blocklist", "prohibited_content", "spii"}
    | {"image_safety", "image_prohibited_content", "image_recitation"}
)
BEDROCK = frozenset(
    {"end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"}
    | {"guardrail_intervened", "content_filtered"}
)
RESPONSES = frozenset(
    {"completed", "incomplete", "max_output_tokens", "max_tokens", "length", "max_messages", "content_filter"}
)
OLLAMA = frozenset({"stop", "length"})
# Proxies that speak OpenAI's API pass on other providers' reasons.
OPENAI = COMPLETE | SHORTENED | ANTHROPIC | GEMINI | BEDROCK | RESPONSES


def check_finish(reason: str | None, accepted: frozenset[str]) -> None:
    """A detail may follow the reason, as in Google's `content_filter: SAFETY`."""
    if reason and reason.partition(":")[0].lower() not in accepted:
        raise ReplyError(Failure.STREAM_ERROR, f"the reply ended with finish reason {reason}")
