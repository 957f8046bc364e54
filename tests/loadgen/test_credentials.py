"""Which body fields are secrets: those stay out of stored runs and off other hosts, and the others are left alone."""

import json
from pathlib import Path

import pytest

from tests.settings import from_flags, from_keywords
from trilemma.loadgen.credentials import apply_variant
from trilemma.loadgen.endpoint import Endpoint
from trilemma.project import PROJECT_FIELDS, read_keywords

SCHEMA = {"type": "object", "properties": {"password": {"type": "string"}, "api_key": {"enum": ["left", "right"]}}}
ORDINARY = [
    {"prompt_cache_key": "7f3a9c2e-11d4-4b7e-9a55-0c1f2e3d4a5b"},
    {"routing_key": "tenant-4217", "idempotencyKey": "a1b2c3d4e5f6", "region_key": "eu"},
    {"keywords": ["refund-2024"], "author": "ada.lovelace", "hotkey": "F5", "authority": "city-hall"},
    {"eos_token": "<|im_end|>", "stop_token": "END_OF_TEXT", "think_token": "<think>", "max_token": 5},
    {"requires_auth": True, "auth_mode": "none", "api_key": None},
    {"code": "print(1)", "signature": "def f(x): ..."},
    {"tools": [{"type": "file_search", "filters": {"type": "eq", "key": "cost_centre", "value": "7"}}]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "login", "schema": SCHEMA}}},
]
# Each with what is left of it.
SECRETS = [
    *(
        ({name: "hush"}, {})
        for name in ("api_key", "apiKey", "APIKey", "x-api-key", "access_token", "token", "clientSecret", "password")
    ),
    ({"app_token": "hush-4217-x"}, {}),
    ({"service_token": "hushhushhush"}, {}),
    ({"api_key_prod": "hush4217x9"}, {}),
    ({"headers": {"x-who": "Bearer hush"}}, {"headers": {}}),
    ({"key": "hush4217x9"}, {}),
    ({"note": "sk-hush4217hush4217hush"}, {}),
    ({"tags": ["a", "sk-hush4217hush4217hush", "b"]}, {"tags": ["a", "b"]}),
    ({"auth": {"user": "me", "pass": "hush"}}, {}),
    ({"properties": {"password": "hush"}}, {"properties": {}}),
    ({"tools": [{"type": "mcp", "authorization": "hush"}]}, {"tools": [{"type": "mcp"}]}),
]


def settings_with(body):
    return from_keywords(url="http://127.0.0.1:9", body=body)


def at_another_host(settings, notes):
    variant = read_keywords({"url": "http://127.0.0.1:7"}, PROJECT_FIELDS)
    return apply_variant(settings, variant, settings.endpoint.url.origin, notes.append)


@pytest.mark.parametrize("body", ORDINARY)
def test_an_ordinary_field_is_sent_everywhere_and_stored(body):
    settings = settings_with(body)
    notes = []
    assert (at_another_host(settings, notes).endpoint.body, notes) == ((body,), [])
    endpoint = Endpoint(settings)
    assert (endpoint.describe(settings, "m")["body"], endpoint.secrets()) == (body, [])


@pytest.mark.parametrize(("body", "rest"), SECRETS)
def test_a_secret_goes_only_to_its_own_host(body, rest):
    settings = settings_with(body)
    notes = []
    assert at_another_host(settings, notes).endpoint.body == (rest,)
    assert "the body field" in notes[0] and "hush" not in notes[0]
    endpoint = Endpoint(settings)
    assert "hush" not in json.dumps(endpoint.describe(settings, "m"))
    assert any("hush" in secret for secret in endpoint.secrets())
    assert settings.endpoint.body == (body,)


def test_a_templates_placeholder_is_no_secret():
    Path("service.toml").write_text(
        '[endpoint]\nurl = "http://127.0.0.1:9"\n'
        '[template]\nrequest = { code = "{{prompt}}", session_token = "{{id}}" }\nreply_text = "a"'
    )
    settings = from_flags("http://127.0.0.1:7", Path("service.toml"))
    assert settings.template.request.body == {"code": "{{prompt}}", "session_token": "{{id}}"}


@pytest.mark.slow
def test_both_sides_of_a_comparison_get_the_same_request(cli, serve):
    servers = [serve(), serve()]
    flags = "--model m --warmup 0 --blocks 4 --requests 8 --body prompt_cache_key=rag --body api_key=hush --json"
    cli(f"compare {servers[0].url} {servers[1].url} {flags}")
    bodies = [server.calls[-1].json for server in servers]
    assert [(body["prompt_cache_key"], body.get("api_key")) for body in bodies] == [("rag", "hush"), ("rag", None)]
