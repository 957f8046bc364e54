# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.explanation import ExplainOptions as Question  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.explanation import explain as explain  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.explanation import build_pipelines as pipelines_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Question': ('trilemma.traces.explanation', 'ExplainOptions'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'explain': ('trilemma.traces.explanation', 'explain'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'pipelines_of': ('trilemma.traces.explanation', 'build_pipelines'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
