# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.variant import stated_figure as stated_figure  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.variant import COMPARABLE_FIGURES as COMPARABLE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.variant import Variant as Side  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.variant import is_comparable as is_comparable  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'stated_figure': ('trilemma.analysis.variant', 'stated_figure'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'COMPARABLE': ('trilemma.analysis.variant', 'COMPARABLE_FIGURES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Side': ('trilemma.analysis.variant', 'Variant'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_comparable': ('trilemma.analysis.variant', 'is_comparable'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
