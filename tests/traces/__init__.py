# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from tests.made_up_traces import write as write  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import document as document  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import span as span  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import call as call  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import assistant as assistant  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import EPOCH_NS as EPOCH_NS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import critical_path as critical_path  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import example_app as example_app  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import free_port as free_port  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import stages as stages  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import CHAT as CHAT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import draws as draws  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import lay as lay  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import names_in as names_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import rooted as rooted  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.made_up_traces import rows_of as rows_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'write': ('tests.made_up_traces', 'write'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'document': ('tests.made_up_traces', 'document'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'span': ('tests.made_up_traces', 'span'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'call': ('tests.made_up_traces', 'call'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'assistant': ('tests.made_up_traces', 'assistant'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'EPOCH_NS': ('tests.made_up_traces', 'EPOCH_NS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'critical_path': ('tests.made_up_traces', 'critical_path'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'example_app': ('tests.made_up_traces', 'example_app'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'free_port': ('tests.made_up_traces', 'free_port'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'stages': ('tests.made_up_traces', 'stages'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CHAT': ('tests.made_up_traces', 'CHAT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'draws': ('tests.made_up_traces', 'draws'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'lay': ('tests.made_up_traces', 'lay'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'names_in': ('tests.made_up_traces', 'names_in'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rooted': ('tests.made_up_traces', 'rooted'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rows_of': ('tests.made_up_traces', 'rows_of'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
