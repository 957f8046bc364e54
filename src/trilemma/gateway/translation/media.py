"""Adapts the images, files and audio in a prompt."""

import base64
import mimetypes
from typing import Any

from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.wire.ask import Fields, split_data_url

MEDIA_PARTS = ("image_url", "file", "input_audio", "audio_url", "video_url")
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF": "application/pdf",
}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


def adapted_media(part: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    """Returns a part of one of the MEDIA_PARTS as an image, a file or a text that the model takes."""
    kind = part["type"]
    path = f"{path}.{kind}"
    content = part.get(kind)
    if isinstance(content, str) and kind.endswith("_url"):
        content = {"url": content}
    content = expect(content, dict, path)
    if kind == "image_url":
        return _image(content, path, capabilities, adaptation)
    if kind == "file":
        return _file(content, path, capabilities, adaptation)
    return _recording(kind, content, path, capabilities)


def _image(image: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    api, family = capabilities
    url = expect(image.get("url"), str, f"{path}.url")
    if not family.images:
        raise UnsupportedError(path, "is not supported by this model, which takes no images")
    if inline := split_data_url(url):
        media_type = _media_type(*inline, path)
        if media_type not in api.image_types:
            raise UnsupportedError(path, f"must be of type {', '.join(sorted(api.image_types))} for this backend")
        url = f"data:{media_type};base64,{inline[1]}"
    elif url.partition(":")[0].lower() not in api.image_schemes:
        raise UnsupportedError(path, "cannot be fetched by this model's backend; send it as a data: URL in base64")
    adapted = {"url": url}
    detail = image.get("detail")
    if detail and api.name == "openai":
        adapted["detail"] = detail
    elif detail not in (None, "auto"):
        adaptation.note("image_url.detail")
    return {"type": "image_url", "image_url": adapted}


def _file(file: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    api, family = capabilities
    if file.get("file_id"):
        if api.name != "openai":
            raise UnsupportedError(f"{path}.file_id", "names a file that this backend does not hold; send file_data")
        return {"type": "file", "file": {"file_id": file["file_id"]}}
    given = expect(file.get("file_data"), str, f"{path}.file_data")
    name = expect(file.get("filename") or "", str, f"{path}.filename")
    stated_type, data = split_data_url(given) or (mimetypes.guess_type(f"a{name[-16:]}")[0] or "", given)
    media_type = _media_type(stated_type, data, path)
    url = f"data:{media_type};base64,{data}"
    if media_type.startswith("image/"):
        return _image({"url": url}, path, capabilities, adaptation)
    if media_type.startswith(_TEXT_TYPES):
        text = _decoded(data, path).decode(errors="replace")
        return {"type": "text", "text": f"File {name}:\n{text}" if name else text}
    is_recording = media_type.startswith(("audio/", "video/")) and api.video
    if not (is_recording or (family.documents and media_type in api.document_types)):
        raise UnsupportedError(path, f"is of a type that this model does not take: {media_type[:60] or 'unknown'}")
    name = name or f"document{mimetypes.guess_extension(media_type) or ''}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def _recording(kind: str, content: Fields, path: str, capabilities: Capabilities) -> Fields:
    api = capabilities.api
    url: Any = content.get("url")
    if kind == "input_audio" and api.audio:
        data = expect(content.get("data"), str, f"{path}.data")
        audio_format = expect(content.get("format"), str, f"{path}.format")
        if api.name == "openai":
            return {"type": kind, kind: {"data": data, "format": audio_format}}
        url = f"data:audio/{audio_format};base64,{data}"
    if not (api.video and isinstance(url, str) and split_data_url(url)):
        raise UnsupportedError(path, "is not supported by this model's backend")
    return {"type": "file", "file": {"file_data": url}}


def _media_type(stated: str, data: str, path: str) -> str:
    """Returns the type that the first bytes show, since providers refuse data that is not of its stated type."""
    head = _decoded(data[:16], path)
    if not head:
        raise UnsupportedError(path, "holds no data")
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "image/webp"
    shown = next((media_type for signature, media_type in _SIGNATURES.items() if head.startswith(signature)), None)
    return shown or stated.lower().replace("image/jpg", "image/jpeg")


def _decoded(data: str, path: str) -> bytes:
    try:
        return base64.b64decode(data.replace("\r", "").replace("\n", "") + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise UnsupportedError(path, "must hold its data in base64") from None
