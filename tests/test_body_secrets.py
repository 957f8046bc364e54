"""Which body fields are secrets: those stay out of stored runs and off other hosts, and the others are left alone."""

import json
from pathlib import Path

import pytest

from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.settings import Settings, from_flags
from trilemma.loadgen.key_isolation import apply_variant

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
    return Settings(from_flags({"url": ["http://127.0.0.1:9"], "body": [json.dumps(body)]}))


def at_another_host(settings, notes):
    return apply_variant(settings, from_flags({"url": ["http://127.0.0.1:7"]}), settings["url"].origin, notes.append)


@pytest.mark.parametrize("body", ORDINARY)
def test_an_ordinary_field_is_sent_everywhere_and_stored(body):
    settings = settings_with(body)
    notes = []
    assert (at_another_host(settings, notes)["body"], notes) == ([body], [])
    endpoint = Endpoint(settings)
    assert (endpoint.describe(settings, "m")["body"], endpoint.secrets()) == (body, [])


@pytest.mark.parametrize(("body", "rest"), SECRETS)
def test_a_secret_goes_only_to_its_own_host(body, rest):
    settings = settings_with(body)
    notes = []
    assert at_another_host(settings, notes)["body"] == [rest]
    assert "the body field" in notes[0] and "hush" not in notes[0]
    endpoint = Endpoint(settings)
    assert "hush" not in json.dumps(endpoint.describe(settings, "m"))
    assert any("hush" in secret for secret in endpoint.secrets())
    assert settings["body"] == [body]


def test_a_templates_placeholder_is_no_secret():
    Path("own.toml").write_text(
        '[endpoint]\nurl = "http://127.0.0.1:9"\n'
        '[template]\nrequest = { code = "{{prompt}}", session_token = "{{id}}" }\nreply_text = "a"'
    )
    settings = Settings(from_flags({"url": ["http://127.0.0.1:7"]}), Path("own.toml"))
    assert settings["request_template"] == {"code": "{{prompt}}", "session_token": "{{id}}"}


def test_both_sides_of_a_comparison_get_the_same_request(cli, serve):
    servers = [serve(), serve()]
    flags = "--model m --warmup 0 --blocks 4 --requests 8 --body prompt_cache_key=rag --body api_key=hush --json"
    cli(f"compare {servers[0].url} {servers[1].url} {flags}")
    bodies = [server.calls[-1].json for server in servers]
    assert [(body["prompt_cache_key"], body.get("api_key")) for body in bodies] == [("rag", "hush"), ("rag", None)]
