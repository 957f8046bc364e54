"""TEMPORARY: use `trilemma.project.read_keywords`."""

from collections.abc import Collection, Mapping
from typing import Any

from trilemma.config.schema import Layer
from trilemma.jobs.settings import FIELDS
from trilemma.project import read_keywords


def entries_of(keywords: Mapping[str, Any], known: Collection[str]) -> Layer:
    return read_keywords(keywords, [FIELDS[key] for key in known])
