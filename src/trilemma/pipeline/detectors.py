"""The built-in kinds of sensitive text. Each pattern runs in time that grows only with the text's length."""

from collections.abc import Callable
from typing import NamedTuple

MEDIA = "media"  # an image, a sound or a file, which no pattern can read
_ALONE, _ENDS = r"(?<![A-Za-z0-9])", r"(?![A-Za-z0-9])"
_GAP = r"[ .\p{Pd}]"
_TOKENS = (
    r"(?:sk|rk|pk)[-_](?=[\w-]{0,200}\d)[\w-]{20,}+",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"(?:gh[pousr]_|github_pat_|glpat-|hf_|npm_|xox[abeprs]-|tri-)(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}+",
    r"AIza[\w-]{35}",
    r"ya29\.[\w.-]{20,}+",
    r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*+",
)
_NAMES = r"(?i:pass(?:word|wd|phrase)|secret|(?:api|access|secret|private)[ _-]?key|(?:access|auth|api)[ _-]?token)"
_SETS = r"[ \t]{0,3}[:=][ \t]{0,3}"
_LABELLED = rf"""(?i: ?(?:number|no\.?|#))?["']?(?:{_SETS}| is | )["']?"""
_PHONE = r"(?i:(?:tele|cell ?)?phone|tel\.?|mobile|cell|fax|call me (?:at|on))"
_VALUE = r"""[^\s"'<$%{\[][^\s"']{5,}+"""


class Detector(NamedTuple):
    """Only the group named `it` is sensitive, if there is one. A match must also pass `holds`."""

    pattern: str
    holds: Callable[[str], bool] = bool


def _digits(text: str) -> list[int]:
    return [int(own) for own in text if own.isdecimal()]


def _passes_luhn(text: str) -> bool:
    digits = _digits(text)[::-1]
    return not (sum(digits[::2]) + sum(sum(divmod(2 * own, 10)) for own in digits[1::2])) % 10


def _is_an_iban(text: str) -> bool:
    plain = text.replace(" ", "")
    return len(plain) >= 15 and int("".join(str(int(own, 36)) for own in plain[4:] + plain[:4])) % 97 == 1


def _is_no_word(text: str) -> bool:
    return not text.rstrip(".,;:!?)").isalpha()


# Where a number could end in several places, each length has a detector, so that digits after it cannot hide it.
_CARDS = (
    rf"[2-6]\d{{3}}(?:{_GAP}?\d{{4}}){{3}}{_GAP}?\d{{3}}",
    rf"[2-6]\d{{3}}(?:{_GAP}?\d{{4}}){{3}}",
    rf"3\d{{3}}{_GAP}?\d{{6}}{_GAP}?\d{{4,5}}",
)
_IBANS = (rf"[A-Za-z]{{2}}[0-9]{{2}}(?: ?[A-Za-z0-9]{{4}}){{{count}}}" for count in range(7, 1, -1))
_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"

DETECTORS: dict[str, list[Detector]] = {
    "secret": [
        Detector(r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END [A-Z ]{0,50}-----|\Z)"),
        Detector(f"{_ALONE}(?:{'|'.join(_TOKENS)})"),
        Detector(r"://[^\s/:@]{0,200}+:(?P<it>[^\s/@]{1,200}+)@"),
        Detector(rf"{_ALONE}(?i:bearer|basic) (?=[\w.+/=~-]{{0,200}}\d)(?P<it>[\w.+/=~-]{{20,}}+)"),
        Detector(rf"""{_NAMES}["']?(?:{_SETS}| is )["']?(?P<it>{_VALUE})""", _is_no_word),
        Detector(rf"""(?m){_NAMES}["']?{_SETS}["']?(?P<it>\p{{L}}{{6,}}+)(?=["']|[.,;]|[ \t\r]{{0,3}}$)"""),
    ],
    "email": [Detector(r"[\w.%+-]{1,64}+@(?:[\w-]{1,63}+\.){1,8}(?!(?i:png|jpe?g|gif|svg|webp)\b)\p{L}{2,24}")],
    "iban": [
        Detector(f"{_ALONE}{own}{rest}{_ENDS}", _is_an_iban) for own in _IBANS for rest in (" ?[A-Za-z0-9]{1,3}", "")
    ],
    "card": [Detector(rf"(?<!\d|\d\.){own}(?!\d)", _passes_luhn) for own in _CARDS],
    "ssn": [
        Detector(r"(?<![\d-])(?!000|666|9)\d{3}([ \p{Pd}])(?!00)\d{2}\1(?!0000)\d{4}(?!-?\d)"),
        Detector(rf"{_ALONE}(?i:ssn|social security){_LABELLED}(?P<it>\d{{9}})(?!\d)"),
    ],
    "ip": [
        Detector(rf"(?<![\w.]){_OCTET}(?:\.{_OCTET}){{3}}(?!\.?\d)"),
        Detector(
            r"(?i)(?<![\w:])[23f][0-9a-f]{3}(?:(?::[0-9a-f]{1,4}){7}|(?=[0-9a-f:]{0,30}::)(?:::?[0-9a-f]{1,4}){1,6})"
        ),
    ],
    "phone": [
        Detector(rf"{_ALONE}{_PHONE}{_LABELLED}(?P<it>\d{{7,15}})(?!\d)"),
        Detector(rf"(?<![\w+])\+[1-9](?:{_GAP}?\(\d{{1,4}}\))?(?:(?:{_GAP}?\(\d{{1,4}}\))?{_GAP}?\d){{7,14}}(?!\d)"),
        Detector(rf"(?<![\w.-])(?:1{_GAP})?(?:\([2-9]\d\d\) ?|[2-9]\d\d{_GAP})\d{{3}}{_GAP}\d{{4}}(?![.-]?\d)"),
        Detector(
            r"(?<![\w.,/-])0[1-9]\d{0,3}(?:[ /]\d{2,8}){1,4}(?![\d:/])", lambda text: 10 <= len(_digits(text)) <= 12
        ),
    ],
}
GROUPS = {"personal": ("email", "iban", "card", "ssn", "ip", "phone")}
KINDS = (*DETECTORS, *GROUPS, MEDIA)
