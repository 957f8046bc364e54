# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.deployment import missed_seconds as missed_seconds  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.deployment import DeploymentSummary as Operation  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.deployment import summarise_deployment as operation_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.deployment import FailoverOutcome as Failover  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.deployment import ComponentUsage as Usage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'missed_seconds': ('trilemma.analysis.deployment', 'missed_seconds'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Operation': ('trilemma.analysis.deployment', 'DeploymentSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'operation_of': ('trilemma.analysis.deployment', 'summarise_deployment'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Failover': ('trilemma.analysis.deployment', 'FailoverOutcome'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Usage': ('trilemma.analysis.deployment', 'ComponentUsage'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
