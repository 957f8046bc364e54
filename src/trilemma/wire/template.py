# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.apis import PROMPT_PLACEHOLDERS as PROMPTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.apis import ReplyPaths as ReplyPaths  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.apis import find_placeholders as placeholders_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.apis import ReplyPath as ReplyPath  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.apis import check_placeholders as check_placeholders  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.apis import PLACEHOLDERS as PLACEHOLDERS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.apis import TemplateReply as TemplateReply  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'PROMPTS': ('trilemma.protocols.apis', 'PROMPT_PLACEHOLDERS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ReplyPaths': ('trilemma.protocols.apis', 'ReplyPaths'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'placeholders_in': ('trilemma.protocols.apis', 'find_placeholders'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ReplyPath': ('trilemma.protocols.apis', 'ReplyPath'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'check_placeholders': ('trilemma.protocols.apis', 'check_placeholders'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PLACEHOLDERS': ('trilemma.protocols.apis', 'PLACEHOLDERS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TemplateReply': ('trilemma.protocols.apis', 'TemplateReply'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
