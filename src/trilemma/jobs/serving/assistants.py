"""[assistants.NAME] of a gateway's settings."""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trilemma import units
from trilemma.errors import InputError, suggestion
from trilemma.gateway.setup import ANY_MODEL, Pool, Sharing
from trilemma.jobs.option import parse_delay, parse_span
from trilemma.jobs.serving import stage_values as values
from trilemma.jobs.serving.plugins import plugin_of
from trilemma.jobs.serving.pools import parse_model
from trilemma.jobs.serving.sections import Section, given
from trilemma.jobs.values import count_within, one_of, parse_name, within
from trilemma.pipeline import settings as stages
from trilemma.pipeline.detectors import KINDS
from trilemma.pipeline.settings import Settings
from trilemma.quality.checks import test_for
from trilemma.records.record import Check

MOST_PARTS = 32
_PLACES = ("routing", "context", "cache", "guardrail")
_TAKEN = ("transport", "rules", "plugins", "search", "rerank", "synthesis", "check", "scoring", "admission")
_size = within(units.parse_bytes, 10**5, 10**12, "a size of 100kB or more")


def assistant_of(name: str, section: Section, pools: list[Pool], sharing: Sharing | None) -> Settings:
    served = _served_by(pools)
    parts = {own: section.section(own) for own in ("rules", *_PLACES, "escalation", "scoring") if own in section}
    section.allow("rules", *_PLACES, "escalation", "scoring")
    plugins = [plugin_of(own, inner) for own, inner in section.named("plugins")]
    is_any = name == ANY_MODEL
    settings = Settings(
        name=name,
        model=section.get("model", served) or (None if is_any else _own_name(name, section, pools)),
        sensitive_model=section.get("sensitive_model", served),
        system=section.get("system", str) or None,
        marks_prefixes=not is_any if (marks := section.switch("cache_markers")) is None else marks,
        rules=_rules(parts["rules"]) if "rules" in parts else None,
        context=_context(parts["context"], served) if "context" in parts else None,
        cache=_cache(parts["cache"], sharing) if "cache" in parts else None,
        guardrail=_guardrail(parts["guardrail"], served) if "guardrail" in parts else None,
        routing=_routing(parts.get("routing") or section.section("routing"), served)
        if "routing" in parts or not all(own.always_runs for own in plugins)
        else None,
        escalation=_checks(parts["escalation"], served, 10.0) if "escalation" in parts else None,
        scoring=_checks(parts["scoring"], served, 60.0) if "scoring" in parts else None,
        plugins=plugins,
        stages=[_own_stage(own, inner) for own, inner in section.named("stages")],
        **given(
            refusal=section.get("refusal", parse_name),
            embedder=values.model_in(section, "embedder"),
            is_serial=section.switch("serial"),
            lists_sources=section.switch("list_sources"),
            max_backlog_s=section.get("max_backlog", parse_span),
            scored_share=_sample(parts["scoring"]) if "scoring" in parts else None,
        ),
    )
    for own in (section, *parts.values()):
        own.done()
    _check(settings, section)
    return replace(settings, digest=_digest(settings, section, pools))


def notes_on(settings: Settings) -> Iterator[str]:
    """What its operator should know."""
    names = [own for own in ("rules", *_PLACES, "escalation", "scoring") if getattr(settings, own)]
    names += [own.name for own in settings.stages] + [own.name for own in settings.plugins]
    shown = [
        "semantic cache" if own == "cache" and settings.cache and settings.cache.semantic else own for own in names
    ]
    title = "Chat for any model" if settings.name == ANY_MODEL else f"Assistant {settings.name}"
    yield f"{title}: {', '.join(shown) or 'no stages'}{', one after another' * settings.is_serial}."
    if settings.cache and settings.cache.semantic and not settings.cache.calibration:
        yield "A semantic cache sometimes answers the wrong question; `trilemma calibrate` measures how often on yours."
    if settings.sensitive_model and (guardrail := settings.guardrail):
        is_blind = (guardrail.endpoint and not guardrail.is_trusted) or guardrail.model not in (
            None,
            settings.sensitive_model,
        )
        course = "refused" if guardrail.is_needed else "not checked by it"
        yield from [f"Its guardrail may not see sensitive requests, so those are {course}."] * bool(is_blind)


