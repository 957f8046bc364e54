# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.steady_state import _percentile_with_waits as _percentile_with_waits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import depends_on_load as depends_on_load  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import queue_explains_tail as queue_explains_tail  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.steady_state import steady_good_share as steady_good_share  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        '_percentile_with_waits': ('trilemma.analysis.steady_state', '_percentile_with_waits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'depends_on_load': ('trilemma.analysis.steady_state', 'depends_on_load'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'queue_explains_tail': ('trilemma.analysis.steady_state', 'queue_explains_tail'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'steady_good_share': ('trilemma.analysis.steady_state', 'steady_good_share'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
