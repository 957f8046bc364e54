# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.storage import encode_document as encoded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import read_document as read_document  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import write_document as write_document  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import write_atomically as write_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import folder_containing as folder_with  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'encoded': ('trilemma.records.storage', 'encode_document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_document': ('trilemma.records.storage', 'read_document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_document': ('trilemma.records.storage', 'write_document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_whole': ('trilemma.records.storage', 'write_atomically'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'folder_with': ('trilemma.records.storage', 'folder_containing'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