def _served_by(pools: list[Pool]) -> Callable[[str], str]:
    names = list(dict.fromkeys(name for pool in pools if "chat" in pool.backends[0].routes for name in pool.models))

    def parse(text: str) -> str:
        if parse_model(text) == ANY_MODEL or (text not in names and ANY_MODEL not in names):
            raise InputError(f"no pool serves {text[:80]!r} for chat; {suggestion(text, names)}")
        return text

    return parse


def _own_name(name: str, section: Section, pools: list[Pool]) -> str:
    if not any(name in pool.models for pool in pools):
        raise section.error("model", 'name the model that answers, as in model = "large"')
    return name


def _rules(section: Section) -> stages.Rules:
    patterns = {
        name: section.parsed("patterns", own, values.parse_pattern) for name, own in section.pairs("patterns").items()
    }
    kinds = {key: section.many(key, one_of(*KINDS, *patterns)) for key in ("redact", "sensitive", "block")}
    for name in patterns:
        if name in KINDS or not values.is_a_name(name):
            raise section.error("patterns", f"{name[:64]!r} must be a new name, of letters, digits or _.-")
        if not any(name in own for own in kinds.values()):
            raise section.error("patterns", f"{name} has no effect; list it in redact, sensitive or block")
    if not any(kinds.values()):
        raise section.error("redact", 'list some kinds here, in sensitive or in block, such as ["personal", "secret"]')
    deadline_s = section.get("deadline", parse_span) or 1.0
    return stages.Rules(patterns=patterns, deadline_s=deadline_s, is_needed=True, **kinds)


def _context(section: Section, served: Callable[[str], str]) -> stages.Context:
    budget = section.whole("history_tokens", count_within(0, 10**8))
    return stages.Context(
        rewriter=section.get("rewriter", served), **values.limits(section, 2.0), **given(history_tokens=budget)
    )


def _cache(section: Section, sharing: Sharing | None) -> stages.Cache:
    calibration, semantic, valkey = section.file("calibration"), section.switch("semantic"), None
    if calibration and semantic is None:
        raise section.error("calibration", "it is for a semantic cache; add semantic = true")
    if section.switch("shared"):
        if sharing is None:
            raise section.error("shared", 'it needs a store; add [valkey] with url = "valkey://10.0.0.5:6379"')
        valkey = stages.Valkey(**{name: getattr(sharing, name) for name in stages.Valkey.__struct_fields__})
    return stages.Cache(
        semantic=bool(semantic),
        calibration=calibration if semantic else None,
        valkey=valkey,
        deadline_s=section.get("deadline", parse_span) or 0.5,
        max_temperature=section.get("max_temperature", within(units.parse_number, 0, 100, "a number from 0")),
        **given(
            ttl_s=section.get("ttl", parse_span),
            stale_s=section.get("stale", parse_delay),
            max_entries=section.whole("max_entries", count_within(1, 10**6)),
            max_size=section.whole("max_size", _size),
        ),
    )


def _guardrail(section: Section, served: Callable[[str], str]) -> stages.Guardrail:
    topics = section.section("topics")
    examples = {name: topics.many(name, values.parse_example) for name in section.pairs("topics")}
    if stray := next((name for name, own in examples.items() if not own or not values.is_a_name(name)), None):
        raise topics.error(stray, "a topic has a name of letters, digits or _.-, and a list of example questions")
    guardrail = stages.Guardrail(
        topics=examples,
        classifier=values.model_in(section, "classifier"),
        labels=section.many("labels", parse_name),
        endpoint=values.service_in(section),
        is_trusted=bool(section.switch("trusted")),
        model=section.get("model", served),
        **values.limits(section, 2.0, is_needed=True),
        **given(
            similarity=section.get("similarity", values.parse_cosine),
            threshold=section.get("threshold", values.parse_cosine),
        ),
    )
    if not (examples or guardrail.classifier or guardrail.endpoint or guardrail.model):
        section.done()
        raise section.error("topics", "give topics, a classifier, a url or a model; patterns go in the section rules")
    return guardrail


def _routing(section: Section, served: Callable[[str], str]) -> stages.Routing:
    return stages.Routing(
        small=section.get("small", served),
        hard=section.get("hard", values.parse_pattern),
        router=section.file("router"),
        large_share=section.get("large_share", units.parse_share),
        picker=section.get("picker", served),
        **values.limits(section, 2.0),
    )


