# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.columns import SpanPricing as Pricing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.columns import INPUT as INPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.columns import OUTPUT as OUTPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.columns import CACHED as CACHED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.columns import REASONING as REASONING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Pricing': ('trilemma.traces.columns', 'SpanPricing'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'INPUT': ('trilemma.traces.columns', 'INPUT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUTPUT': ('trilemma.traces.columns', 'OUTPUT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHED': ('trilemma.traces.columns', 'CACHED'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'REASONING': ('trilemma.traces.columns', 'REASONING'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
