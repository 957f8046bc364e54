"""[assistants.NAME.plugins.NAME] of a gateway's settings."""

import json
import re
import shutil

from trilemma.errors import InputError
from trilemma.jobs.extras import fill_header
from trilemma.jobs.option import parse_span
from trilemma.jobs.serving import stage_values as values
from trilemma.jobs.serving.sections import Section, given
from trilemma.jobs.values import count_within, parse_name
from trilemma.pipeline.models.names import RERANKER
from trilemma.pipeline.settings import Mcp, Plugin, Retrieval

_PLACEHOLDERS = ("question", "tenant", "user", "groups")


def plugin_of(name: str, section: Section) -> Plugin:
    function, service, retrieval = (
        values.function_in(section, "function"),
        values.service_in(section),
        _retrieval(section),
    )
    command, tool = section.many("command", str), section.get("tool", parse_name)
    is_cacheable = section.switch("cacheable")
    plugin = Plugin(
        name=name,
        function=function,
        service=service,
        retrieval=retrieval,
        mcp=_mcp(section, tool, command) if tool else None,
        pattern=section.get("pattern", values.parse_pattern),
        examples=section.many("examples", values.parse_example),
        description=section.get("description", values.parse_example),
        is_trusted=bool(retrieval or function) if (trusted := section.switch("trusted")) is None else trusted,
        is_cacheable=bool(retrieval) if is_cacheable is None else is_cacheable,
        is_redacted=section.switch("redact") is not False,
        **values.limits(section, 5.0),
        **given(
            similarity=section.get("similarity", values.parse_cosine),
            max_tokens=section.whole("max_tokens", count_within(1, 10**6)),
        ),
    )
    if command and not tool:
        raise section.error("tool", "name the MCP server's tool to call")
    section.done()
    if sum(map(bool, (function, service, retrieval, command))) != 1:
        raise InputError(f"{section.place('').rstrip('.')}: give one of index, function, url and command")
    if tool and not (command or service):
        raise section.error("tool", "it is for an MCP server, which has a url or a command")
    if retrieval and retrieval.reranker and retrieval.rerank_s >= plugin.deadline_s:
        raise section.error("rerank_budget", "it must be below the plugin's deadline")
    return plugin


def _retrieval(section: Section) -> Retrieval | None:
    if (index := section.file("index")) is None:
        return None
    reranker, reranks = values.model_in(section, "reranker"), section.switch("rerank")
    return Retrieval(
        index=index,
        reranker=None if reranks is False else reranker or RERANKER,
        rerank_depth=section.whole("rerank_depth", count_within(2, 200)),
        **given(
            passages=section.whole("passages", count_within(1, 20)), rerank_s=section.get("rerank_budget", parse_span)
        ),
    )


def _mcp(section: Section, tool: str, command: list[str]) -> Mcp:
    arguments = section.pairs("arguments") if "arguments" in section else {"query": "{{question}}"}
    section.allow("arguments")
    try:
        names = re.findall(r"\{\{(\w*)\}\}", json.dumps(arguments))
    except TypeError:
        raise section.error("arguments", "write a date or a time as a text, in quotes") from None
    if stray := next((own for own in names if own not in _PLACEHOLDERS), None):
        raise section.error("arguments", f"{stray[:60]} is no placeholder; use {', '.join(_PLACEHOLDERS)}")
    folder = section.folder.absolute()
    if command and not shutil.which(str(folder / command[0]) if "/" in command[0] else command[0]):
        raise section.error(
            "command", f'{command[0][:80]!r} is no program here; give a list, as in ["python", "server.py"]'
        )
    environment = {
        name: section.parsed("env", own, lambda text: fill_header("", text))
        for name, own in section.pairs("env").items()
    }
    return Mcp(tool=tool, arguments=arguments, command=command, environment=environment, folder=str(folder))
