# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.storage import RECORDS_FILE as RECORDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import MANIFEST_FILE as MANIFEST  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import RunReader as RunReader  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import RunWriter as RunWriter  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import check_unused as check_unused  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import create_output_folder as made_folder  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'RECORDS': ('trilemma.records.storage', 'RECORDS_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MANIFEST': ('trilemma.records.storage', 'MANIFEST_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RunReader': ('trilemma.records.storage', 'RunReader'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RunWriter': ('trilemma.records.storage', 'RunWriter'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'check_unused': ('trilemma.records.storage', 'check_unused'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'made_folder': ('trilemma.records.storage', 'create_output_folder'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
