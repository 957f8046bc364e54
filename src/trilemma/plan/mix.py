# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.twin.demand import Mix as Mix  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.twin.demand import mean_mix as mean_mix  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.twin.demand import peak_mix as peak_mix  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.twin.demand import PEAK_S as PEAK_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.twin.demand import MinuteFlow as Flow  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.twin.demand import WorkEstimator as Work  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.twin.demand import SampledCall as Call  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Mix': ('trilemma.twin.demand', 'Mix'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'mean_mix': ('trilemma.twin.demand', 'mean_mix'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'peak_mix': ('trilemma.twin.demand', 'peak_mix'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PEAK_S': ('trilemma.twin.demand', 'PEAK_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Flow': ('trilemma.twin.demand', 'MinuteFlow'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Work': ('trilemma.twin.demand', 'WorkEstimator'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Call': ('trilemma.twin.demand', 'SampledCall'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
