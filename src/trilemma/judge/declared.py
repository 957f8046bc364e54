# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.verdict import apply_declared as declare  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import mark_close_passes as mark_close  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import DeclaredFigure as Declared  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import judge_unmeasured as left_over  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'declare': ('trilemma.analysis.verdict', 'apply_declared'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'mark_close': ('trilemma.analysis.verdict', 'mark_close_passes'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Declared': ('trilemma.analysis.verdict', 'DeclaredFigure'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'left_over': ('trilemma.analysis.verdict', 'judge_unmeasured'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
