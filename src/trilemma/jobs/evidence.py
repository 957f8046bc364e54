# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.report.evidence import check_new_pack as check_new  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.report.evidence import write_pack as write_pack  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.report.evidence import INDEX_FILE as INDEX  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.report.evidence import recompute_pack as computed_from  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import encode_document as encoded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.report.evidence import EvidenceFile as EvidenceFile  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'check_new': ('trilemma.report.evidence', 'check_new_pack'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_pack': ('trilemma.report.evidence', 'write_pack'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'INDEX': ('trilemma.report.evidence', 'INDEX_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'computed_from': ('trilemma.report.evidence', 'recompute_pack'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'encoded': ('trilemma.records.storage', 'encode_document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'EvidenceFile': ('trilemma.report.evidence', 'EvidenceFile'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
