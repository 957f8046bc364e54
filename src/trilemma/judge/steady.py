# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.steady_state import MIN_INDEPENDENT_PERIODS as FEWEST_PERIODS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import mean_residual_time_s as memory_s_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import build_up_time_s as warmup_s_for  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import SteadyState as SteadyState  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import is_steady_load as is_steady_load  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'FEWEST_PERIODS': ('trilemma.analysis.steady_state', 'MIN_INDEPENDENT_PERIODS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'memory_s_of': ('trilemma.analysis.steady_state', 'mean_residual_time_s'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'warmup_s_for': ('trilemma.analysis.steady_state', 'build_up_time_s'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SteadyState': ('trilemma.analysis.steady_state', 'SteadyState'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_steady_load': ('trilemma.analysis.steady_state', 'is_steady_load'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
