# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.manifest import EXECUTOR_FACTS as EXECUTOR  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import NOT_DISCLOSED as NOT_DISCLOSED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import merge_facts as combined  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import require_disclosure as refuse_gaps  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import parse_stated_facts as stated  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'EXECUTOR': ('trilemma.records.manifest', 'EXECUTOR_FACTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'NOT_DISCLOSED': ('trilemma.records.manifest', 'NOT_DISCLOSED'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'combined': ('trilemma.records.manifest', 'merge_facts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'refuse_gaps': ('trilemma.records.manifest', 'require_disclosure'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'stated': ('trilemma.records.manifest', 'parse_stated_facts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
