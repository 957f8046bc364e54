# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.jsonl import SCORES_FILE as SCORES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.jsonl import AnswerScore as Score  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.jsonl import write_scores as write_scores  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.jsonl import with_scores as with_scores  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SCORES': ('trilemma.records.jsonl', 'SCORES_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Score': ('trilemma.records.jsonl', 'AnswerScore'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_scores': ('trilemma.records.jsonl', 'write_scores'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'with_scores': ('trilemma.records.jsonl', 'with_scores'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
