"""One answer, as each API would send it: reasoning, then two words, with 100 tokens in (60 cached) and 9 out."""

import binascii
import json
import struct

from tests.servers import DONE, delta, event, usage

TEXT = "héllo wörld"
_STRING_HEADER = 7  # the type of a header's value in an AWS event stream


def typed(kind, **fields):
    """Returns a named server-sent event, as the Responses and Anthropic APIs send them."""
    return b"event: %b\n" % kind.encode() + event(type=kind, **fields)


def frame(name, payload, kind="event"):
    """Returns one binary message of Bedrock's event stream."""
    values = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b""
    for key, value in values.items():
        headers += struct.pack(f"!B{len(key)}sBH", len(key), key.encode(), _STRING_HEADER, len(value)) + value.encode()
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack("!I", binascii.crc32(prelude)) + headers + body
    return message + struct.pack("!I", binascii.crc32(message))


def line(**fields):
    """Returns one line of Ollama's stream."""
    document = {"model": "m", "created_at": "2026-01-01T00:00:00Z"} | fields
    return json.dumps(document, ensure_ascii=False).encode() + b"\n"


def _ollama_message(**message):
    return line(message={"role": "assistant", "content": ""} | message, done=False)


def _gemini_candidate(*parts, **more):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}} | more]}


def _anthropic_delta(index, **change):
    return typed("content_block_delta", index=index, delta=change)


CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 60}}
RESPONSE = {
    "id": "r",
    "object": "response",
    "status": "completed",
    "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]}],
    "usage": {"input_tokens": 100, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 60}},
}
CLAUDE_USAGE = {"input_tokens": 30, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10}
CLAUDE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
GEMINI_USAGE = {
    "promptTokenCount": 100,
    "cachedContentTokenCount": 60,
    "candidatesTokenCount": 4,
    "thoughtsTokenCount": 5,
}
OLLAMA_END = {"done": True, "done_reason": "stop", "prompt_eval_count": 100, "eval_count": 9}
BEDROCK_USAGE = {"inputTokens": 30, "cacheReadInputTokens": 60, "cacheWriteInputTokens": 10, "outputTokens": 9}

STREAMS = {
    "chat": [
        delta(role="assistant", content=""),
        delta(reasoning="hm"),
        delta(content="héllo"),
        delta(content=" wörld"),
        delta("stop"),
        event(choices=[], usage=CHAT_USAGE),
        DONE,
    ],
    "completions": [
        event(choices=[{"text": "héllo"}]),
        event(choices=[{"text": " wörld", "finish_reason": "stop"}]),
        usage(100, 9, prompt_tokens_details={"cached_tokens": 60}),
        DONE,
    ],
    "responses": [
        typed("response.created", response={"id": "r", "status": "in_progress", "output": []}),
        typed("response.reasoning_summary_text.delta", delta="hm"),
        typed("response.output_text.delta", delta="héllo"),
        typed("response.output_text.delta", delta=" wörld"),
        typed("response.output_text.done", text=TEXT),
        typed("response.completed", response=RESPONSE),
    ],
    "anthropic": [
        typed("message_start", message=CLAUDE | {"usage": CLAUDE_USAGE | {"output_tokens": 1}})
        + typed("content_block_start", index=0, content_block={"type": "thinking", "thinking": "", "signature": ""}),
        _anthropic_delta(0, type="thinking_delta", thinking="hm")
        + _anthropic_delta(0, type="signature_delta", signature="x")
        + typed("content_block_stop", index=0)
        + typed("content_block_start", index=1, content_block={"type": "text", "text": ""}),
        _anthropic_delta(1, type="text_delta", text="héllo"),
        _anthropic_delta(1, type="text_delta", text=" wörld"),
        typed("ping") + typed("content_block_stop", index=1),
        typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 9}),
        typed("message_stop"),
    ],
    "gemini": [
        event(usageMetadata={"promptTokenCount": 100}),
        event(**_gemini_candidate({"text": "hm", "thought": True})),
        event(**_gemini_candidate({"text": "héllo"})),
        event(**_gemini_candidate({"text": " wörld"}, finishReason="STOP"), usageMetadata=GEMINI_USAGE),
    ],
    "ollama": [
        _ollama_message(),
        _ollama_message(thinking="hm"),
        _ollama_message(content="héllo"),
        _ollama_message(content=" wörld"),
        line(message={"role": "assistant", "content": ""}, **OLLAMA_END),
    ],
    "ollama-generate": [
        line(response="héllo", done=False),
        line(response=" wörld", done=False),
        line(response="", **OLLAMA_END),
    ],
    "bedrock": [
        frame("messageStart", {"role": "assistant"}),
        frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"text": "hm"}}}),
        frame("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": "héllo"}}),
        frame("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": " wörld"}}),
        frame("messageStop", {"stopReason": "end_turn"}),
        frame("metadata", {"usage": BEDROCK_USAGE | {"totalTokens": 109}, "metrics": {"latencyMs": 0}}),
    ],
}
WHOLE = {
    "chat": {
        "choices": [{"message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}],
        "usage": CHAT_USAGE,
    },
    "completions": {"choices": [{"text": TEXT, "finish_reason": "stop"}], "usage": CHAT_USAGE},
    "responses": RESPONSE,
    "anthropic": CLAUDE
    | {
        "content": [{"type": "text", "text": TEXT}],
        "stop_reason": "end_turn",
        "usage": CLAUDE_USAGE | {"output_tokens": 9},
    },
    "gemini": _gemini_candidate({"text": TEXT}, finishReason="STOP") | {"usageMetadata": GEMINI_USAGE},
    "ollama": {"model": "m", "message": {"role": "assistant", "content": TEXT}} | OLLAMA_END,
    "ollama-generate": {"model": "m", "response": TEXT} | OLLAMA_END,
    "bedrock": {
        "output": {"message": {"role": "assistant", "content": [{"text": TEXT}]}},
        "stopReason": "end_turn",
        "usage": BEDROCK_USAGE | {"totalTokens": 109},
    },
}
ERRORS = {
    "chat": event(error={"message": "engine died"}),
    "responses": typed("response.failed", response={"status": "failed", "error": {"message": "engine died"}}),
    "anthropic": typed("error", error={"type": "overloaded_error", "message": "engine died"}),
    "gemini": b'{\n  "error": {\n    "code": 500,\n    "message": "engine died"\n  }\n}\n',
    "ollama": b'{"error": "engine died"}\n',
    "bedrock": frame("modelStreamErrorException", {"message": "engine died"}, "exception"),
}


def replying(api, stream=True):
    """Returns a server's script that sends this API's answer."""
    if api == "vertex":
        api = "gemini"
    if stream:
        return lambda call: call.stream(STREAMS[api])
    return lambda call: call.answer(200, WHOLE[api], content_type="application/json")
