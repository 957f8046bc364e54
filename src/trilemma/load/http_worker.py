# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.http_worker import raise_file_limit as raise_file_limit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.http_worker import HttpWorker as HttpWorker  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.http_worker import main as main  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'raise_file_limit': ('trilemma.loadgen.http_worker', 'raise_file_limit'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'HttpWorker': ('trilemma.loadgen.http_worker', 'HttpWorker'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'main': ('trilemma.loadgen.http_worker', 'main'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
