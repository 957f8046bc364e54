# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.request import MEDIA_PARTS as MEDIA_PARTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import TEXT_PARTS as TEXT_PARTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import Principal as Asker  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import PipelineRequest as Turn  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import PluginResult as Finding  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import REPLY_ROLES as REPLY_ROLES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'MEDIA_PARTS': ('trilemma.assistant.request', 'MEDIA_PARTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TEXT_PARTS': ('trilemma.assistant.request', 'TEXT_PARTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Asker': ('trilemma.assistant.request', 'Principal'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Turn': ('trilemma.assistant.request', 'PipelineRequest'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Finding': ('trilemma.assistant.request', 'PluginResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'REPLY_ROLES': ('trilemma.assistant.request', 'REPLY_ROLES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
