# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.sections import Consumption as Consumption  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import GaugeSummary as Level  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import ResourceSummary as Resources  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import ServerSummary as ServerView  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import ServerTime as ServerTime  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import client_busy_share as client_busy_share  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Consumption': ('trilemma.analysis.sections', 'Consumption'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Level': ('trilemma.analysis.sections', 'GaugeSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Resources': ('trilemma.analysis.sections', 'ResourceSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ServerView': ('trilemma.analysis.sections', 'ServerSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ServerTime': ('trilemma.analysis.sections', 'ServerTime'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'client_busy_share': ('trilemma.analysis.sections', 'client_busy_share'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
