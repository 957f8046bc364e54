"""Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import sys
from collections.abc import Callable, Container, Iterator, Sequence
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


class Notes(set[str]):
    """Says each note once, and remembers it."""

    def say(self, text: str) -> None:
        if text not in self:
            self.add(text)
            say(text)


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


def print_error(error: TrilemmaError, *, as_json: bool, unknown: Sequence[str] = ()) -> None:
    """`unknown` are the command's own keys that a script may read without looking for `error` first."""
    say(f"error: {error}")
    if as_json:
        nothing = {"verdict": None, "exit_code": error.exit_code, "requests": {"sent": 0, "ok": 0, "failed": 0}}
        with contextlib.suppress(InputError):
            print_json({"error": printable(str(error)), **nothing, **dict.fromkeys(unknown), "warnings": []})


def print_document(
    document: "Judged", view: Callable[[], "list[Piece]"], *, as_json: bool, said: Container[str] = ()
) -> int:
    """Gives the exit code. A warning that was `said` before the run is not repeated."""
    if as_json:
        print_json(document)
    else:
        from trilemma.report.columns import show

        with writing_result():
            show(view())
    messages = [warning.message for warning in document.warnings if warning.message not in said]
    if messages and not as_json:
        say("")
    for message in messages:
        say(f"warning: {message}")
    return document.exit_code


def print_result(result: "Result", *, as_json: bool, said: Container[str] = ()) -> int:
    def view() -> "list[Piece]":
        from trilemma.jobs.views import board_of

        return board_of(result)

    return print_document(result, view, as_json=as_json, said=said)
