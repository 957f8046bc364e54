# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.pricing.monthly import MonthModel as Month  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import per_request_charges as per_request_charges  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import HOURS_PER_MONTH as HOURS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Month': ('trilemma.pricing.monthly', 'MonthModel'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'per_request_charges': ('trilemma.pricing.monthly', 'per_request_charges'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'HOURS': ('trilemma.pricing.monthly', 'HOURS_PER_MONTH'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
