# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.columns import EFFECT_AMOUNTS as AMOUNTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import OUTCOME_CODES as OUTCOMES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import STAGE_PREFIX as STAGE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import STAGE_START_PREFIX as STAGE_START  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import EFFECT_TECHNIQUES as TECHNIQUES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import MODEL_CALLS_PREFIX as CALLED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'AMOUNTS': ('trilemma.records.columns', 'EFFECT_AMOUNTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUTCOMES': ('trilemma.records.columns', 'OUTCOME_CODES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STAGE': ('trilemma.records.columns', 'STAGE_PREFIX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STAGE_START': ('trilemma.records.columns', 'STAGE_START_PREFIX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TECHNIQUES': ('trilemma.records.columns', 'EFFECT_TECHNIQUES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CALLED': ('trilemma.records.columns', 'MODEL_CALLS_PREFIX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
