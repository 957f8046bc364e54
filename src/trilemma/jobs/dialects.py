"""From settings to what each request's body is made of, checked before anything is sent."""

from dataclasses import replace
from typing import Any

from trilemma.errors import InputError
from trilemma.jobs.address import Address
from trilemma.jobs.settings import Settings
from trilemma.protocols.apis import APIS, PROMPT_PLACEHOLDERS, Dialect, ReplyPaths, find_placeholders
from trilemma.protocols.request import Fields, ModelRequest, merge_fields
from trilemma.workload.traffic import Segment, Traffic

_PROMPT_FIELDS = ("messages", "prompt", "input", "contents")


def dialect_of(settings: Settings, address: Address, model: str, *, stream: bool) -> Dialect:
    api = APIS[address.api]
    renamed = address.api == "chat" and (address.provider == "openai" or address.azure)
    length_field = settings["length_field"] or ("max_completion_tokens" if renamed else api.length_field)
    paths = None
    if address.api == "template":
        paths = ReplyPaths(*(settings[f"reply_{name}"] for name in ReplyPaths.__struct_fields__))
    return Dialect(
        api=address.api,
        model=model,
        stream=stream,
        length_field=length_field,
        extra=_extra_fields(settings, address.api, length_field),
        template=settings["request_template"],
        paths=paths,
    )


def sends_length(dialect: Dialect) -> bool:
    if dialect.length_field:
        return _at(dialect.extra, dialect.length_field) is not None
    return "max_tokens" in find_placeholders(dialect.template)


def check_segment(segment: Segment, dialect: Dialect, settings: Settings) -> None:
    """That the API can carry this traffic, down to each of the user's prompts."""
    used = set(find_placeholders(dialect.template))
    if segment.batch_size and dialect.api != "embeddings" and "prompts" not in used:
        raise InputError(f"{settings.place('batch_size')} needs --api embeddings, or {{{{prompts}}}} in a template")
    if dialect.paths and segment.prompts and not used & set(PROMPT_PLACEHOLDERS):
        raise InputError(
            f"{settings.place('request_template')} has no {{{{prompt}}}}, so your prompts would not be sent"
        )
    if settings["max_spend"] and segment.generates and not sends_length(dialect):
        what = f"{dialect.length_field} cannot be taken out" if dialect.length_field else "use {{max_tokens}}"
        raise InputError(f"--max-spend needs a length limit, so {what}")
    if segment.prompts is None:
        return
    for prompt in (prompt for prompt in segment.prompts.prompts if not prompt.is_plain or prompt.api):
        messages, fields = prompt.parts()
        try:
            portable = prompt.api != "embeddings" and not prompt.has_media and set(fields) <= {"temperature", "top_p"}
            if prompt.api not in (None, dialect.api.replace("websocket", "chat")) and not portable:
                raise InputError(f"this row was written for another API; give --api {prompt.api}")
            if not messages and APIS[dialect.api].prompt_field not in fields:
                raise InputError(f"this row is in the form of another API than {dialect.api}; check --api")
            if len(messages) > 1 and not dialect.sends_history:
                raise InputError("it has several messages, and the template has no {{messages}} or {{history}}")
            dialect.body(ModelRequest(messages, 1, fields))
        except InputError as error:
            raise segment.prompts.error(prompt.line, error) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"its images, tools or format are not in OpenAI's form ({type(error).__name__}: {error})"
            raise segment.prompts.error(prompt.line, cause[:300]) from None


def with_least_output(traffic: Traffic, least: int, notes: list[str]) -> Traffic:
    """The traffic with no limit on output under `least`. If it may have had one, a note says so."""
    if least <= 1:
        return traffic
    if traffic.trace or any(_may_ask_for_less(segment, least) for segment in traffic.segments):
        notes.append(f"This API refuses a limit on output under {least} tokens, so any lower one is raised to {least}.")
    return replace(traffic, segments=[replace(segment, least_output=least) for segment in traffic.segments])


def _may_ask_for_less(segment: Segment, least: int) -> bool:
    if segment.output_tokens:
        return segment.output_tokens.low < least
    prompts = segment.prompts.prompts if segment.prompts else []
    return any(prompt.later_turns or (prompt.output_tokens or least) < least for prompt in prompts)


def _extra_fields(settings: Settings, api: str, length_field: str | None) -> Fields:
    fields: Fields = {"ignore_eos": True} if settings["ignore_eos"] else {}
    for more in settings["body"]:
        nulls = {name: None for name, value in more.items() if value is None}
        fields = merge_fields(fields, more) | nulls
    if api == "template":
        return fields
    reserved = {"model": "--model", "stream": "--no-stream", **dict.fromkeys(_PROMPT_FIELDS, "--prompts")}
    reserved |= dict.fromkeys(filter(None, ("max_tokens", "max_completion_tokens", length_field)), "--output-tokens")
    for name, flag in reserved.items():
        if (value := _at(fields, name)) is not ... and (value is not None or name in ("stream", *_PROMPT_FIELDS)):
            raise InputError(f"{settings.place('body')}: {name} is set by {flag}; use that instead")
    for name in ("n", "generationConfig.candidateCount"):
        if _at(fields, name) not in (..., None, 1):
            raise InputError(f"{settings.place('body')}: {name} must be 1, since several replies have no one latency")
    return fields


def _at(fields: Any, dotted: str) -> Any:
    """`...` where there is no such field."""
    for name in dotted.split("."):
        fields = fields.get(name, ...) if isinstance(fields, dict) else ...
    return fields
