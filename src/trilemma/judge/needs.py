# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.verdict import min_requests_to_pass as fewest_requests  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import is_judged_as_observed as as_observed  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import WARMUP_SHARE as WARMUP_SHARE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import DEFAULT_TIME_BUDGET_S as USUAL_BUDGET_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import max_warmup_s as longest_warmup_s  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import DEFAULT_WINDOW_S as USUAL_DURATION_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import MIN_SAMPLE_SIZE as FEWEST  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import TAIL_PROBABILITY as TAIL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import why_unmeasurable as unmeasured  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import min_values_for_percentile as fewest_for_percentile  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'fewest_requests': ('trilemma.analysis.verdict', 'min_requests_to_pass'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'as_observed': ('trilemma.analysis.verdict', 'is_judged_as_observed'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'WARMUP_SHARE': ('trilemma.analysis.verdict', 'WARMUP_SHARE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USUAL_BUDGET_S': ('trilemma.analysis.verdict', 'DEFAULT_TIME_BUDGET_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'longest_warmup_s': ('trilemma.analysis.verdict', 'max_warmup_s'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USUAL_DURATION_S': ('trilemma.analysis.verdict', 'DEFAULT_WINDOW_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'FEWEST': ('trilemma.analysis.verdict', 'MIN_SAMPLE_SIZE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TAIL': ('trilemma.analysis.verdict', 'TAIL_PROBABILITY'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'unmeasured': ('trilemma.analysis.verdict', 'why_unmeasurable'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'fewest_for_percentile': ('trilemma.analysis.verdict', 'min_values_for_percentile'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
