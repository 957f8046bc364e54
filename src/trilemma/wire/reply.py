# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.reply import Reply as Reply  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.reply import MAX_EVENT_BYTES as LARGEST_EVENT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.usage import TokenUsage as Usage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.usage import ReportedTiming as Timing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Reply': ('trilemma.protocols.reply', 'Reply'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LARGEST_EVENT': ('trilemma.protocols.reply', 'MAX_EVENT_BYTES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Usage': ('trilemma.protocols.usage', 'TokenUsage'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Timing': ('trilemma.protocols.usage', 'ReportedTiming'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
