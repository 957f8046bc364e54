"""Keeps the keys that were configured for one server from being sent to another.

A file's key, headers and secret body fields belong to the file's URL. If a flag or a variant names another origin,
they are withheld, and the user is told.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from trilemma.config.schema import Layer, Overrides, Setting, get_field
from trilemma.jobs.extras import remove_secrets
from trilemma.loadgen.settings import EndpointSettings, RunSettings, TemplateSettings
from trilemma.net.url import Url
from trilemma.workload.settings import GoldenSetSettings, WorkloadSettings

R = TypeVar("R", bound=RunSettings)

_CREDENTIALS: list[Setting] = [EndpointSettings.api_key_env, EndpointSettings.headers]
_BODIES: list[Setting] = [EndpointSettings.body, TemplateSettings.request]


def withhold_file_secrets(file_layer: Layer, arguments: Layer, path: Path, notify: Callable[[str], None]) -> Layer:
    """Returns a file's values without the secrets that are for another server than the arguments name."""
    if _origins_differ(file_layer.get(GoldenSetSettings.judge), arguments.get(GoldenSetSettings.judge)):
        file_layer = file_layer.without(GoldenSetSettings.judge_key_env)
    if not _origins_differ(file_layer.get(EndpointSettings.url), arguments.get(EndpointSettings.url)):
        return file_layer
    withheld: list[str] = []
    file_layer = _without_secrets(file_layer, withheld)
    if withheld:
        names = ", ".join(dict.fromkeys(withheld))
        notify(f"The keys and headers in {path} are for another server, and are not sent to this one: {names}.")
    return file_layer


def apply_variant(settings: R, variant: Layer, key_origin: str | None, notify: Callable[[str], None]) -> R:
    """Returns the settings of one variant. The keys and headers that all variants share go only to `key_origin`."""
    settings = settings.without(RunSettings.variant_overrides)
    url = variant.get(EndpointSettings.url)
    if url and key_origin not in (None, url.origin):
        secret_settings = [*_CREDENTIALS, *_BODIES, WorkloadSettings.segment_overrides]
        withheld: list[str] = []
        harmless = _without_secrets(settings.as_layer(secret_settings), withheld)
        settings = replace(settings.without(*secret_settings).apply(harmless), default_key_variable=None)
        if withheld:
            names = ", ".join(dict.fromkeys(withheld))
            fix = "give its variant its own api-key-env, header or body"
            notify(f"The shared keys and headers are not sent to {url.origin} ({names}); {fix}.")
    settings = settings.apply(variant)
    settings.validate()
    return settings


def _origins_differ(first: Url | None, second: Url | None) -> bool:
    return first is not None and second is not None and first.origin != second.origin


def _without_secrets(layer: Layer, withheld: list[str]) -> Layer:
    """Removes the secrets of a layer, its segments and its variants, and adds their names to `withheld`."""
    withheld += [get_field(setting).name for setting in _CREDENTIALS if setting in layer]
    layer = layer.without(*_CREDENTIALS)

    if EndpointSettings.body in layer:
        fields = copy.deepcopy(layer.get(EndpointSettings.body) or ())
        withheld += _remove_secret_fields(list(fields))
        layer = layer.with_value(EndpointSettings.body, fields)

    template = copy.deepcopy(layer.get(TemplateSettings.request))
    if template:
        withheld += _remove_secret_fields(template.body)
        layer = layer.with_value(TemplateSettings.request, template)

    for setting in (RunSettings.variant_overrides, WorkloadSettings.segment_overrides):
        parts = layer.get(setting)
        if parts:
            layer = layer.with_value(setting, tuple(_part_without_secrets(part, withheld) for part in parts))
    return layer


def _part_without_secrets(part: Overrides, withheld: list[str]) -> Overrides:
    if EndpointSettings.url in part.layer:  # a variant's secrets are for its own URL
        return part
    return Overrides(part.name, _without_secrets(part.layer, withheld))


def _remove_secret_fields(body: object) -> list[str]:
    return [f"the body field {name[:60]}" for name in remove_secrets(body)]
