# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.settings import AssistantSettings as Settings  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.settings import CacheSettings as Cache  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.settings import ValkeyConnection as Valkey  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Settings': ('trilemma.assistant.settings', 'AssistantSettings'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Cache': ('trilemma.assistant.settings', 'CacheSettings'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Valkey': ('trilemma.assistant.settings', 'ValkeyConnection'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
