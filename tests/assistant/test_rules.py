"""The local rules, and where they let text go."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.assistants import AssistantRig, bot, bot_section, chat, register_hook, sleeping_hook
from trilemma.assistant.request import StageError

KEY = "sk-" + "a1B2" * 8
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
FOUND = {
    "EMAIL": ["ada@example.org", "a.b+c@mail.example.co.uk", "ada\u200b@example.org", "ada\uff20example.org"],
    "CARD": ["4111 1111 1111 1111", "4111-1111-1111-1111", "378282246310005", "5555555555554444"],
    "IBAN": ["DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432", "BE68 5390 0754 7034"],
    "SSN": ["123-45-6789"],
    "IP": ["203.0.113.7", "2001:db8::ff00:42:8329"],
    "PHONE": ["+44 20 7946 0958", "(415) 555-0132", "415-555-0132", "+1 (415) 555-0132", "020 7946 0958"],
    "SECRET": [KEY, "AKIA" + "Q7" * 8, "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----"],
}
HARMLESS = [
    *("On 2026-12-25 at 10:30, order 4111 1111 1111 1112 cost 1,234.56", "pi is 3.4111111111111111", "std::vector"),
    *(
        "My password is wrong.",
        "the risk-adjusted-return-on-capital-model",
        "Python 3.11.7",
        "logo@2x.png",
        "password: forgotten what it is",
        "order 4155550134",
        "\uff57\uff49\uff44\uff45 ½ café",
    ),
]


@pytest.fixture
def redacting():
    return AssistantRig(bot_section("rules", redact=["personal", "secret", "media"]))


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in FOUND.items() for text in texts])
def test_each_kind_is_redacted(redacting, kind, text):
    redacting.ask(f"Mine is {text}, okay then?")
    assert redacting.prompt == chat(f"Mine is [{kind}], okay then?")


@pytest.mark.parametrize("text", HARMLESS)
def test_other_text_stays_as_it_came(redacting, text):
    redacting.ask(text)
    assert redacting.prompt == chat(text)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([text for texts in FOUND.values() for text in texts]), st.text(max_size=30), st.text(max_size=30)
)
def test_no_text_around_it_hides_it(redacting, text, before, after):
    redacting.ask(f"{before} {text} {after}")
    assert text not in redacting.prompt[0]["content"]


def test_the_whole_request_is_read(redacting):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"n": 4111111111111111, "t": f"a\n{KEY}"})}}
    messages = [
        {"role": "system", "content": "password=hunter2! at postgres://me:s3cret@db"},
        {"role": "user", "content": [{"type": "text", "text": "card 12 4111 1111 1111 1111 123"}, IMAGE]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "ada@example.org"},
    ]
    redacting.ask(messages, user="ada@example.org", metadata={"ada@example.org": ["203.0.113.7"]})
    sent = json.dumps(redacting.calls[0].fields)
    assert not [secret for secret in ("hunter2", "s3cret", "1111", "AAAA", KEY, "ada@", "203.") if secret in sent]
    assert json.loads(redacting.prompt[2]["tool_calls"][0]["function"]["arguments"]) == {
        "n": "[CARD]",
        "t": "a\n[SECRET]",
    }


def test_a_blocked_question_does_not_block_the_rest_of_its_chat():
    rig = AssistantRig(bot_section("rules", block=["secret"]))
    client = rig.ask(KEY)
    assert (client.request.trace.blocked_by, rig.calls) == ("secret", [])
    assert rig.ask(chat(KEY, client.text, "And now?")).outcome == "answered"
    assert rig.prompt == chat("And now?")
    assert rig.ask(chat(KEY, "Sure.", "And now?")).outcome == "blocked"


def test_rules_that_cannot_finish_send_nothing():
    rig = AssistantRig(bot_section("rules", redact=["slow"], patterns={"slow": "(a|aa)+$"}, deadline="50ms"))
    error = rig.ask("a" * 200 + "b").error
    assert type(error) is StageError
    assert error.stage == "rules"
    assert rig.calls == []


def guarded(*more, found="A passage."):
    return AssistantRig(
        bot(sensitive_model="private"),
        bot_section("rules", sensitive=["health", "media"], redact=["email"], patterns={"health": "(?i)diagnosis"}),
        bot_section("context", rewriter="helper"),
        bot_section("routing", small="small", picker="helper"),
        bot_section("plugins.local", function=sleeping_hook(0, found)),
        bot_section("scoring", sample="100%", rubric="Right?", judge="helper", deadline="1h"),
        *more,
        script=lambda call: '{"hard": false}',
    )


@pytest.mark.parametrize("first", ["My DIAGNOSIS is in.", [IMAGE]])
def test_a_sensitive_request_is_seen_only_by_its_model(serve, first):
    service = serve()
    rig = guarded(bot_section("plugins.remote", url=service.url))
    client = rig.ask(chat(first, "I see.", "What now?"))
    assert [(call.model, call.is_pinned) for call in rig.calls] == [("private", True)]
    assert service.calls == []
    assert client.outcome == "sensitive"
    assert client.degraded == ["skipped-remote"]
    assert client.request.trace.score is None


def test_what_a_plugin_finds_is_screened_too():
    rig = guarded(found="The diagnosis of ada@example.org")
    rig.ask()
    assert rig.models == ["helper", "private"]
    assert "diagnosis of [EMAIL]" in rig.prompt[-1]["content"]


def test_a_remote_guardrail_is_not_passed_by_being_sensitive():
    rig = guarded(bot_section("guardrail", model="helper"))
    assert (rig.ask("My diagnosis").error.stage, rig.calls) == ("guardrail", [])


@pytest.mark.parametrize(
    ("label", "text"), [("phone: ", "4155550134"), ("My SSN is ", "078051120"), ("password: ", "correcthorse")]
)
def test_a_label_gives_away_what_has_no_form(redacting, label, text):
    redacting.ask(label + text)
    assert redacting.prompt[0]["content"].startswith(label + "[")


def test_what_a_model_or_a_tool_said_is_redacted_and_blocks_nothing():
    rig = AssistantRig(bot_section("rules", block=["secret"]))
    assert rig.ask(chat("An example?", KEY, "Thanks.")).outcome == "answered"
    assert rig.prompt[1]["content"] == "[SECRET]"


def test_text_beside_an_image_is_read():
    rig = AssistantRig(bot_section("rules", redact=["email"]))
    rig.ask(chat([IMAGE | {"text": "ada@example.org"}]))
    assert rig.prompt == chat([IMAGE | {"text": "[EMAIL]"}])


def test_users_who_are_named_by_address_stay_apart():
    rig = AssistantRig(
        bot_section("rules", block=["email"]),
        bot_section("cache"),
        bot_section(
            "plugins.p", function=register_hook(lambda request: request["user"].partition("@")[0]), cacheable=True
        ),
    )
    assert [rig.ask(user=f"{name}@example.org").outcome for name in ("ada", "bob", "ada")][1:] == [
        "answered",
        "cached",
    ]
    assert "bob" in rig.prompt[0]["content"]
    assert rig.calls[-1].fields["user"] == "[EMAIL]"


@pytest.mark.parametrize("redact", [True, False])
def test_a_findings_address_is_screened_unless_its_plugin_is_exempt(redact):
    found = {"text": "Ask ada@example.org", "url": f"https://example.org/?key={KEY}"}
    rig = AssistantRig(
        bot_section("rules", redact=["secret", "email"]),
        bot_section("plugins.p", function=sleeping_hook(0, found), redact=redact),
    )
    assert (KEY.encode() in b"".join(rig.ask().parts), "ada@" in rig.prompt[0]["content"]) == (not redact,) * 2
