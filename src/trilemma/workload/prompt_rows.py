"""One row of a prompts file, in any of the usual forms, as chat messages and body fields."""

import base64
import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.errors import InputError
from trilemma.tables.delimited import key_of
from trilemma.wire.ask import Fields, parts_of, plain_text
from trilemma.workload.lengths import MOST_TOKENS

TEXT_KEYS = ("prompt", "question", "query", "text", "textinput", "input", "instruction", "content", "message")
NESTED_KEYS = ("messages", "conversations", "conversation", "turns", "contents", "body")
LARGEST_IMAGE = 20 * 10**6
_LENGTH_KEYS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens", "outputtokens", "outputlength")
_BODY_KEYS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "temperature", "top_p", "top_k", "stop"),
    *("reasoning_effort", "thinking", "output_config", "generationConfig", "systemInstruction"),
    *("toolConfig", "inferenceConfig"),
)
_SET_BY_THE_RUN = ("model", "stream", "stream_options", "max_tokens", "max_completion_tokens", "max_output_tokens")
_NESTED_SETTINGS = ("generationConfig", "inferenceConfig", "options")
_ROLES = dict.fromkeys(("human", "user"), "user") | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)
_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


class Turn(NamedTuple):
    text: str
    reply: str | None = None  # as recorded; only its length is used


class Row(NamedTuple):
    messages: list[Fields]
    fields: Fields
    output_tokens: int | None = None
    model: str | None = None
    turns: tuple[Turn, ...] = ()  # of a recorded conversation, the first included
    unused: tuple[str, ...] = ()
    api: str | None = None


def read_row(value: Any, folder: Path, column: str | None = None) -> Row | None:
    """None for a conversation in which the user says nothing."""
    if isinstance(value, str):
        return Row([_message("user", value)], {})
    if not isinstance(value, dict):
        raise InputError("expected a text, or an object with a prompt or messages")
    body = value.get("body", value.get("params"))
    if isinstance(body, dict) and column is None:
        route = str(value.get("url")).rstrip("/").rpartition("/")[2]
        api = route if route in ("responses", "embeddings") else "anthropic" if "body" not in value else None
        return _batched(body)._replace(api=api)
    names = {
        key_of(name): name for name, inner in value.items() if inner not in (None, "") and inner == inner
    }  # pandas writes NaN for nothing
    left = dict(names)

    def take(*keys: str) -> Any:
        return next((value[left.pop(key)] for key in keys if key in left), None)

    fields = {name: inner for name in _BODY_KEYS if (inner := take(key_of(name))) is not None}
    length, model, system = (
        _length(take(*_LENGTH_KEYS) or _own_limit(fields)),
        take("model"),
        take("system", "systemprompt", "instructions"),
    )
    messages, turns = [_message("system", system)] if system else [], tuple[Turn, ...]()
    if column is None and "contents" in names:
        fields["contents"] = take("contents")
    else:
        prompt = take(key_of(column)) if column else take(*NESTED_KEYS[:4], *TEXT_KEYS)
        if prompt is None:
            known = ", ".join(list(value)[:12]) or "nothing"
            raise InputError(
                f"{column or 'the prompt'} is empty or missing; the row has {known[:200]} (--prompt-column)"
            )
        if column is None and "instruction" in left and "input" not in left:  # Alpaca's form
            prompt = f"{take('instruction')}\n\n{prompt}"
        opening, turns = _opening(prompt, recorded="messages" not in names)
        if not opening:
            return None
        messages += opening
    if images := take("images", "image", "imageurl"):
        if not messages:
            raise InputError("images need a prompt or messages beside them")
        added = [_image(name, folder) for name in (images if isinstance(images, list) else [images])]
        messages[-1] = messages[-1] | {"content": [*parts_of(messages[-1]), *added]}
    return Row(messages, fields, length, model if isinstance(model, str) else None, turns, tuple(left.values()))


def _batched(body: Fields) -> Row:
    """A whole request body, as OpenAI's and Anthropic's batch files hold."""
    fields = {name: value for name, value in body.items() if name not in _SET_BY_THE_RUN}
    length = next((body[name] for name in _SET_BY_THE_RUN[3:] if body.get(name) is not None), _own_limit(fields))
    messages = []
    if "messages" in fields:
        messages = _checked(fields.pop("messages"))
    elif name := next((name for name in ("prompt", "input") if isinstance(fields.get(name), str)), None):
        messages = [_message("user", fields.pop(name))]
    elif not any(fields.get(name) for name in ("prompt", "input", "contents")):
        raise InputError("the body has no messages, prompt or input")
    return Row(messages, fields, _length(length), body["model"] if isinstance(body.get("model"), str) else None)


