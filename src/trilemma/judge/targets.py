# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.targets import Target as Target  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import Statistic as Statistic  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import TENANT_PREFIX as TENANT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import LATENCIES as LATENCIES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import check_segments as check_segments  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import SHARE as SHARE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import MISS_ALLOWANCES as EXCUSES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import PER_SECOND as PER_SECOND  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import select_targets as targets_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import USD as USD  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import SCOPES as SCOPES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import MetricUnit as Unit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import MILLISECONDS as MILLISECONDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.targets import COUNT as COUNT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Target': ('trilemma.analysis.targets', 'Target'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Statistic': ('trilemma.analysis.targets', 'Statistic'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TENANT': ('trilemma.analysis.targets', 'TENANT_PREFIX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LATENCIES': ('trilemma.analysis.targets', 'LATENCIES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'check_segments': ('trilemma.analysis.targets', 'check_segments'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SHARE': ('trilemma.analysis.targets', 'SHARE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'EXCUSES': ('trilemma.analysis.targets', 'MISS_ALLOWANCES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PER_SECOND': ('trilemma.analysis.targets', 'PER_SECOND'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'targets_of': ('trilemma.analysis.targets', 'select_targets'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USD': ('trilemma.analysis.targets', 'USD'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SCOPES': ('trilemma.analysis.targets', 'SCOPES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Unit': ('trilemma.analysis.targets', 'MetricUnit'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MILLISECONDS': ('trilemma.analysis.targets', 'MILLISECONDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'COUNT': ('trilemma.analysis.targets', 'COUNT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
