# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.translation.capabilities import SELF_HOSTED as SELF_HOSTED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import OPENAI as OPENAI  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import TRANSLATED_APIS as TRANSLATED_APIS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import ANTHROPIC as ANTHROPIC  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import BEDROCK as BEDROCK  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import GEMINI as GEMINI  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import VERTEX as VERTEX  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import HOSTED as HOSTED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import HOSTED_DOMAINS as HOSTED_DOMAINS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import AZURE as AZURE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import OPTIONAL_FIELDS as OPTIONAL_FIELDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import ENGINE_FIELDS as ENGINE_FIELDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import ENGINE_CONSTRAINTS as ENGINE_CONSTRAINTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.translation.capabilities import ESSENTIAL_FIELDS as ESSENTIAL_FIELDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SELF_HOSTED': ('trilemma.protocols.translation.capabilities', 'SELF_HOSTED'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OPENAI': ('trilemma.protocols.translation.capabilities', 'OPENAI'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TRANSLATED_APIS': ('trilemma.protocols.translation.capabilities', 'TRANSLATED_APIS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ANTHROPIC': ('trilemma.protocols.translation.capabilities', 'ANTHROPIC'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'BEDROCK': ('trilemma.protocols.translation.capabilities', 'BEDROCK'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'GEMINI': ('trilemma.protocols.translation.capabilities', 'GEMINI'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'VERTEX': ('trilemma.protocols.translation.capabilities', 'VERTEX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'HOSTED': ('trilemma.protocols.translation.capabilities', 'HOSTED'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'HOSTED_DOMAINS': ('trilemma.protocols.translation.capabilities', 'HOSTED_DOMAINS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'AZURE': ('trilemma.protocols.translation.capabilities', 'AZURE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OPTIONAL_FIELDS': ('trilemma.protocols.translation.capabilities', 'OPTIONAL_FIELDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ENGINE_FIELDS': ('trilemma.protocols.translation.capabilities', 'ENGINE_FIELDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ENGINE_CONSTRAINTS': ('trilemma.protocols.translation.capabilities', 'ENGINE_CONSTRAINTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ESSENTIAL_FIELDS': ('trilemma.protocols.translation.capabilities', 'ESSENTIAL_FIELDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
