# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.proxy.attempt import TranslatingRelay as Translated  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.attempt import VerbatimRelay as Verbatim  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.attempt import Relay as Relay  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Translated': ('trilemma.gateway.proxy.attempt', 'TranslatingRelay'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Verbatim': ('trilemma.gateway.proxy.attempt', 'VerbatimRelay'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Relay': ('trilemma.gateway.proxy.attempt', 'Relay'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
