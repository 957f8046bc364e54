"""Sizes a request's input: its text, its media, and whether the backend will read more than the body holds."""

import binascii
import re
from typing import Any, NamedTuple

import msgspec

from trilemma.gateway.front.tokens import TokenEstimate, estimate_tokens
from trilemma.wire.documents import UNREADABLE


class InputSize(NamedTuple):
    """A request that `reads_more` names a stored thing, a document's address, or a tool that the provider runs."""

    tokens: TokenEstimate
    reads_more: bool
    has_media: bool = False


_IMAGE = TokenEstimate(1000, 5000)
_PAGE = TokenEstimate(1500, 3500)
_PDF_BYTES_A_PAGE = 20_000  # for a file whose list of pages is compressed
_AUDIO_BYTES_A_TOKEN = (1000, 125)  # 32 tokens a second, as 16 kHz WAV and as 32 kbit/s MP3
_VIDEO_BYTES_A_TOKEN = (300, 50)
_PART_TYPES = {
    "image": ("image_url", "input_image", "image", "image_embeds", "computer_screenshot"),
    "audio": ("input_audio", "audio_url", "audio"),
    "video": ("video_url", "input_video"),
    "file": ("file", "input_file", "document"),
}
_MEDIUM_OF = {part_type: medium for medium, part_types in _PART_TYPES.items() for part_type in part_types}
_PAYLOAD_FIELDS = (*_MEDIUM_OF, "url", "data", "file_data", "source")
_MAY_HOLD_MEDIA = re.compile(rb'"type"\s*:\s*"(?:input_[aifv]|image|audio|video|file|document|computer_|item_ref)')
_READS_MORE_FIELDS = ("previous_response_id", "conversation", "web_search_options", "mcp_servers")
_SERVER_TOOL = re.compile(rb'"type"\s*:\s*"(?:web_|file_search|code_|image_generation|mcp)|"google_?[sS]earch"')
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


def size_input(data: bytes, fields: dict[str, Any], prompt_field: str) -> InputSize:
    """Sizes the body `data`, whose `fields` are still JSON."""
    reads_more = any(name in fields and bytes(fields[name]) != b"null" for name in _READS_MORE_FIELDS)
    if "tools" in fields and _SERVER_TOOL.search(fields["tools"]):
        reads_more = True
    if prompt_field not in fields or not _MAY_HOLD_MEDIA.search(fields[prompt_field]):
        return InputSize(estimate_tokens(data), reads_more)
    try:
        prompt = msgspec.json.decode(fields[prompt_field])
    except UNREADABLE:
        return InputSize(estimate_tokens(data), reads_more)
    media = _Media()
    media.take_out(prompt)
    text = estimate_tokens(msgspec.json.encode(fields | {prompt_field: prompt}))
    tokens = TokenEstimate(text.likely + media.likely, text.most + media.most)
    return InputSize(tokens, reads_more or media.is_elsewhere, has_media=media.most > 0)


class _Media:
    """Adds up a prompt's media, and empties their payloads, so that what is left is its text."""

    def __init__(self) -> None:
        self.likely = 0
        self.most = 0
        self.is_elsewhere = False

    def take_out(self, parts: Any) -> None:
        """Looks only where the APIs have parts. The same words in a tool's arguments are text."""
        if not isinstance(parts, list):
            return
        for part in parts:
            if not isinstance(part, dict):
                continue
            part_type = str(part.get("type"))
            if part_type in _MEDIUM_OF:
                self._add(_MEDIUM_OF[part_type], part)
            elif part_type == "item_reference":
                self.is_elsewhere = True
            else:
                self.take_out(part.get("content"))
                self.take_out(part.get("output"))

    def _add(self, medium: str, part: dict[str, Any]) -> None:
        source = part.get("source")
        if isinstance(source, dict) and source.get("type") in ("text", "content"):
            self.take_out(source.get("content"))
            return
        payload = _take_payload(part)
        if medium == "image":
            size = _IMAGE
        elif not payload or "://" in payload[:10]:
            self.is_elsewhere = True
            size = _PAGE
        elif medium == "file":
            size = _size_file(payload)
        else:
            likely_bytes, least_bytes = _AUDIO_BYTES_A_TOKEN if medium == "audio" else _VIDEO_BYTES_A_TOKEN
            size_bytes = len(payload) * 3 // 4
            size = TokenEstimate(size_bytes // likely_bytes, size_bytes // least_bytes)
        self.likely += size.likely
        self.most += size.most


def _take_payload(part: dict[str, Any]) -> str:
    """Removes and returns a part's data or address."""
    for field in _PAYLOAD_FIELDS:
        value = part.get(field)
        if isinstance(value, str):
            del part[field]
            return value
        if isinstance(value, dict):
            return _take_payload(value)
    return ""


def _size_file(payload: str) -> TokenEstimate:
    encoded = payload.partition(",")[2] if payload.startswith("data:") else payload
    try:
        content = binascii.a2b_base64(encoded)
    except ValueError:
        return estimate_tokens(payload.encode())
    if not content.startswith(b"%PDF"):
        return estimate_tokens(content)
    pages = len(_PDF_PAGE.findall(content)) or 1 + len(content) // _PDF_BYTES_A_PAGE
    return TokenEstimate(pages * _PAGE.likely, pages * _PAGE.most)
