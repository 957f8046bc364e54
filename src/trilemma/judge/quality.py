# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.measures import golden_rows as golden_rows  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import MissedCase as MissedCase  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import QualitySummary as Quality  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'golden_rows': ('trilemma.analysis.measures', 'golden_rows'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MissedCase': ('trilemma.analysis.sections', 'MissedCase'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Quality': ('trilemma.analysis.sections', 'QualitySummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
