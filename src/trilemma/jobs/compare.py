# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.stored_runs import compare_stored as compare_stored  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.stored_runs import recompute_comparison as recompute_comparison  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.stored_runs import MAX_VARIANTS as MOST_SIDES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.stored_runs import figures_to_compare as chosen_figures  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.stored_runs import refuse_drift_flag as refuse_drift_flag  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'compare_stored': ('trilemma.analysis.stored_runs', 'compare_stored'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'recompute_comparison': ('trilemma.analysis.stored_runs', 'recompute_comparison'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MOST_SIDES': ('trilemma.analysis.stored_runs', 'MAX_VARIANTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'chosen_figures': ('trilemma.analysis.stored_runs', 'figures_to_compare'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'refuse_drift_flag': ('trilemma.analysis.stored_runs', 'refuse_drift_flag'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
