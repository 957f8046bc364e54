# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.syntax import format_formula as text_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import parse_formula as parse_formula  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import evaluate_formula as evaluate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import T as T  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import FormulaTerm as Term  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'text_of': ('trilemma.traces.syntax', 'format_formula'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'parse_formula': ('trilemma.traces.syntax', 'parse_formula'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'evaluate': ('trilemma.traces.syntax', 'evaluate_formula'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'T': ('trilemma.traces.syntax', 'T'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Term': ('trilemma.traces.syntax', 'FormulaTerm'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
