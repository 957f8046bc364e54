# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.sections import GapSummary as GapSummary  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import describe_gap as gap_in_words  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.warnings import gap_warnings as gap_warnings  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'GapSummary': ('trilemma.analysis.sections', 'GapSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'gap_in_words': ('trilemma.analysis.sections', 'describe_gap'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'gap_warnings': ('trilemma.analysis.warnings', 'gap_warnings'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
