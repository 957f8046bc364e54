# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.messages import Credentials as Keys  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.messages import HttpCallConfig as Calls  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.messages import Assignment as Deal  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.messages import WorkerSetup as Setup  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.messages import WorkerReport as Report  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Keys': ('trilemma.loadgen.messages', 'Credentials'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Calls': ('trilemma.loadgen.messages', 'HttpCallConfig'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Deal': ('trilemma.loadgen.messages', 'Assignment'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Setup': ('trilemma.loadgen.messages', 'WorkerSetup'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Report': ('trilemma.loadgen.messages', 'WorkerReport'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
