# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.sweeps.rate_search import MaxRate as MaxRate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.rate_search import log_excess as excess  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.rate_search import RateSearch as RateSearch  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'MaxRate': ('trilemma.sweeps.rate_search', 'MaxRate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'excess': ('trilemma.sweeps.rate_search', 'log_excess'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RateSearch': ('trilemma.sweeps.rate_search', 'RateSearch'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
