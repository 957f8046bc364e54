# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.open_replies import end_window_at_first_open_reply as measured_until_the_first_open  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.open_replies import expected_tokens as expected_tokens  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.open_replies import streaming_rows as streaming_rows  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.open_replies import has_late_failures as has_late_failures  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.open_replies import delivered_tokens as delivered_tokens  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'measured_until_the_first_open': ('trilemma.analysis.open_replies', 'end_window_at_first_open_reply'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'expected_tokens': ('trilemma.analysis.open_replies', 'expected_tokens'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'streaming_rows': ('trilemma.analysis.open_replies', 'streaming_rows'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'has_late_failures': ('trilemma.analysis.open_replies', 'has_late_failures'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'delivered_tokens': ('trilemma.analysis.open_replies', 'delivered_tokens'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