def _own_limit(fields: Fields) -> Any:
    """The output limit, where an API keeps it inside another field."""
    inner = {
        name: value
        for key in _NESTED_SETTINGS
        if isinstance(fields.get(key), dict)
        for name, value in fields[key].items()
    }
    if {str(fields.get("n") or 1), str(inner.get("candidateCount") or 1)} != {"1"}:
        raise InputError("n must be 1, since several replies in one have no one latency")
    return inner.get("maxOutputTokens") or inner.get("maxTokens") or inner.get("num_predict")


def _opening(prompt: Any, *, recorded: bool) -> tuple[list[Fields], tuple[Turn, ...]]:
    """The messages of the first call. A recorded conversation is cut after the user's first words."""
    if not isinstance(prompt, list):
        return [_message("user", prompt)], ()
    if not recorded:
        messages = _checked(prompt)
        if len(messages) < 2 or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            return messages, ()
        reply = "".join(plain_text(part) or "" for part in parts_of(messages[-1]))  # a training example
        return messages[:-1], (Turn("", reply),)
    said = [pair for pair in map(_said, prompt) if pair[1].strip()]
    first = next((number for number, (role, _) in enumerate(said) if role == "user"), None)
    if first is None:
        return [], ()
    turns = tuple(
        Turn(text, after[1] if after[0] == "assistant" else None)
        for (role, text), after in itertools.pairwise([*said, ("", "")])
        if role == "user"
    )
    return [{"role": role, "content": text} for role, text in said[: first + 1]], turns


def _said(entry: Any) -> tuple[str, str]:
    if isinstance(entry, str):
        return "user", entry
    keys = {key_of(name): value for name, value in entry.items()} if isinstance(entry, dict) else {}
    role, text = keys.get("from", keys.get("role")), keys.get("value", keys.get("content"))
    if not isinstance(role, str) or not isinstance(text, str):
        raise InputError("each entry of a conversation needs texts under from and value, or role and content")
    return _ROLES.get(role.strip().lower(), role.strip().lower()), text


def _checked(messages: Any) -> list[Fields]:
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list that is not empty")
    messages = [
        {key.lower(): value for key, value in m.items()} if isinstance(m, dict) and "Role" in m else m for m in messages
    ]
    for number, message in enumerate(messages, 1):
        content = message.get("content") if isinstance(message, dict) else None
        parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
        if not (parts or isinstance(content, str) or (content is None and "tool_calls" in str(message))):
            raise InputError(f"message {number} needs content: a text, or a list of parts")
        if not isinstance(message.get("role"), str):
            raise InputError(f"message {number} has no role")
    roles = [message["role"].strip().lower() for message in messages]
    if odd := next((role for role in roles if not re.fullmatch("[a-z_]+", role)), None):
        raise InputError(f"{odd[:40]!r} is not a role, such as system, user or assistant")
    return [
        {"role": "", **message} | {"role": _ROLES.get(role, role)}
        for message, role in zip(messages, roles, strict=True)
    ]


def _message(role: str, content: Any) -> Fields:
    if role == "system" and isinstance(content, list):
        return _checked([{"role": role, "content": content}])[0]
    if not isinstance(content, str) or not content.strip():
        raise InputError(f"the {'prompt' if role == 'user' else role} must be a text that is not blank")
    return {"role": role, "content": content}


def _length(value: Any) -> int | None:
    if value is None:
        return None
    whole = re.sub(r"[.,]0{1,2}$", "", str(value).strip())
    whole = (
        re.sub(r"\D", "", whole)
        if re.fullmatch(r"[1-9]\d{0,2}([,.\s]\d{3})+", whole) and isinstance(value, str)
        else whole
    )
    if not (whole.isdecimal() and len(whole) < 9 and 1 <= int(whole) <= MOST_TOKENS):
        raise InputError(f"the output length is {str(value)[:40]!r}; expected plain digits, from 1 to {MOST_TOKENS:,}")
    return int(whole)


def _image(name: Any, folder: Path) -> Fields:
    """An address is passed on, and never fetched. A file is sent only if it really is an image."""
    if not isinstance(name, str):
        raise InputError("an image must be a file's name or a URL")
    url = name = name.strip()
    if not name.startswith(("data:", "http://", "https://", "gs://")):
        path = folder / name
        try:
            if not path.is_file() or path.stat().st_size > LARGEST_IMAGE:
                raise InputError(f"the image {path} is missing, or passes the limit of {LARGEST_IMAGE // 10**6} MB")
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the image {str(path)[:200]}: {getattr(error, 'strerror', error)}") from None
        if not (kind := next((kind for mark, kind in _IMAGE_TYPES.items() if data.startswith(mark)), None)):
            raise InputError(f"{path} is not a PNG, JPEG, GIF or WebP image")
        url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
