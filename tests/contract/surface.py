"""Reads the names that programs can depend on. `release.json` holds what these functions gave for the release."""

import enum
import json
import re
import shutil
import typing
from pathlib import Path

import msgspec

SAMPLES = Path(__file__).parent.parent / "samples"
RELEASE_FILE = Path(__file__).with_name("release.json")

_LOAD = "--rate 5 --duration 20s --input-tokens 100 --output-tokens 20 --target ttft.p95<1s"
# These show the keys of plain dicts, such as the names of the latencies, which no struct declares.
JSON_COMMANDS = {
    "run": "report run-v1",
    "run with traffic": "report run-v1-traffic",
    "sweep": "report sweep-v1",
    "live comparison": "report comparison-v1",
    "stored comparison": "compare run-v1 run-v1",
    "imported": "report peers/guidellm.json",
    "gateway's runs": "report gateway-v1/runs/gateway",
    "history": "history gateway-v1/runs/gateway",
    "explain": "explain assistant-v1/runs/gateway",
    "verify": "verify evidence-v1",
    "keys": "keys list gateway-v1/gateway.toml",
    "dry run": f"bench http://127.0.0.1:9 --model m --dry-run {_LOAD}",
    "predict": f"predict twin-v1.json {_LOAD}",
    "size": f"size twin-v1.json {_LOAD} --price-replica-hour 2",
    "error": "bench --rate nothing",
}
GATEWAY_SETTINGS = """
targets = ["ttft.p95<5s"]
[server]
port = 0
[pools.main]
url = "{url}"
models = ["m"]
slots = 4
price_input = 1
price_output = 2
quota_requests = "600/min"
spend_cap = "100usd/month"
[tenants.team]
budget = "10usd/month"
quota_tokens = "1M/min"
"""


def copy_samples():
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)


def flags_in_help(text):
    """Each flag, with whether it takes a value."""
    flags = {}
    for line in re.findall(r"(?m)^  (--\S.*?)(?:  |$)", text):
        for flag, value in re.findall(r"(?:^|, )(--[\w-]+)( \S)?", line):
            flags[flag] = bool(value)
    return flags


def keys_in_document(value, prefix=""):
    """The dotted path of each key in a JSON document. All the items of a list share one path."""
    keys = set()
    if isinstance(value, dict):
        for name, inner in value.items():
            path = prefix + re.sub(r"127\.0\.0\.1:\d+", "ADDRESS", name)
            keys |= {path, *keys_in_document(inner, f"{path}.")}
    elif isinstance(value, list):
        for inner in value:
            keys |= keys_in_document(inner, prefix)
    return keys


def keys_in_struct(struct_type):
    """For each JSON object that a struct can hold, by its dotted path: its keys, and the values of its enums."""
    objects = {}

    def visit(annotation, path, ancestors):
        arguments = typing.get_args(annotation)
        if typing.get_origin(annotation) is dict:
            visit(arguments[1], f"{path}.*", ancestors)
        elif arguments:
            for argument in arguments:
                visit(argument, path, ancestors)
        elif not isinstance(annotation, type) or annotation in ancestors:
            return
        elif issubclass(annotation, enum.Enum):
            objects.setdefault(path, set()).update(f"={member.value}" for member in annotation)
        elif issubclass(annotation, msgspec.Struct):
            for field in msgspec.structs.fields(annotation):
                objects.setdefault(path, set()).add(field.encode_name)
                visit(field.type, f"{path}.{field.encode_name}", (*ancestors, annotation))

    visit(struct_type, "", ())
    return objects


def metrics_in_page(text):
    """The type and the labels of each of the gateway's metrics."""
    metrics = {name: {kind} for name, kind in re.findall(r"(?m)^# TYPE (trilemma_\w+) (\w+)", text)}
    for name, labels in re.findall(r"(?m)^(trilemma_\w+)\{(.*)\}", text):
        family = name if name in metrics else name.rpartition("_")[0]
        metrics[family].update(re.findall(r'(\w+)="', labels))
    return metrics


def read_release():
    return json.loads(RELEASE_FILE.read_text())
