"""A gateway's settings, from its TOML file and its flags."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from trilemma import units
from trilemma.config.loading import read_toml
from trilemma.config.values import whole_seconds
from trilemma.errors import InputError, suggestion
from trilemma.gateway.setup import (
    ANY_MODEL,
    NOBODY,
    Bounds,
    Loaded,
    Model,
    Pool,
    Recording,
    Server,
    Setup,
    Sharing,
    Tracing,
)
from trilemma.jobs.option import parse_delay, parse_span
from trilemma.jobs.serving.access import headers_of
from trilemma.jobs.serving.assistants import assistant_of
from trilemma.jobs.serving.capacity import with_admission
from trilemma.jobs.serving.latency_limits import with_latency_limits
from trilemma.jobs.serving.pools import parse_model, pool_of
from trilemma.jobs.serving.sections import Section, given
from trilemma.jobs.serving.tenants import anyone, check_tenant, own_targets, tenant_of
from trilemma.jobs.serving.terms import parse_variable
from trilemma.jobs.values import count_within, one_of, parse_name, within
from trilemma.judge.targets import Target, check_segments
from trilemma.net.url import Url
from trilemma.pipeline.settings import Settings as Assistant
from trilemma.policy.ladder import Degradation, Relief
from trilemma.policy.settings import parse_ladder, parse_unbounded_share

VERSION, EACH = 1, "?"
_size = within(units.parse_bytes, 1000, 10**11, "a size from 1kB to 100GB")


class Flag(NamedTuple):
    name: str
    value: Any


def read_section(file: Path | None, flags: Mapping[str, Flag]) -> Section:
    """`flags` stand in for the keys that they are filed under."""
    if file and not file.exists():
        raise InputError(f"{file} does not exist; `trilemma init --gateway` writes one, or give --upstream URL")
    document = read_toml(file)[0] if file else {}
    if type(version := document.pop("version", VERSION)) is not int or not 1 <= version <= VERSION:
        raise InputError(f"{file}: this Trilemma reads version = {VERSION}; mend the version, or upgrade Trilemma")
    if {"endpoint", "traffic"} & set(document):
        raise InputError(f"{file} holds the settings of a load test; `trilemma init --gateway` writes a gateway's")
    for dotted, flag in flags.items():
        _put(document, dotted.split("."), flag.value)
    return Section(document, file, {dotted: flag.name for dotted, flag in flags.items()})


def _put(table: Any, keys: list[str], value: Any) -> None:
    """The key EACH stands for every section that is there."""
    if not isinstance(table, dict):
        return
    if not keys[1:]:
        table[keys[0]] = value
    for inner in () if not keys[1:] else table.values() if keys[0] == EACH else [table.setdefault(keys[0], {})]:
        _put(inner, keys[1:], value)


def keys_file(server: Section) -> str | None:
    return server.file("keys", "gateway-keys.json")


def load(file: Path | None, flags: Mapping[str, Flag]) -> Loaded:
    root = read_section(file, flags)
    server, admission, records = root.section("server"), root.section("admission"), root.section("records")
    pool_sections, tenant_sections = dict(root.named("pools")), dict(root.named("tenants"))
    others = {name: root.section(name) for name in ("ladder", "tracing", "valkey")}
    targets, model_sections = root.many("targets", Target.parse), dict(root.named("models", any_name=True))
    assistant_sections = dict(root.named("assistants", any_name=True))
    root.done()
    if not pool_sections:
        raise InputError(f'{file} names no back end; add [pools.main] with url = "http://localhost:8000"')
    made = {name: pool_of(name, own, None if file else "TRILEMMA_API_KEY") for name, own in pool_sections.items()}
    pools = [pool for pool, _ in made.values()]
    _check_models_are_stated(pools, pool_sections)
    models = {name: _model(name, own, pools) for name, own in model_sections.items()}
    sharing = _sharing(others["valkey"])
    assistants = {
        root.parsed("assistants", name, parse_model): assistant_of(name, own, pools, sharing)
        for name, own in assistant_sections.items()
    }
    targets += [target for name, own in tenant_sections.items() for target in own_targets(name, own)]
    pools = with_admission(pools, pool_sections, targets)
    max_wait_s = admission.get("max_wait", parse_delay)
    tenants = {name: tenant_of(name, own, targets, max_wait_s) for name, own in tenant_sections.items()}
    for name, tenant in tenants.items():
        check_tenant(tenant, tenant_sections[name], pools, models, assistants)
    recording = _recording(records)
    setup = Setup(
        pools=pools,
        tenants=with_latency_limits(tenants or {NOBODY: anyone(targets, max_wait_s)}, targets, assistants),
        models=models,
        assistants=assistants,
        targets=[target.full_text for target in targets],
        server=_server(server, keeps_budgets=file is not None),
        bounds=_bounds(server),
        origins=server.many("origins", _parse_origin),
        keys=keys_file(server) if file else None,
        is_private=bool(server.switch("private")),
        degradation=_degradation(others["ladder"], pools, models, list(assistants.values())),
        recording=recording,
        tracing=_tracing(others["tracing"], records=recording is not None),
        sharing=sharing,
        **given(
            queue_size=admission.whole("queue_size", count_within(0, 10**6)),
            attempts=admission.whole("attempts", count_within(1, 100)),
            assumed_output=admission.whole("assumed_output", count_within(1, 10**7)),
        ),
    )
    if not server.switch("allow_open") and not setup.needs_keys and not setup.server.is_loopback:
        raise server.error(
            "host", "beyond loopback anyone could use it; add [tenants.NAME] and make keys, or give --allow-open"
        )
    for pool in pools:
        if any(_is_its_own(own.url, setup.server) for own in pool.backends):
            raise pool_sections[pool.name].error("url", "that is the gateway's own address; give it another --port")
    for section in (server, admission, records, *others.values()):
        section.done()
    try:
        check_segments(targets, setup.model_names, tenants)
    except InputError as error:
        raise root.error(
            "targets", str(error).replace("segment", "model").replace("this run", "this gateway")
        ) from None
    _try_out(assistants.values(), file, keeps_models=setup.server.workers == 1)
    return Loaded(setup, {name: access for name, (_, access) in made.items()})


def _is_its_own(url: Url, server: Server) -> bool:
    host, its_own = (own.replace("localhost", "127.0.0.1") for own in (url.host, server.host))
    return url.port == server.port and (host == its_own or (url.is_loopback and its_own in ("0.0.0.0", "::")))


def _try_out(assistants: Iterable[Assistant], file: Path | None, *, keeps_models: bool) -> None:
    """So that a missing model, index or function is found before any worker is told of it."""
    for settings in assistants:
        from trilemma.pipeline.assistant import built

        try:
            built(settings)
        except InputError as error:
            raise InputError(f"{file}: {error}" if file else str(error).partition(": ")[2]) from None
    if not keeps_models and (models := sys.modules.get("trilemma.assistant.models")):
        models.unload_models()


def _check_models_are_stated(pools: list[Pool], sections: Mapping[str, Section]) -> None:
    silent = [pool.name for pool in pools if "models" not in sections[pool.name] and ANY_MODEL in pool.models]
    if silent and any(set(pool.models) - {ANY_MODEL} for pool in pools):
        fix = 'list them, or write ["*"] for every name that no pool lists'
        raise sections[silent[0]].error("models", f"another pool has models, so this one needs them too; {fix}")


def _model(name: str, section: Section, pools: list[Pool]) -> Model:
    names = list(dict.fromkeys(own for pool in pools for own in pool.models))
    model = Model(smaller=section.get("smaller", parse_model), short_prompt=section.get("short_prompt", str) or None)
    for key, own in (("", name), ("smaller", model.smaller)):
        if own is not None and own not in names and ANY_MODEL not in names:
            raise InputError(f"{section.place(key).rstrip('.')}: no pool serves {own[:80]!r}; {suggestion(own, names)}")
    if model.smaller == name:
        raise section.error("smaller", "it must be another model")
    section.done()
    return model


def _server(section: Section, *, keeps_budgets: bool) -> Server:
    if "tls_key" in section and "tls_cert" not in section:
        raise section.error("tls_key", "it needs tls_cert too")
    return Server(
        tls_cert=section.file("tls_cert"),
        tls_key=section.file("tls_key"),
        budgets=section.file("budgets", "gateway-budgets.jsonl") if keeps_budgets else None,
        **given(
            host=section.get("host", parse_name),
            port=section.whole("port", count_within(0, 65535)),
            workers=section.whole("workers", count_within(1, 256)),
        ),
    )


def _bounds(section: Section) -> Bounds:
    sizes = {name: section.whole(name, _size) for name in ("max_body", "max_buffered", "max_reply")}
    spans = {
        f"{name}_s": section.get(name, parse_span)
        for name in ("read_timeout", "write_timeout", "idle_timeout", "timeout")
    }
    delays = {f"{name}_s": section.get(name, parse_delay) for name in ("drain", "drain_delay")}
    bounds = Bounds(
        **given(max_connections=section.whole("max_connections", count_within(1, 10**6)), **sizes, **spans, **delays)
    )
    if bounds.max_body > bounds.max_buffered:
        raise section.error("max_body", "it is above max_buffered")
    return bounds


def _parse_origin(text: str) -> str:
    return text if text == "*" else Url.parse(text).origin


def _degradation(
    section: Section, pools: list[Pool], models: Mapping[str, Model], assistants: list[Assistant]
) -> Degradation:
    # A simulation must be told what share has a cached answer, and here the cache knows.
    steps = (
        own + " 100%" * (own.strip().replace("_", "-") == Relief.CACHED_ANSWERS) for own in section.many("steps", str)
    )
    rungs = section.parsed("steps", ",".join(steps), parse_ladder)
    reranks = any(assistant.reranks for assistant in assistants)
    if Relief.NO_RERANKING in dict(rungs) and not reranks:
        raise section.error("steps", "no-reranking needs an assistant with a plugin that reranks")
    if Relief.CACHED_ANSWERS in dict(rungs) and not any(own.cache for own in assistants):
        raise section.error("steps", "cached-answers needs an assistant with a cache")
    if rungs and not any(pool.slots or pool.adapts for pool in pools):
        raise section.error(
            "steps", "a ladder follows how full the slots are; give a target on latency, or a pool slots"
        )
    if Relief.SMALLER_MODEL in dict(rungs) and not any(model.smaller for model in models.values()):
        raise section.error("steps", 'smaller-model needs one; under [models.NAME], write smaller = "OTHER"')
    marks = {name: section.get(name, parse_unbounded_share) for name in ("high", "low")}
    times = {f"{name}_s": section.get(name, whole_seconds(0, 3600).parse) for name in ("climb", "calm")}
    if (degradation := Degradation(rungs=rungs, **given(**marks, **times))).low >= degradation.high:
        raise section.error("low", "it must be below high")
    return degradation


def _recording(section: Section) -> Recording | None:
    recording = Recording(
        folder=section.file("folder", "runs/gateway") or "",
        keep_s=section.get("keep", within(units.parse_seconds, 1, 1e9, "a time of 1s or more, such as 30d")),
        **given(rotate_s=section.get("rotate", whole_seconds(1, 31 * 86_400).parse)),
    )
    return None if section.switch("enabled") is False else recording


def _tracing(section: Section, *, records: bool) -> Tracing | None:
    url, record = section.get("url", Url.parse), bool(section.switch("record"))
    more = given(sample=section.get("sample", units.parse_share), service=section.get("service", parse_name))
    headers = headers_of(section)
    if record and not records:
        raise section.error("record", "spans are kept beside the records, and those are turned off")
    if not (url or record):
        return None
    address = url.origin + (url.target if url.path.strip("/") else "/v1/traces") if url else None
    return Tracing(url=address, headers=headers, record=record, **more)


def _sharing(section: Section) -> Sharing | None:
    if not section:
        return None
    if (url := section.get("url", _parse_store)) is None:
        raise section.error("url", 'it is needed, as in "valkey://10.0.0.5:6379"')
    return Sharing(
        url=url,
        ca=section.file("ca"),
        password=section.get("password_env", parse_variable),
        **given(
            prefix=section.get("prefix", parse_name),
            timeout_s=section.get("timeout", parse_span),
            gateways=section.whole("gateways", count_within(1, 10_000)),
            when_down=section.get("when_down", one_of("share", "refuse")),
        ),
    )


def _parse_store(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_sound = parts.port != 0 and not parts.query and (parts.path.strip("/") or "0").isdigit()
    except ValueError:
        raise InputError("its host or port is not valid") from None
    if parts.password:
        raise InputError("keep the password out of this file, and name its variable with password_env")
    if parts.scheme not in ("valkey", "valkeys", "redis", "rediss") or not parts.hostname or not is_sound:
        raise InputError('expected one like "valkey://10.0.0.5:6379/0", or valkeys:// for TLS')
    return text
