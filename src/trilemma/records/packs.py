# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.storage import CHECKSUMS_FILE as SUMS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import sha256_digest as digest_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import list_pack_files as files_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import write_checksums as write_sums  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import verify_checksums as broken_sums  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SUMS': ('trilemma.records.storage', 'CHECKSUMS_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'digest_of': ('trilemma.records.storage', 'sha256_digest'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'files_in': ('trilemma.records.storage', 'list_pack_files'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_sums': ('trilemma.records.storage', 'write_checksums'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'broken_sums': ('trilemma.records.storage', 'verify_checksums'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
