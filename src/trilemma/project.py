"""trilemma.toml, the one file of settings that all commands share, and how flags or keywords are laid over it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from trilemma.analysis.settings import AnalysisSettings, SloSettings
from trilemma.capacity.settings import CapacitySettings
from trilemma.config.loading import VERSION, LayerReader, NamedOverrides, read_toml
from trilemma.config.schema import Layer, SettingField, select_fields
from trilemma.config.values import Scope
from trilemma.loadgen.credentials import withhold_file_secrets
from trilemma.loadgen.settings import EndpointSettings
from trilemma.sweeps.settings import SweepSettings
from trilemma.traces.settings import ExplainSettings
from trilemma.workload.settings import TrafficSettings

A = TypeVar("A", bound=AnalysisSettings)

DEFAULT_PATH = Path("trilemma.toml")
PROJECT_FIELDS = select_fields(SloSettings, EndpointSettings, CapacitySettings, SweepSettings, ExplainSettings)

_TEMPLATE_HEADER = f"""\
# Settings for `trilemma bench`, `sweep`, `compare`, `predict`, `size`, `frontier` and `explain`.
# A flag overrides the setting here.
version = {VERSION}
"""
_TEMPLATE_FOOTER = """
## Segments split the traffic, and each gets its own verdict. A segment may set its share, model, body, targets,
## prompts and lengths, anything under [tasks], and prices such as price_input.
# [segments.chat]
# share = "70%"
# [segments.rag]
# share = "30%"
# input_tokens = "1500..3000"
# targets = ["ttft.p95<3s"]

## `trilemma compare` runs variants in turn. A variant may set its prompts, and all of [endpoint], [prices] and [bill].
# [variants.current]
# [variants.smaller]
# model = "my-smaller-model"

## A deployment's pools take the place of the one fleet. A pool of replicas may set all of [fleet] and [autoscale].
# [pools.gpu]
# [pools.spill]
# kind = "serverless"
# cold_start = "20s"
# price_input = 0.2
# price_output = 0.6

## A tier is a service that a request passes before the model.
# [tiers.vector-store]
# time = "20ms..60ms"
# capacity = "200/s"
"""


def load_settings(
    settings_type: type[A],
    arguments: Layer,
    config: Path | None = None,
    notify: Callable[[str], None] = print,
    *,
    ignored: Collection[SettingField] = (),
) -> A:
    """Returns validated settings: the arguments over the file over the defaults.

    `ignored` are the settings of the file that this command does not use.
    """
    settings = settings_type()
    if config:
        file_layer = read_project_file(config).without(*ignored)
        settings = settings.apply(withhold_file_secrets(file_layer, arguments, config, notify))
    settings = settings.apply(arguments)
    settings.validate()
    return settings.with_all_targets()


def read_project_file(path: Path) -> Layer:
    """Reads a trilemma.toml. Every value in it must be valid, also those that only other commands use."""
    document, source = read_toml(path)
    return LayerReader(PROJECT_FIELDS).read_table(document, source)


def read_keywords(keywords: Mapping[str, object], allowed: Sequence[SettingField] = PROJECT_FIELDS) -> Layer:
    """Reads the keywords of a Python call."""
    return LayerReader(PROJECT_FIELDS).read_keywords(keywords, allowed)


def render_project_template() -> str:
    """Returns the commented trilemma.toml that `trilemma init` writes."""
    from trilemma.config.loading import render_template

    fields = [field for field in PROJECT_FIELDS if Scope.RUN in field.scopes]
    fields = [field for field in fields if not isinstance(field.option.type, NamedOverrides)]
    active = select_fields(SloSettings.targets, EndpointSettings.url, TrafficSettings.rate)
    return _TEMPLATE_HEADER + render_template(fields, active) + _TEMPLATE_FOOTER
