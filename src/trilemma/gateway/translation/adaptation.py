# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.translation.adaptation import Adaptation as Adaptation  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.adaptation import DROPPED_HEADER as DROPPED_HEADER  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.adaptation import UnsupportedError as UnsupportedError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.adaptation import expect as expect  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Adaptation': ('trilemma.protocols.translation.adaptation', 'Adaptation'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'DROPPED_HEADER': ('trilemma.protocols.translation.adaptation', 'DROPPED_HEADER'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UnsupportedError': ('trilemma.protocols.translation.adaptation', 'UnsupportedError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'expect': ('trilemma.protocols.translation.adaptation', 'expect'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
