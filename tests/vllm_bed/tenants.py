"""Runs in vLLM's namespace. Sends one prompt as several tenants of a gateway, and prints vLLM's cache hits for each."""

import json
import re
import urllib.request

from tests.gateways import ThreadedGateway, pool, section
from tests.vllm_bed.launch import MODEL, URL

PROMPT = "The salary of each engineer is listed below. " * 40
MESSAGES = [{"role": "user", "content": "Go on."}]
# Each has its own first words, so that no API finds the blocks of another.
REQUESTS = {
    "chat/completions": {"messages": [{"role": "system", "content": f"Chat. {PROMPT}"}, *MESSAGES], "max_tokens": 2},
    "completions": {"prompt": PROMPT, "max_tokens": 2},
    "responses": {"instructions": f"Responses. {PROMPT}", "input": "Go on.", "max_output_tokens": 16},
    "messages": {"system": f"Messages. {PROMPT}", "messages": MESSAGES, "max_tokens": 2},
}
STEPS = {
    "first": ("hr", {}),
    "again": ("hr", {}),
    "other tenant": ("shop", {}),
    "own salt": ("hr", {"cache_salt": "ann"}),
    "own salt again": ("hr", {"cache_salt": "ann"}),
    "first sharer": ("east", {}),
    "second sharer": ("west", {}),
}


def cached_tokens():
    with urllib.request.urlopen(f"{URL}/metrics", timeout=60) as page:
        return float(re.search(r"(?m)^vllm:prefix_cache_hits_total\{.*\} (\S+)$", page.read().decode())[1])


def main():
    tenants = section("tenants.hr") + section("tenants.shop")
    sharers = section("tenants.east", shared_cache="sales") + section("tenants.west", shared_cache="sales")
    gateway = ThreadedGateway(pool("p", URL, health="none") + tenants + sharers)
    hits = {}
    for route, fields in REQUESTS.items():
        hits[route] = {}
        for step, (tenant, extra_fields) in STEPS.items():
            before = cached_tokens()
            answer = gateway.send("POST", f"/v1/{route}", {"model": MODEL} | fields | extra_fields, tenant)
            assert answer.status == 200, answer.body
            hits[route][step] = cached_tokens() - before
    gateway.stop()
    print(json.dumps(hits))


if __name__ == "__main__":
    main()
