# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.model_capabilities import pool_output_traits as output_traits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.model_capabilities import pool_capabilities as capabilities_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import Capabilities as Capabilities  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import NO_FAMILY as NO_FAMILY  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import is_family as is_family  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import find_capabilities as look_up  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import OutputTraits as OutputTraits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'output_traits': ('trilemma.gateway.model_capabilities', 'pool_output_traits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'capabilities_of': ('trilemma.gateway.model_capabilities', 'pool_capabilities'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Capabilities': ('trilemma.protocols.translation.capabilities', 'Capabilities'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'NO_FAMILY': ('trilemma.protocols.translation.capabilities', 'NO_FAMILY'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_family': ('trilemma.protocols.translation.capabilities', 'is_family'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'look_up': ('trilemma.protocols.translation.capabilities', 'find_capabilities'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OutputTraits': ('trilemma.protocols.translation.capabilities', 'OutputTraits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
