"""TEMPORARY: the names of the typed settings, for code that still looks them up by string."""

from collections.abc import Collection

from trilemma.capacity.settings import DEPLOYMENT_FIELDS
from trilemma.config.values import Scope
from trilemma.jobs.settings import FIELDS
from trilemma.loadgen.settings import SERVER_FIELDS

BY_KEY = {key: field for key, field in FIELDS.items() if Scope.RUN in field.scopes}
POOL_OPTIONS = {key: field for key, field in FIELDS.items() if Scope.POOL in field.scopes}
TIER_OPTIONS = {key: field for key, field in FIELDS.items() if Scope.TIER in field.scopes}
SERVER_KEYS = [field.name for field in SERVER_FIELDS]
DEPLOYMENT_KEYS = [field.name for field in DEPLOYMENT_FIELDS]


def keys_of(*names: str, without: Collection[str] = ()) -> list[str]:
    return [key for key, field in BY_KEY.items() if (field.section in names or key in names) and key not in without]
