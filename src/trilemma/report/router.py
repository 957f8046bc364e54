# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.training_results import RouterThreshold as Chosen  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import RouterFinding as Finding  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import RouterCurvePoint as Point  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import RouterResult as Routed  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.report.assistant import build_router_document as router_view  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Chosen': ('trilemma.assistant.training_results', 'RouterThreshold'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Finding': ('trilemma.assistant.training_results', 'RouterFinding'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Point': ('trilemma.assistant.training_results', 'RouterCurvePoint'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Routed': ('trilemma.assistant.training_results', 'RouterResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'router_view': ('trilemma.report.assistant', 'build_router_document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
