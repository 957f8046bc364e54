# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.failures import JSON_ERRORS as UNREADABLE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import ReplyError as ReplyError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import replace_lone_surrogates as without_half_characters  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import error_text as error_text  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import is_json as is_json  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import decode_leniently as decode_leniently  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.usage import first_known as first_known  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import excerpt as excerpt  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import stream_error as stream_error  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'UNREADABLE': ('trilemma.protocols.failures', 'JSON_ERRORS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ReplyError': ('trilemma.protocols.failures', 'ReplyError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'without_half_characters': ('trilemma.protocols.reply', 'replace_lone_surrogates'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'error_text': ('trilemma.protocols.failures', 'error_text'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_json': ('trilemma.protocols.reply', 'is_json'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'decode_leniently': ('trilemma.protocols.reply', 'decode_leniently'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'first_known': ('trilemma.protocols.usage', 'first_known'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'excerpt': ('trilemma.protocols.failures', 'excerpt'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'stream_error': ('trilemma.protocols.failures', 'stream_error'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
