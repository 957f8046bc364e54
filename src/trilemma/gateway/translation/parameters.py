# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.translation.requests import LIMIT_FIELDS as LIMIT_FIELDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.requests import MAX_GATEWAY_STOPS as MAX_GATEWAY_STOPS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.requests import MAX_STOP_LENGTH as MAX_STOP_LENGTH  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'LIMIT_FIELDS': ('trilemma.protocols.translation.requests', 'LIMIT_FIELDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MAX_GATEWAY_STOPS': ('trilemma.protocols.translation.requests', 'MAX_GATEWAY_STOPS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MAX_STOP_LENGTH': ('trilemma.protocols.translation.requests', 'MAX_STOP_LENGTH'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
