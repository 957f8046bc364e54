# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.training import CalibrationResult as CalibrationResult  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training import IntervalEstimate as IntervalEstimate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training import CacheHits as CacheHits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training import RouterResult as RouterResult  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training import RouterThreshold as RouterThreshold  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training import RouterFinding as RouterFinding  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training import RouterCurvePoint as RouterCurvePoint  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'CalibrationResult': ('trilemma.assistant.training', 'CalibrationResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'IntervalEstimate': ('trilemma.assistant.training', 'IntervalEstimate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CacheHits': ('trilemma.assistant.training', 'CacheHits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RouterResult': ('trilemma.assistant.training', 'RouterResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RouterThreshold': ('trilemma.assistant.training', 'RouterThreshold'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RouterFinding': ('trilemma.assistant.training', 'RouterFinding'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RouterCurvePoint': ('trilemma.assistant.training', 'RouterCurvePoint'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