def _checks(section: Section, served: Callable[[str], str], deadline_s: float) -> stages.Checks:
    row: dict[str, Any] = given(**{key: section.raw(key) for key in ("contains", "regex", "schema")})
    for key, expected in row.items():
        try:
            test_for(Check(key), expected)
        except InputError as error:
            raise section.error(key, str(error)) from None
    rubric, judge = section.get("rubric", values.parse_example), section.get("judge", served)
    if bool(rubric) != bool(judge):
        raise section.error(
            "judge" if rubric else "rubric", "a judge is a model, and a rubric tells it what is right; give both"
        )
    return stages.Checks(
        row=row | given(rubric=rubric),
        judge=judge,
        avoid=section.get("avoid", values.parse_pattern),
        cites=bool(section.switch("cites")),
        scorer=values.function_in(section, "scorer"),
        deadline_s=section.get("deadline", parse_span) or deadline_s,
    )


def _sample(section: Section) -> float:
    return 0.05 if (share := section.get("sample", units.parse_share)) is None else share


def _own_stage(name: str, section: Section) -> stages.OwnStage:
    function, place = (
        values.function_in(section, "function"),
        section.get("path", one_of(*_PLACES)) or (name if name in _PLACES else None),
    )
    limits = values.limits(section, 2.0, is_needed=place == "guardrail")
    section.done()
    if function is None:
        raise section.error("function", 'it is needed, as in "stages.py:check"')
    if place is None:
        raise section.error("path", f"it is needed: one of {', '.join(_PLACES)}")
    return stages.OwnStage(name=name, function=function, place=place, **limits)  # type: ignore[arg-type]


def _check(settings: Settings, section: Section) -> None:
    routing, scoring = settings.routing or stages.Routing(deadline_s=0), settings.scoring
    names = [*_TAKEN, *(own for own in _PLACES if getattr(settings, own))]
    for key, parts in (("stages", settings.stages), ("plugins", settings.plugins)):
        if len(parts) > MOST_PARTS:
            raise section.error(key, f"expected at most {MOST_PARTS}")
        for own in parts:
            if own.name in names or (key == "plugins" and own.name in _PLACES):
                raise section.error(f"{key}.{own.name}", "another stage has this name; choose another")
            names.append(own.name)
    decides = routing.hard or routing.router or routing.picker or any(own.place == "routing" for own in settings.stages)
    described = next((own.name for own in settings.plugins if own.description), None)
    marks = bool(settings.rules and settings.rules.sensitive)
    for is_wrong, key, cause in (
        (
            marks and not settings.sensitive_model,
            "sensitive_model",
            "rules mark text as sensitive, so name the model that may see it",
        ),
        (
            settings.sensitive_model and not marks,
            "rules.sensitive",
            "nothing would go to sensitive_model; list the kinds that should",
        ),
        (
            routing.small and not (decides or settings.escalation),
            "routing.small",
            "say what is too hard for it, with hard, router, picker or an escalation",
        ),
        (
            not routing.small and (routing.hard or routing.router or settings.escalation),
            "routing.small",
            "name the small model, for easy questions",
        ),
        (
            routing.large_share is not None and not routing.router,
            "routing.large_share",
            "it needs a router, from `trilemma router`",
        ),
        (
            described and not routing.picker,
            f"plugins.{described}.description",
            "it is for a model to read; name one as routing.picker",
        ),
        (
            scoring and not (scoring.row or scoring.avoid or scoring.cites or scoring.scorer),
            "scoring",
            "give contains, regex, schema, avoid, cites, a scorer or a judge",
        ),
    ):
        if is_wrong:
            raise section.error(key, cause)


def _digest(settings: Settings, section: Section, pools: list[Pool]) -> str:
    """The same on every machine with these settings, files and models, so that they can share answers."""
    functions = [own.function for own in settings.plugins] + [own.function for own in settings.stages]
    functions += [own.scorer for own in (settings.escalation, settings.scoring) if own]
    files = [own.rpartition(":")[0] for own in functions if own and re.search(r"\.py:\w+$", own)]
    files += filter(None, (settings.cache and settings.cache.calibration, settings.routing and settings.routing.router))  # type: ignore[arg-type]
    used = sorted(
        repr((sorted(pool.models.items()), pool.body, pool.drop))
        for pool in pools
        if not settings.model or pool.models.keys() & {*settings.models, ANY_MODEL}
    )
    digest = hashlib.sha256(repr((settings.name, section.written, sorted(set(used)))).encode())
    for file in files:
        digest.update(values.digest_of_file(Path(file)))
    return digest.hexdigest()
