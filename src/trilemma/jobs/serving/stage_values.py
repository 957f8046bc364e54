"""Values that several of an assistant's stages take."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trilemma import units
from trilemma.errors import InputError
from trilemma.jobs.option import parse_span
from trilemma.jobs.serving.access import headers_of
from trilemma.jobs.serving.sections import NAME, Section
from trilemma.jobs.values import one_of, within
from trilemma.net.route import basic_login
from trilemma.net.url import Url, proxy_for
from trilemma.pipeline.models.names import parse_model_name
from trilemma.pipeline.settings import Service
from trilemma.quality.checks import UnscorableError, test_for
from trilemma.records.record import Check

parse_cosine = within(units.parse_number, 0.01, 1, "a number above 0, up to 1")


def limits(section: Section, deadline_s: float, *, is_needed: bool = False) -> dict[str, Any]:
    course = section.get("on_failure", one_of("skip", "fail"))
    return {
        "deadline_s": section.get("deadline", parse_span) or deadline_s,
        "is_needed": course == "fail" if course else is_needed,
    }


def is_a_name(text: str) -> bool:
    return bool(NAME.fullmatch(text))


def parse_example(text: str) -> str:
    if not text.strip():
        raise InputError("expected a text that is not blank")
    return text


def parse_pattern(text: str) -> str:
    try:
        matches_everything = test_for(Check.REGEX, text)("")
    except UnscorableError as error:
        raise InputError(f"{error} on the empty text; simplify it") from None
    if matches_everything:
        raise InputError("it matches the empty text, and so every text")
    return text


def model_in(section: Section, key: str) -> str | None:
    return section.get(key, lambda text: parse_model_name(text, section.folder))


def function_in(section: Section, key: str) -> str | None:
    def parse(text: str) -> str:
        if not (found := re.fullmatch(r"(.+):(\w+)", text)):
            raise InputError("expected a file or a module and a function in it, such as plugins.py:look_up")
        return (
            f"{(section.folder / Path(found[1]).expanduser()).absolute()}:{found[2]}"
            if found[1].endswith(".py")
            else text
        )

    return section.get(key, parse)


def service_in(section: Section) -> Service | None:
    url, headers, ca = section.get("url", Url.parse), headers_of(section), section.file("ca")
    if url is None:
        if headers or ca:
            raise section.error("headers" if headers else "ca", "it goes with a url")
        return None
    login, proxy = {"authorization": basic_login(url.login)} if url.login else {}, proxy_for(url, os.environ)
    through = f"http://{quote(proxy.login or '', ':')}{'@' * bool(proxy.login)}{proxy.host_and_port}" if proxy else None
    return Service(url=url.origin + url.target, headers=login | headers, ca=ca, proxy=through)


def digest_of_file(path: Path) -> bytes:
    """Nothing for one that cannot be read: whatever loads it says why."""
    try:
        with path.open("rb") if path.is_file() else Path(os.devnull).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return b""
