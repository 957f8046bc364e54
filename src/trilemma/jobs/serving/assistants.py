"""[assistants.NAME] of a gateway's settings."""

from trilemma.assistant.settings import AssistantSettings, ValkeyConnection, describe_assistant, resolve_assistant
from trilemma.config.loading import load_table
from trilemma.config.values import Origin, ValueSource
from trilemma.gateway.setup import Pool, Sharing
from trilemma.jobs.serving.sections import Section

notes_on = describe_assistant


def assistant_of(name: str, section: Section, pools: list[Pool], sharing: Sharing | None) -> AssistantSettings:
    """Reads one assistant's section."""
    source = ValueSource(section.place("").rstrip("."), Origin.FILE, folder=str(section.folder))
    chat_pools = [pool for pool in pools if "chat" in pool.backends[0].routes]
    valkey = None
    if sharing:
        valkey = ValkeyConnection(**{field: getattr(sharing, field) for field in ValkeyConnection.__struct_fields__})
    return resolve_assistant(
        name,
        load_table(AssistantSettings, section._table, source),
        table=section._table,
        pools=pools,
        chat_models=list(dict.fromkeys(model for pool in chat_pools for model in pool.models)),
        valkey=valkey,
    )
