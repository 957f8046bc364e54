# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.jsonl import Timeline as Timeline  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.jsonl import TIMELINE_FILE as TIMELINE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.jsonl import append_readings as append_readings  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Timeline': ('trilemma.records.jsonl', 'Timeline'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TIMELINE': ('trilemma.records.jsonl', 'TIMELINE_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'append_readings': ('trilemma.records.jsonl', 'append_readings'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
