"""Made-up traces whose right answers are known, and the example app."""

import contextlib
import itertools
import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EPOCH_NS = 1_790_000_000 * 10**9
CHAT = {"gen_ai.operation.name": "chat"}


def span(name, start, end, *children, **more):
    """Times are in ms from the trace's start."""
    return {"name": name, "start": start, "end": end, "children": children, **more}


def call(input_tokens, output_tokens, **more):
    return CHAT | {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens} | more


def lay(plan, ms, start=0.0, gap=0.0):
    """A plan is a name, ("+", ...), ("max", ...), or ("in", name, plan). Gives its spans and its end."""
    if isinstance(plan, str):
        return ([span(plan, start, start + ms[plan])], start + ms[plan]) if plan in ms else ([], start)
    if plan[0] == "in":
        children, end = lay(plan[2], ms, start + ms.get(plan[1], 0), gap)
        return [span(plan[1], start, end, *children)], end
    spans = []
    end = start
    for number, part in enumerate(plan[1:]):
        part_start = end + gap if plan[0] == "+" and number else start
        part_spans, part_end = lay(part, ms, part_start, gap)
        spans += part_spans
        end = max(end, part_end)
    return spans, end


def names_in(plan):
    if isinstance(plan, str):
        return [plan]
    parts = plan[2:] if plan[0] == "in" else plan[1:]
    return [name for part in parts for name in names_in(part)]


def draws(plan, count, seed=0):
    draw = random.Random(seed).lognormvariate
    return [{name: round(draw(3.5, 0.8), 3) for name in names_in(plan)} for _ in range(count)]


def rooted(plan, ms, gap=0.0, name="turn"):
    return lay(("in", name, plan), ms, gap=gap)[0][0]


def assistant(name="rerank", count=200):
    plan = ("+", ("max", "route", ("+", "context", "guard")), ("in", "retrieve", ("+", "search", name)), "answer")
    roots = [rooted(plan, ms) for ms in draws(plan, count)]
    for root in roots:
        answer = root["children"][-1]
        first_s = (answer["end"] - answer["start"]) / 2000
        answer["attributes"] = call(100, 10, **{"gen_ai.response.time_to_first_chunk": first_s, "llm.cost.total": 0.01})
    return roots


def rows_of(root, number):
    """OTLP's spans, each with its service beside it."""
    ids = itertools.count(1)
    waiting = [(root, "", "app")]
    zero = EPOCH_NS + number * 10**9
    while waiting:
        node, parent, service = waiting.pop()
        span_id = f"{node.get('id') or 1000 + next(ids):016x}"
        service = node.get("service", service)
        kinds = {int: "intValue", float: "doubleValue", str: "stringValue"}
        row = {
            "traceId": f"{number + 1:032x}",
            "spanId": span_id,
            "parentSpanId": f"{node['parent']:016x}" if "parent" in node else parent,
            "name": node["name"],
            "kind": node.get("kind", 1),
            "startTimeUnixNano": str(zero + round(node["start"] * 1e6)),
            "attributes": [{"key": k, "value": {kinds[type(v)]: v}} for k, v in node.get("attributes", {}).items()],
            "status": {"code": 2} if node.get("failed") else {},
        }
        yield service, row | ({} if node["end"] is None else {"endTimeUnixNano": str(zero + round(node["end"] * 1e6))})
        waiting += [(child, span_id, service) for child in node["children"]]


def document(root, number):
    def batch(service, rows):
        resource = {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]}
        return {"resource": resource, "scopeSpans": [{"spans": [row for _, row in rows]}]}

    return {
        "resourceSpans": list(itertools.starmap(batch, itertools.groupby(rows_of(root, number), lambda pair: pair[0])))
    }


def write(roots, path="traces.jsonl"):
    with Path(path).open("w") as file:
        file.writelines(json.dumps(document(root, number)) + "\n" for number, root in enumerate(roots))
    return path


def stages(explanation):
    """The first request type's stages, by label."""
    return {stage["stage"]: stage for stage in explanation.at("types.0.stages")}


def critical_path(explanation, group="all"):
    """The milliseconds of each stage on the first request type's critical path."""
    lines = explanation.at("types.0.critical_path")
    return {line["stage"]: pytest.approx(line[group]["ms"], abs=0.01) for line in lines}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def example_app(otlp_port, *flags):
    app = Path(__file__).parent.parent / "examples/traced_app.py"
    words = [sys.executable, app, "--port", "0", "--otlp-port", str(otlp_port), *flags]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env={"NO_PROXY": "*"}) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()
