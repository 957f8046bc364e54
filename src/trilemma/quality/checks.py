# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.quality.scoring import CheckTimeLimit as TimeLimit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import CHECK_LIMIT_S as CHECK_LIMIT_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import UnscorableError as UnscorableError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import CheckTimeoutError as CheckTimeoutError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import build_test as test_for  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'TimeLimit': ('trilemma.quality.scoring', 'CheckTimeLimit'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CHECK_LIMIT_S': ('trilemma.quality.scoring', 'CHECK_LIMIT_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UnscorableError': ('trilemma.quality.scoring', 'UnscorableError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CheckTimeoutError': ('trilemma.quality.scoring', 'CheckTimeoutError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_for': ('trilemma.quality.scoring', 'build_test'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
