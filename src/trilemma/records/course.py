# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.table import ANSWER_CACHE as ANSWER_CACHE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.table import DeploymentComponent as Component  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.table import DeploymentTimeSeries as Course  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.table import ComponentKind as Kind  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.table import ScaleUpLag as Lag  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.table import OutageImpact as Loss  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'ANSWER_CACHE': ('trilemma.records.table', 'ANSWER_CACHE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Component': ('trilemma.records.table', 'DeploymentComponent'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Course': ('trilemma.records.table', 'DeploymentTimeSeries'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Kind': ('trilemma.records.table', 'ComponentKind'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Lag': ('trilemma.records.table', 'ScaleUpLag'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Loss': ('trilemma.records.table', 'OutageImpact'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
