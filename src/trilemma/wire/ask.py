# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.request import Fields as Fields  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import SYSTEM_ROLES as SYSTEM_ROLES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import plain_text as plain_text  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import merge_fields as merged  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import ModelRequest as Ask  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import message_text as text_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import message_parts as parts_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import ToolCall as ToolCall  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import split_data_url as split_data_url  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.request import split_system as split_system  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Fields': ('trilemma.protocols.request', 'Fields'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SYSTEM_ROLES': ('trilemma.protocols.request', 'SYSTEM_ROLES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'plain_text': ('trilemma.protocols.request', 'plain_text'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'merged': ('trilemma.protocols.request', 'merge_fields'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Ask': ('trilemma.protocols.request', 'ModelRequest'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'text_of': ('trilemma.protocols.request', 'message_text'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'parts_of': ('trilemma.protocols.request', 'message_parts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ToolCall': ('trilemma.protocols.request', 'ToolCall'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'split_data_url': ('trilemma.protocols.request', 'split_data_url'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'split_system': ('trilemma.protocols.request', 'split_system'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
