# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.spans import TTFT_ATTR as FIRST_TOKEN_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import OPERATION_ATTR as OPERATION  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import COST_ATTR as USD  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import REASONING_TOKENS_ATTR as REASONING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import MODEL_ATTR as MODEL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import INPUT_TOKENS_ATTR as INPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import OUTPUT_TOKENS_ATTR as OUTPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import CACHED_TOKENS_ATTR as CACHED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import CACHE_WRITE_TOKENS_ATTR as WRITTEN  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import KNOWN_ATTRIBUTES as KNOWN  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.spans import FIRST_TOKEN_EVENTS as FIRST_TOKEN_EVENTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'FIRST_TOKEN_S': ('trilemma.traces.spans', 'TTFT_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OPERATION': ('trilemma.traces.spans', 'OPERATION_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USD': ('trilemma.traces.spans', 'COST_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'REASONING': ('trilemma.traces.spans', 'REASONING_TOKENS_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MODEL': ('trilemma.traces.spans', 'MODEL_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'INPUT': ('trilemma.traces.spans', 'INPUT_TOKENS_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUTPUT': ('trilemma.traces.spans', 'OUTPUT_TOKENS_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHED': ('trilemma.traces.spans', 'CACHED_TOKENS_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'WRITTEN': ('trilemma.traces.spans', 'CACHE_WRITE_TOKENS_ATTR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'KNOWN': ('trilemma.traces.spans', 'KNOWN_ATTRIBUTES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'FIRST_TOKEN_EVENTS': ('trilemma.traces.spans', 'FIRST_TOKEN_EVENTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
