# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.quality.scoring import GoldenCase as Case  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import Grade as Mark  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import ScoringRules as Rules  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import Scorer as Scorer  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import number_texts as number_texts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Case': ('trilemma.quality.scoring', 'GoldenCase'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Mark': ('trilemma.quality.scoring', 'Grade'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Rules': ('trilemma.quality.scoring', 'ScoringRules'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Scorer': ('trilemma.quality.scoring', 'Scorer'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'number_texts': ('trilemma.quality.scoring', 'number_texts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
