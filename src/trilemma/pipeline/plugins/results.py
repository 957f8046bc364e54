"""What a plugin returned, as findings."""

import json
import re
from typing import Any

from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.turn import Finding

MOST_FINDINGS, _LONGEST_TITLE, _BYTES_A_TOKEN = 20, 200, 4
_URL = re.compile(r"https?://[^\s<>\"\x00-\x1f\x7f-\x9f]{1,2000}")


def findings_in(result: Any, plugin: str) -> list[Finding]:
    """A text, an object with `text`, a list of those, or an object with such a list as `results`. Else it is data."""
    listed = result["results"] if isinstance(result, dict) and isinstance(result.get("results"), list) else result
    items = listed if isinstance(listed, list) else [listed]
    if not all(isinstance(own.get("text") if isinstance(own, dict) else own, str | None) for own in items) or any(
        isinstance(own, dict) and "text" not in own for own in items
    ):
        items = [_as_json(result)]
    rows = [own if isinstance(own, dict) else {"text": own} for own in items]
    return [
        Finding(plugin, text, str(own.get("title") or plugin), own.get("url"))
        for own in rows
        if (text := _text_of(own))
    ]


def bounded(findings: list[Finding], max_tokens: int) -> list[Finding]:
    """The first ones, within the plugin's share of the prompt, and with only addresses that a browser may open."""
    kept, room = [], max_tokens * _BYTES_A_TOKEN
    for own in findings[:MOST_FINDINGS]:
        if room <= 0:
            break
        data = own.text[:room].encode(errors="replace")
        text = data[:room].decode(errors="ignore") + " [cut]" * (len(own.text) > room or len(data) > room)
        url = _sound(own.url) if isinstance(own.url, str) and _URL.fullmatch(own.url) else None
        kept.append(own._replace(text=text, title=_sound(own.title[:_LONGEST_TITLE]), url=url))
        room -= len(data)
    return kept


def _text_of(row: dict[str, Any]) -> str:
    others = {name: own for name, own in row.items() if name not in ("text", "title", "url")}
    return "\n".join(filter(None, [row["text"], _as_json(others) if others else None]))


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        raise StageError("what it returned cannot be written as JSON") from None


def _sound(text: str) -> str:
    return text.encode(errors="replace").decode()
