# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.history import History as History  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import build_history as history_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import build_history_point as point_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import HistoryEntry as Entry  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import HistorySeries as Series  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import LevelShift as Shift  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import FigureTrend as Trend  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.history import HistoryPoint as Point  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'History': ('trilemma.analysis.history', 'History'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'history_of': ('trilemma.analysis.history', 'build_history'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'point_of': ('trilemma.analysis.history', 'build_history_point'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Entry': ('trilemma.analysis.history', 'HistoryEntry'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Series': ('trilemma.analysis.history', 'HistorySeries'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Shift': ('trilemma.analysis.history', 'LevelShift'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Trend': ('trilemma.analysis.history', 'FigureTrend'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Point': ('trilemma.analysis.history', 'HistoryPoint'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
