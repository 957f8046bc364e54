# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.credentials import RenewingCredentials as RenewedKeys  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.credentials import load_google_credentials as google_keys  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.credentials import load_aws_credentials as aws_keys  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.credentials import find_google_project as google_project  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'RenewedKeys': ('trilemma.loadgen.credentials', 'RenewingCredentials'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'google_keys': ('trilemma.loadgen.credentials', 'load_google_credentials'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'aws_keys': ('trilemma.loadgen.credentials', 'load_aws_credentials'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'google_project': ('trilemma.loadgen.credentials', 'find_google_project'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
