"""Results as the first evidence packs read them. Those hold whole files, with fields that no figure came from."""

import json
import math
from pathlib import Path

from trilemma.importers import serving
from trilemma.importers.reading import LIMITS
from trilemma.tables.documents import documents
from trilemma.tables.files import TextFile

_UNREAD = ("latencies", "queue_times", "cached_tokens", "dataset_name", "max_concurrent_requests", "ramp_up_strategy")


def copy_as_first_read(source: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("w", encoding="utf-8") as output:
        for _, document in documents(TextFile(source, LIMITS)):
            if isinstance(document, dict) and serving.is_one(document):
                for key in _UNREAD:
                    document.pop(key, None)
                if document.get("burstiness") == math.inf:
                    del document["burstiness"]
                if document.get("request_rate") == "trace":
                    del document["request_rate"]
            output.write(json.dumps(document) + "\n")
