# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.sections import AssistantSummary as Assistance  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import TechniqueImpact as Effect  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import technique_amounts as amounts_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import assistant_stage_names as stage_names  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Assistance': ('trilemma.analysis.sections', 'AssistantSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Effect': ('trilemma.analysis.sections', 'TechniqueImpact'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'amounts_of': ('trilemma.analysis.sections', 'technique_amounts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'stage_names': ('trilemma.analysis.sections', 'assistant_stage_names'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
