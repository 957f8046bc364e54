"""Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from trilemma.errors import InputError, TrilemmaError
from trilemma.records.documents import encoded
from trilemma.text import printable

if TYPE_CHECKING:
    from trilemma.jobs.views import Result
    from trilemma.records.manifest import Notice
    from trilemma.report.columns import Piece

    class Judged(Protocol):
        exit_code: int
        warnings: list[Notice]


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def writing_result() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        pass  # the reader has all it wants, as with `| head`
    except OSError as error:
        raise InputError(f"cannot write the result to stdout: {error.strerror}; any run folder is kept") from None


def print_json(document: Any) -> None:
    text = encoded(document).decode().rstrip()
    if not text.isascii():  # a terminal acts on some characters that JSON lets through
        import json

        text = json.dumps(json.loads(text), indent=2)
    with writing_result():
        print(text.replace("\x7f", "\\u007f"), flush=True)


def print_error(error: TrilemmaError, *, as_json: bool) -> None:
    say(f"error: {error}")
    if as_json:
        nothing = {"verdict": None, "exit_code": error.exit_code, "requests": {"sent": 0, "ok": 0, "failed": 0}}
        with contextlib.suppress(InputError):
            print_json({"error": printable(str(error)), **nothing, "warnings": []})


def print_document(document: "Judged", view: Callable[[], "list[Piece]"], *, as_json: bool) -> int:
    """Gives the exit code."""
    if as_json:
        print_json(document)
    else:
        from trilemma.report.columns import show

        with writing_result():
            show(view())
    if document.warnings and not as_json:
        say("")
    for warning in document.warnings:
        say(f"warning: {warning.message}")
    return document.exit_code


def print_result(result: "Result", *, as_json: bool) -> int:
    def view() -> "list[Piece]":
        from trilemma.jobs.views import board_of

        return board_of(result)

    return print_document(result, view, as_json=as_json)
