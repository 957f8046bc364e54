# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.translation.requests import translate_chat as adapted_chat  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.requests import UNKNOWN_MODEL_OUTPUT as UNKNOWN_MODEL_OUTPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'adapted_chat': ('trilemma.protocols.translation.requests', 'translate_chat'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UNKNOWN_MODEL_OUTPUT': ('trilemma.protocols.translation.requests', 'UNKNOWN_MODEL_OUTPUT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
