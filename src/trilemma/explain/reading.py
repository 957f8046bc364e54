# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.sources import TRACE_FILE_SUFFIXES as SUFFIXES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.sources import NoSpansError as NoSpansError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.sources import read_spans as read_spans  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SUFFIXES': ('trilemma.traces.sources', 'TRACE_FILE_SUFFIXES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'NoSpansError': ('trilemma.traces.sources', 'NoSpansError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_spans': ('trilemma.traces.sources', 'read_spans'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
