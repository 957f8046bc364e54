# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.reply import COMPLETE_FINISHES as COMPLETE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import BEDROCK_FINISHES as BEDROCK  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import GEMINI_FINISHES as GEMINI  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import ANTHROPIC_FINISHES as ANTHROPIC  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import TRUNCATED_FINISHES as SHORTENED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import RESPONSES_FINISHES as RESPONSES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import OLLAMA_FINISHES as OLLAMA  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import OPENAI_FINISHES as OPENAI  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import check_finish as check_finish  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'COMPLETE': ('trilemma.protocols.reply', 'COMPLETE_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'BEDROCK': ('trilemma.protocols.reply', 'BEDROCK_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'GEMINI': ('trilemma.protocols.reply', 'GEMINI_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ANTHROPIC': ('trilemma.protocols.reply', 'ANTHROPIC_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SHORTENED': ('trilemma.protocols.reply', 'TRUNCATED_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RESPONSES': ('trilemma.protocols.reply', 'RESPONSES_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OLLAMA': ('trilemma.protocols.reply', 'OLLAMA_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OPENAI': ('trilemma.protocols.reply', 'OPENAI_FINISHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'check_finish': ('trilemma.protocols.reply', 'check_finish'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
