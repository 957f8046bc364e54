"""Learns from finished replies what budgets need to know about an account's requests and a model's streams."""

from dataclasses import dataclass

from trilemma.gateway.messages import Ask

_MEMORY = 0.1
_LEAST_TELLING_INPUT = 1000  # below this, a chat template outweighs the text
_LARGEST_INPUT_FACTOR = 5.0
_LONG_REPLY = 8192
_HIDDEN_FACTOR = 1.5
_HIDDEN_TOKENS = 64
_TOKENS_TO_REGAIN_TRUST = 1_000_000


@dataclass
class ModelUsage:
    """What replies have shown about one model in one pool."""

    tokens_until_trusted: int = _HIDDEN_TOKENS
    tokens_a_second: float = 0.0  # of its replies, from the request to the end
    refused_cap: int | None = None  # a limit on output that is above its own

    @property
    def streams_all_output(self) -> bool:
        """Says whether streams have shown that metering them would see all that is billed."""
        return self.tokens_until_trusted <= 0

    def note_pace(self, tokens_a_second: float) -> None:
        earlier = self.tokens_a_second or tokens_a_second
        self.tokens_a_second = earlier + _MEMORY * (tokens_a_second - earlier)

    def note_stream(self, seen_tokens: int, billed_tokens: int) -> None:
        if billed_tokens > _HIDDEN_FACTOR * seen_tokens + _HIDDEN_TOKENS:
            self.tokens_until_trusted = _TOKENS_TO_REGAIN_TRUST
        else:
            self.tokens_until_trusted -= min(seen_tokens, billed_tokens)


@dataclass
class AccountUsage:
    """What one account's requests tend to use, and what its metered streams are still expected to."""

    usual_output: float | None = None
    longest_output: float | None = None  # of recent replies
    input_factor: float = 1.0  # by which its prompts pass their upper estimate
    tries: int = 0
    expected_usd: float = 0.0

    @property
    def long_reply(self) -> int:
        """Returns a length that few of its replies reach."""
        if self.longest_output is None:
            return _LONG_REPLY
        return int(2 * self.longest_output)

    def learn(self, ask: Ask, input_tokens: int, output_tokens: int) -> None:
        if ask.output_tokens != 0:
            tokens = output_tokens / ask.choices
            self.usual_output = tokens + (1 - _MEMORY) * ((self.usual_output or tokens) - tokens)
            self.longest_output = max(tokens, (self.longest_output or 0.0) * (1 - _MEMORY / 10))
        self.input_factor = max(1.0, self.input_factor * (1 - _MEMORY))
        if ask.needs.most_input_tokens >= _LEAST_TELLING_INPUT and not ask.needs.reads_more:
            factor = min(_LARGEST_INPUT_FACTOR, input_tokens / ask.needs.most_input_tokens)
            self.input_factor = max(self.input_factor, factor)
