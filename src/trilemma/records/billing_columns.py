# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.columns import BILLING_COLUMN as BILLING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import STATED_USD_COLUMN as STATED_USD  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.columns import UNPRICED_COLUMN as UNPRICED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'BILLING': ('trilemma.records.columns', 'BILLING_COLUMN'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STATED_USD': ('trilemma.records.columns', 'STATED_USD_COLUMN'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UNPRICED': ('trilemma.records.columns', 'UNPRICED_COLUMN'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
