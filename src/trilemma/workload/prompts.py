# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.workload.requests import WORDS as WORDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.requests import SyntheticText as Prompts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.requests import UNIQUE_WORDS as UNIQUE_WORDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'WORDS': ('trilemma.workload.requests', 'WORDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Prompts': ('trilemma.workload.requests', 'SyntheticText'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UNIQUE_WORDS': ('trilemma.workload.requests', 'UNIQUE_WORDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
