# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.comparison import Comparison as Comparison  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.comparison import compare as compare  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.comparison import ChangeVerdict as Outcome  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.comparison import FigureChange as Change  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.comparison import Contrast as Contrast  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.comparison import ComparedVariant as Compared  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.comparison import classify_change as outcome_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Comparison': ('trilemma.analysis.comparison', 'Comparison'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'compare': ('trilemma.analysis.comparison', 'compare'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Outcome': ('trilemma.analysis.comparison', 'ChangeVerdict'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Change': ('trilemma.analysis.comparison', 'FigureChange'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Contrast': ('trilemma.analysis.comparison', 'Contrast'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Compared': ('trilemma.analysis.comparison', 'ComparedVariant'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'outcome_of': ('trilemma.analysis.comparison', 'classify_change'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
