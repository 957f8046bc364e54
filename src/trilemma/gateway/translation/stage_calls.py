# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.translation.requests import REASONING_ALLOWANCE_TOKENS as REASONING_ROOM  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.requests import adapt_stage_call as fitted_stage_call  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.requests import always_reasons as needs_reasoning_room  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'REASONING_ROOM': ('trilemma.protocols.translation.requests', 'REASONING_ALLOWANCE_TOKENS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'fitted_stage_call': ('trilemma.protocols.translation.requests', 'adapt_stage_call'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'needs_reasoning_room': ('trilemma.protocols.translation.requests', 'always_reasons'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
