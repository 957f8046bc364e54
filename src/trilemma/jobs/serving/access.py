"""A pool's keys and headers, kept fresh: from a variable, from a file that something else renews, or from its cloud."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from trilemma.errors import InputError, TrilemmaError
from trilemma.gateway.setup import Access
from trilemma.jobs import cloud
from trilemma.jobs.address import Address
from trilemma.jobs.extras import fill_header, parse_header, secrets_in
from trilemma.jobs.keys import Key, carriers_of, key_for
from trilemma.jobs.serving.sections import Section
from trilemma.load.messages import Keys
from trilemma.net.route import basic_login
from trilemma.net.url import Url
from trilemma.text import names_a_secret

_LONG_VALUE, _LARGEST_FILE = 12, 16_384


def headers_of(section: Section) -> dict[str, str]:
    def filled(name: str) -> Callable[[str], tuple[str, str]]:
        return lambda text: (own := parse_header(f"{name}: {text}")[0], fill_header(own, text.strip()))

    return dict(section.parsed("headers", text, filled(name)) for name, text in section.pairs("headers").items())


def access_of(section: Section, address: Address, urls: list[Url], first_variable: str | None) -> Callable[[], Access]:
    named, file, extra = section.get("api_key_env", str), section.file("api_key_file"), headers_of(section)
    if named and file:
        raise section.error("api_key_file", "it and api_key_env exclude each other; remove one")
    key = key_for(address, named, section.place("api_key_env"), first_variable, to_loopback=False)
    login = {"authorization": basic_login(address.base.login)} if address.base.login else {}
    fixed = Keys(headers=({} if file else key.headers) | login | extra)
    secrets = [key.value, *secrets_in(section.pairs("body")), *(own for url in urls for own in url.secrets())]
    for name, value in (login | extra).items():
        secrets += [value, *value.split()[-1:]] * (names_a_secret(name) or len(value) >= _LONG_VALUE)
    renewed: Callable[[], Keys] = Keys
    try:
        if file:
            renewed = _KeyFile(Path(file), carriers_of(address))
        elif address.api in ("vertex", "bedrock") and not {"authorization", "x-goog-api-key"} & set(fixed.headers):
            renewed = cloud.RenewedKeys(
                cloud.google_keys() if address.api == "vertex" else cloud.aws_keys(address.base)
            )
    except TrilemmaError as error:
        raise type(error)(f"{section.place('api_key_file' if file else 'url')}: {error}") from None

    def current() -> Access:
        keys = renewed()
        aws = (
            (keys.aws_key_id, keys.aws_secret or "", keys.aws_token, keys.aws_region or "") if keys.aws_key_id else None
        )
        fresh = [*keys.secrets(), *(keys.headers.values() if file else ())]
        return Access(headers=fixed.headers | keys.headers, aws=aws, secrets=list(filter(None, secrets + fresh)))

    return current


class _KeyFile:
    """While it is missing or half written, the last key stands. Azure takes an Entra token only as a bearer's."""

    def __init__(self, path: Path, carriers: tuple[str, ...]) -> None:
        self._path, self._carriers = path, carriers
        self._keys = self._read()

    def __call__(self) -> Keys:
        with contextlib.suppress(InputError):
            self._keys = self._read()
        return self._keys

    def _read(self) -> Keys:
        try:
            with self._path.open("rb") as file:
                value = file.read(_LARGEST_FILE).removeprefix(b"\xef\xbb\xbf").strip().decode("latin-1")
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        if not (value and value.isascii() and value.isprintable()):
            raise InputError(f"{self._path} must hold one line, with the key alone")
        is_token = value.startswith("eyJ") and self._carriers == ("api-key",)
        return Keys(headers=Key(None, value, ("authorization",) if is_token else self._carriers).headers)
