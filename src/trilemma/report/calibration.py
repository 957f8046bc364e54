# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.training_results import CalibrationResult as Calibrated  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import IntervalEstimate as Estimate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import CacheHits as Hits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.report.assistant import build_calibration_document as calibration_view  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Calibrated': ('trilemma.assistant.training_results', 'CalibrationResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Estimate': ('trilemma.assistant.training_results', 'IntervalEstimate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Hits': ('trilemma.assistant.training_results', 'CacheHits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'calibration_view': ('trilemma.report.assistant', 'build_calibration_document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
