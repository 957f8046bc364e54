# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa
if _typing.TYPE_CHECKING:
    from trilemma.net.listener import listen as listen  # noqa
    from trilemma.net.server import serve_in_thread as serving  # noqa
else:
    _FORWARDS = {
        'listen': ('trilemma.net.listener', 'listen'),
        'serving': ('trilemma.net.server', 'serve_in_thread'),
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
