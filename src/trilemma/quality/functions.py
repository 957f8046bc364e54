"""A function that a setting names, as `file.py:name` or `module:name`."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable
from functools import lru_cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from trilemma.errors import InputError


def function_named(name: str, place: str, *, takes: int) -> Callable[..., Any]:
    source, _, function = name.rpartition(":")
    if not source or not function.isidentifier():
        raise InputError(f"{place}: expected a file or a module and a function in it, such as checks.py:score")
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    sys.path.insert(0, folder := str(file.parent if file else Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = _run(file, file.read_bytes()) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{place}: cannot load {source}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    found: Callable[..., Any] | None = getattr(module, function, None)
    if not callable(found):
        raise InputError(f"{place}: {source} has no function {function}")
    try:
        with contextlib.suppress(ValueError):  # some built-ins have no signature
            inspect.signature(found).bind(*[None] * takes)
    except TypeError:
        raise InputError(f"{place}: {function} must take {('one argument', 'two arguments')[takes - 1]}") from None
    return found


@lru_cache(maxsize=64)
def _run(file: Path, source: bytes) -> ModuleType:
    """Once for each content, so that its functions share its state, and a reload sees a change."""
    spec = spec_from_file_location(f"_trilemma_{abs(hash(file)):x}", file)
    assert spec is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))
    return module
