"""Writes out what a dealt request asks for."""

import msgspec

from trilemma.wire.ask import SYSTEM_ROLES, Ask, Fields
from trilemma.workload.prompts import UNIQUE_WORDS, Prompts
from trilemma.workload.request import Request


class Composer:
    def __init__(self, prompts: Prompts, salt: str) -> None:
        self._prompts, self._salt = prompts, salt

    def opening(self, request: Request, branch: int = 0) -> Ask:
        """Its only call, or one of a task's first."""
        ask = Ask([], request.output_tokens, name=f"{self._salt}-{request.index}")
        name = f"{request.index}.{branch}" if branch else str(request.index)
        prefix = (
            self._prompts.passage(f"prefix {request.segment}", request.prefix_tokens) if request.prefix_tokens else ""
        )
        if request.prompts:
            self._own(ask, request, name, prefix)
        elif request.batch_size:
            each = request.input_tokens // request.batch_size
            ask.batch = [self._prompts.passage(f"{name}:{number}", each) for number in range(request.batch_size)]
            ask.messages = [said("user", ask.batch[0])]
        else:
            ask.messages = [said("user", " ".join(filter(None, [prefix, *self._synthetic(request, name)])))]
        ask.shared_characters = len(prefix)
        return ask

    def follow_up(self, name: str, tokens: int) -> str:
        return self._prompts.text(name, tokens)

    def _synthetic(self, request: Request, name: str) -> list[str]:
        left, pieces = request.input_tokens - request.prefix_tokens, []
        for block in request.blocks or ():
            pieces.append(self._prompts.passage(f"block {block}", min(left, request.block_tokens)))
            left -= min(left, request.block_tokens)
        return [*pieces, self._prompts.text(name, left)]

    def _own(self, ask: Ask, request: Request, name: str, prefix: str) -> None:
        texts = []
        for number, document in enumerate(request.prompts or ()):
            ask.messages, ask.fields = msgspec.json.decode(document)
            salt = self._prompts.passage(f"{name}:{number}", UNIQUE_WORDS) if request.salted else ""
            if opening := " ".join(filter(None, (prefix, salt))):
                _put_first(opening, ask.messages)
            if request.batch_size:
                texts += ask.texts
        ask.batch = texts or None


def said(role: str, text: str) -> Fields:
    return {"role": role, "content": text}


def _put_first(text: str, messages: list[Fields]) -> None:
    """After the system messages, which real traffic shares too."""
    message = next((message for message in messages if message["role"] not in SYSTEM_ROLES), messages[-1])
    content = message.get("content") or ""
    message["content"] = (
        [{"type": "text", "text": text}, *content] if isinstance(content, list) else f"{text} {content}"
    )
