# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.workload.traffic import Segment as Segment  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import MAX_SEGMENTS as MOST_SEGMENTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.traffic import DEFAULT_INPUT_TOKENS as USUAL_INPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.traffic import sample_by_share as dealt_by_share  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.traffic import DEFAULT_OUTPUT_TOKENS as USUAL_OUTPUT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Segment': ('trilemma.workload.traffic', 'Segment'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MOST_SEGMENTS': ('trilemma.workload.distributions', 'MAX_SEGMENTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USUAL_INPUT': ('trilemma.workload.traffic', 'DEFAULT_INPUT_TOKENS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'dealt_by_share': ('trilemma.workload.traffic', 'sample_by_share'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USUAL_OUTPUT': ('trilemma.workload.traffic', 'DEFAULT_OUTPUT_TOKENS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
