# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.result import Explanation as Explanation  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import StageBudget as Allowance  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import StageGain as Gain  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import WhatIfResult as Outcome  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import PathShare as Part  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import PathShares as Parts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import RequestType as RequestType  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import StageStatistics as StageFigures  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import ExampleTrace as Example  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import StageSide as Side  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import TraceTokens as Tokens  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import TraceCost as Cost  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import CriticalPathLine as PathLine  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import TraceRoute as Route  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.result import WaterfallBar as Bar  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Explanation': ('trilemma.traces.result', 'Explanation'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Allowance': ('trilemma.traces.result', 'StageBudget'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Gain': ('trilemma.traces.result', 'StageGain'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Outcome': ('trilemma.traces.result', 'WhatIfResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Part': ('trilemma.traces.result', 'PathShare'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Parts': ('trilemma.traces.result', 'PathShares'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RequestType': ('trilemma.traces.result', 'RequestType'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StageFigures': ('trilemma.traces.result', 'StageStatistics'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Example': ('trilemma.traces.result', 'ExampleTrace'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Side': ('trilemma.traces.result', 'StageSide'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tokens': ('trilemma.traces.result', 'TraceTokens'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Cost': ('trilemma.traces.result', 'TraceCost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PathLine': ('trilemma.traces.result', 'CriticalPathLine'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Route': ('trilemma.traces.result', 'TraceRoute'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Bar': ('trilemma.traces.result', 'WaterfallBar'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
