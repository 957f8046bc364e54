"""Reserves each attempt's money from its tenant's budget and its pool's cap, and works out what the attempt cost.

While the budget could pay for the longest reply many times over, an attempt reserves that and is left alone. Nearer the
end, a stream whose output can be seen is metered: it reserves a small step at a time. Any other attempt is bounded: it
gets a limit on output, and reserves all of that. Beside other requests its limit is a share of what is free, and a
reply that reaches such a provisional limit is requested again with all that is affordable.

The first half of this module plans how much to reserve. The second holds the reservations, learns from finished replies
what the plans need to know, and queues the requests whose money others hold. It has no clock and does no I/O.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import GatewayTarget, Ticket
from trilemma.gateway.messages import AdmissionRequest
from trilemma.gateway.setup import Pool, pool_output_traits
from trilemma.policy.limits import Amount, Denial
from trilemma.pricing.charging import price_record
from trilemma.pricing.price_lists import Prices
from trilemma.protocols.translation.requests import LIMIT_FIELDS
from trilemma.records.record import NO_BILLING, Billing, Failure, Record, normalize_tier, requested_tier

OVERDRAFT = 0.04  # the share of a budget that covers the error of estimates
STEP_OF_BUDGET = 0.0002  # the share of a budget that a metered stream reserves at a time
_MIN_STEP_TOKENS = 8
_MAX_STEP_TOKENS = 2048

_UNSEEN_INPUT = 200_000  # tokens that a backend may read beyond the body
_UNSEEN_TOOL_CALLS = 10
_UNSEEN_CALL_TOKENS = 8192  # many backends send a tool call only once it is whole

_PLENTY_FACTOR = 8
_FREE_BUDGET_DIVISOR = 16  # a provisional limit gets this fraction of the money that is free
_MAX_WASTED_SHARE = 0.25
_MIN_WHOLE_OUTPUT = 1024
_MIN_STREAMED_OUTPUT = 32_000  # a stream that has begun cannot be requested again
_UNLIMITED = Amount(requests=1)


def price_attempt(ticket: Ticket, record: Record | None, ledger: Ledger) -> Amount:
    """Returns what an attempt used of its tenant's account, and puts the cost in its record."""
    if record is None or record.input_tokens is None or ticket.target is None:
        return Amount(1)
    target = ticket.target
    now_unix = ledger.unix_clock()
    prices = target.pool.get_prices(target.model, now_unix)
    record.billing = _resolve_billing(record, target.model, prices, attempt_tier(ticket, target.pool.config))
    tokens = _billed_tokens(record)
    priced = price_record(prices, now_unix, record)
    if priced is None:
        return Amount(1, tokens)
    usd = priced.usd
    record.cost_usd = round(usd, 12)
    record.unpriced = priced.unpriced or None
    # An attempt that a backend failed, and that goes on elsewhere, has neither output nor an error in its record.
    if ticket.replica_share and (record.output_tokens is not None or record.error):
        usd = ticket.replica_share.usd()
        record.replica_usd = round(usd, 12)
    return Amount(1, tokens, usd)


def attempt_tier(ticket: Ticket, pool: Pool) -> str | None:
    """Returns the tier or speed that an attempt asks its backend for. A pool's own `body` comes before the client's."""
    tier = requested_tier(pool.body) if pool.body else None
    if tier:
        return tier
    if ticket.request.surcharges.tier and (pool.dialect == "openai" or ticket.request.api == "anthropic"):
        return normalize_tier(ticket.request.surcharges.tier)
    return None


def _resolve_billing(record: Record, model: str, prices: Prices | None, tier: str | None) -> Billing | None:
    """Returns a reply's billing details, without the model if that is the requested one.

    Where the reply names no tier, the requested one counts.
    """
    billing = record.billing or NO_BILLING
    if billing.model == model:
        billing = replace(billing, model=None)
    if tier and prices and not billing.names_a_tier and (tier in prices.tiers or tier in prices.factors):
        billing = replace(billing, tiers=(tier, *billing.tiers))
    return None if billing == NO_BILLING else billing


def _billed_tokens(record: Record) -> int:
    if record.billing and record.billing.iterations:
        return sum(call.input_tokens + call.output_tokens for call in record.billing.iterations)
    return (record.input_tokens or 0) + (record.output_tokens or 0)


def estimate_reservation(
    ledger: Ledger, name: str, request: AdmissionRequest, targets: Iterable[GatewayTarget], assumed_output: int
) -> Amount | None:
    """Returns the request and the tokens to reserve, or None if a budget needs a price that is unknown."""
    account = ledger.accounts[name]
    if not account.is_limited:
        return _UNLIMITED
    limits = account.limits
    if limits.budgets and any(target.pool.get_prices(target.model, ledger.unix_clock()) is None for target in targets):
        return None
    output_tokens = assumed_output if request.output_tokens is None else request.output_tokens
    tokens = request.input_tokens + request.choices * output_tokens
    if limits.tokens and request.output_tokens is None:  # our own assumption must not make it too large
        tokens = max(request.input_tokens, min(tokens, int(limits.tokens.amount)))
    return Amount(1, tokens)


class BudgetBalance(NamedTuple):
    """One account's money. `reserved_usd` is part of `left_usd`, and `holds` counts the attempts that reserve it."""

    budget_usd: float
    left_usd: float
    reserved_usd: float
    holds: int


class PriceQuote(NamedTuple):
    """The price of one request on one model, for any length of output. `max_input_tokens` is an upper estimate."""

    prices: Prices
    request: AdmissionRequest
    max_input_tokens: int
    pool_tier: str | None = None  # the service tier that the pool's settings put in every request

    def usd(self, output_tokens: int) -> float:
        """Returns the most that the body's input and this much output for each choice can cost."""
        return self._price(self.max_input_tokens, output_tokens)

    def worst_usd(self, output_tokens: int) -> float:
        """Returns the same as `usd`, plus the most that the backend may read beyond the body."""
        if not self.request.hints.has_unseen_input:
            return self.usd(output_tokens)
        tools_usd = _UNSEEN_TOOL_CALLS * self.prices.max_tool_call_cost()
        return self._price(self.max_input_tokens + _UNSEEN_INPUT, output_tokens) + tools_usd

    def affordable(self, balance: BudgetBalance, longest: int) -> int:
        """Returns the most output, up to `longest`, that the balance can pay for, or -1 if not even the input."""

        def is_too_expensive(output_tokens: int) -> bool:
            if self._price(self.request.input_tokens, output_tokens) > balance.left_usd + 1e-12:
                return True
            return self.usd(output_tokens) > balance.left_usd + OVERDRAFT * balance.budget_usd

        if not is_too_expensive(longest):
            return longest
        return bisect.bisect_left(range(longest), True, key=is_too_expensive) - 1

    def output_within(self, usd: float, longest: int) -> int:
        """Returns the output, up to `longest`, that adds this much to the input's cost."""
        return bisect.bisect_right(range(1, longest + 1), self.usd(0) + usd, key=self.usd)

    def _price(self, input_tokens: int, output_tokens: int) -> float:
        surcharges = self.request.surcharges
        return self.prices.max_cost(
            input_tokens,
            output_tokens * self.request.choices,
            tier=self.pool_tier or surcharges.tier,
            region=surcharges.region,
            media=surcharges.media,
            long_cache=surcharges.long_cache,
        )


class SpendingPlan(NamedTuple):
    """What an attempt reserves at first, and the limit on output that it is sent with.

    With a `meter_step`, it reports each time that it has written about so many more tokens.
    """

    usd: float
    output_cap: int | None = None
    is_provisional: bool = False
    meter_step: int = 0
    max_output: int | None = None  # of a metered stream that has a limit


def plan_spending(
    quote: PriceQuote, balances: list[BudgetBalance], *, longest: int, is_visible: bool, long_reply: int | None
) -> SpendingPlan | int:
    """Returns the plan for a budget that is near its end, or the index of a balance that cannot pay for the request.

    `longest` is the request's limit on output, or else the model's. `long_reply` is the length of a long one for
    this tenant, or None if the request is to get all that the budget can pay for.
    """
    affordable = longest
    for number, balance in enumerate(balances):
        affordable = quote.affordable(balance, affordable)
        if affordable < min(quote.request.hints.min_output_tokens, longest):
            return number
    if is_visible:
        step_usd = STEP_OF_BUDGET * min(balance.budget_usd for balance in balances)
        step = max(_MIN_STEP_TOKENS, quote.output_within(step_usd, _MAX_STEP_TOKENS) * quote.request.choices)
        cap = affordable if affordable < longest else None
        first_tokens = min(affordable, max(1, step // quote.request.choices))
        if quote.request.hints.has_tools:
            first_tokens = min(affordable, _UNSEEN_CALL_TOKENS)
        first_usd = _reserved_usd(quote, first_tokens, balances)
        max_output = affordable if cap or quote.request.output_tokens else None
        return SpendingPlan(first_usd, cap, meter_step=step, max_output=max_output)
    output = affordable
    if long_reply is not None:
        output = _provisional_output(quote, balances, affordable, long_reply)
    return SpendingPlan(_reserved_usd(quote, output, balances), output or None, is_provisional=output < affordable)


def _provisional_output(quote: PriceQuote, balances: list[BudgetBalance], affordable: int, long_reply: int) -> int:
    """Returns a share of what is free, or all that is affordable if a wasted attempt would use up much of the rest."""
    request = quote.request
    min_output = _MIN_STREAMED_OUTPUT if request.streams else max(_MIN_WHOLE_OUTPUT, long_reply)
    min_output = max(min_output + request.hints.thinking_tokens, request.hints.min_output_tokens)
    left_usd = min(balance.left_usd for balance in balances)
    if not request.streams and quote.usd(min_output) > _MAX_WASTED_SHARE * left_usd:
        return affordable
    free_usd = min(balance.left_usd - balance.reserved_usd for balance in balances)
    share = quote.output_within(free_usd / _FREE_BUDGET_DIVISOR, affordable)
    # Rounded down to a power of two, so that a backend that refuses it is not offered one just below it next.
    return min(affordable, max(min_output, 2 ** share.bit_length() // 2))


def has_plenty(balances: list[BudgetBalance], usd: float) -> bool:
    """Says whether every balance could pay this many times over, for each attempt in flight."""
    return all(
        usd * _PLENTY_FACTOR * (balance.holds + 1) <= balance.left_usd - balance.reserved_usd for balance in balances
    )


def _reserved_usd(quote: PriceQuote, output_tokens: int, balances: list[BudgetBalance]) -> float:
    """Returns what to reserve for so much output.

    Unseen input reserves up to all that is left, so near the end such a request runs alone and is not rejected.
    """
    left_usd = min(balance.left_usd for balance in balances)
    return max(quote.usd(output_tokens), min(quote.worst_usd(output_tokens), left_usd))


OnDenied = Callable[[str, Denial], None]  # gets the account that denied

_DEFAULT_MAX_OUTPUT = 128_000  # of a model whose own maximum is unknown
_STREAM_OVERDRAFT = 0.02
_HEADROOM = 0.25  # of what is left, kept from new attempts so that streams in flight can go on
_ESTIMATE_ERROR = 1.03  # a stream further beyond its limit than this is not keeping to it
_NEARLY_MODEL_LIMIT = 1.005
_RESERVED = Denial("budget", 1.0)
_MAX_MODELS = 1024

# Learning from replies.
_SMOOTHING = 0.1
_MIN_TELLING_INPUT = 1000  # below this, a chat template outweighs the text
_MAX_INPUT_FACTOR = 5.0
_LONG_REPLY = 8192
_HIDDEN_FACTOR = 1.5
_HIDDEN_TOKENS = 64
_TOKENS_TO_REGAIN_TRUST = 1_000_000

# Waiting for money.
_MAY_BE_PASSED_FOR_S = 2.0
_WOKEN_PER_TICK = 32  # of one account


@dataclass
class ModelUsage:
    """What replies have shown about one model in one pool."""

    tokens_until_trusted: int = _HIDDEN_TOKENS
    tokens_per_s: float = 0.0  # of its replies, from the request to the end
    rejected_cap: int | None = None  # a limit on output that is above its own

    @property
    def streams_all_output(self) -> bool:
        """Says whether streams have shown that metering them would see all that is billed."""
        return self.tokens_until_trusted <= 0

    def note_pace(self, tokens_per_s: float) -> None:
        earlier = self.tokens_per_s or tokens_per_s
        self.tokens_per_s = earlier + _SMOOTHING * (tokens_per_s - earlier)

    def note_stream(self, seen_tokens: int, billed_tokens: int) -> None:
        """Compares the output that a stream showed with what was billed. Hidden output ends the trust in metering."""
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
    attempts: int = 0
    expected_usd: float = 0.0

    @property
    def long_reply(self) -> int:
        """Returns a length that few of its replies reach."""
        if self.longest_output is None:
            return _LONG_REPLY
        return int(2 * self.longest_output)

    def learn(self, request: AdmissionRequest, input_tokens: int, output_tokens: int) -> None:
        """Learns from a reply's true token counts."""
        if request.output_tokens != 0:
            tokens = output_tokens / request.choices
            self.usual_output = tokens + (1 - _SMOOTHING) * ((self.usual_output or tokens) - tokens)
            self.longest_output = max(tokens, (self.longest_output or 0.0) * (1 - _SMOOTHING / 10))
        self.input_factor = max(1.0, self.input_factor * (1 - _SMOOTHING))
        if request.hints.max_input_tokens >= _MIN_TELLING_INPUT and not request.hints.has_unseen_input:
            factor = min(_MAX_INPUT_FACTOR, input_tokens / request.hints.max_input_tokens)
            self.input_factor = max(self.input_factor, factor)


@dataclass
class _AttemptFunds:
    """What one attempt holds."""

    quote: PriceQuote
    plan: SpendingPlan
    route: tuple[str, str]  # its pool and model
    model: ModelUsage
    accounts: list[str]
    covered_usd: float
    expected_usd: float
    holds: list[tuple[str, Amount]] = field(default_factory=list)


class Budgets:
    """Holds the money of every attempt that a budget or a spending cap applies to."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._funds: dict[Ticket, _AttemptFunds] = {}
        self._timed: dict[Ticket, float] = {}  # attempts that pay for a replica's time, each with its step in dollars
        self._usage = defaultdict[str, AccountUsage](AccountUsage)
        self._models: dict[tuple[str, str], ModelUsage] = {}
        self.waiting = BudgetQueue()

    def reserve(
        self,
        ticket: Ticket,
        target: GatewayTarget,
        assumed_output: int,
        on_reserved: Callable[[SpendingPlan | None], None],
        on_denied: OnDenied,
    ) -> None:
        """Calls `on_reserved` with the attempt's plan once its money is held, or with None if no budget applies."""
        accounts = [
            name for name in (ticket.account, target.pool.account) if self._ledger.accounts[name].limits.budgets
        ]
        prices = target.pool.get_prices(target.model, self._ledger.unix_clock()) if accounts else None
        if prices is None:
            on_reserved(None)
            return
        request = ticket.request
        usage = self._usage[ticket.account]
        max_input_tokens = int(max(request.input_tokens, request.hints.max_input_tokens) * usage.input_factor)
        quote = PriceQuote(prices, request, max_input_tokens, attempt_tier(ticket, target.pool.config))
        model = self._model(target)
        balances = [self._balance(name) for name in accounts]
        plan = self._plan(ticket, target, quote, model, balances)
        if isinstance(plan, int):
            on_denied(accounts[plan], self._exhausted(accounts[plan], quote.usd(1)))
            return
        for name in accounts:
            if self.waiting.blocks(ticket, name, ticket.started_s):
                on_denied(name, _RESERVED)
                return
        expected_usd = 0.0
        if plan.meter_step:
            usual_tokens = int(usage.usual_output or assumed_output)
            expected_usd = max(0.0, quote.usd(min(usual_tokens, request.output_tokens or usual_tokens)) - plan.usd)
        funds = _AttemptFunds(quote, plan, (target.pool.name, target.model), model, accounts, plan.usd, expected_usd)
        self._funds[ticket] = funds
        if ticket.replica_share and accounts[0] == ticket.account:
            self._timed[ticket] = STEP_OF_BUDGET * balances[0].budget_usd
        wanted = []
        for name, balance in zip(accounts, balances, strict=True):
            self._usage[name].attempts += 1
            self._usage[name].expected_usd += expected_usd
            overdraft_usd = OVERDRAFT * balance.budget_usd
            headroom_usd = overdraft_usd + max(_HEADROOM * balance.left_usd, self._usage[name].expected_usd)
            wanted.append((name, self._amount(plan.usd, overdraft_usd, headroom_usd)))
        self._take(ticket, funds, wanted, partial(on_reserved, plan), partial(self._plan_denied, on_denied))

    def _plan_denied(self, on_denied: OnDenied, account: str, denial: Denial) -> None:
        """Passes a denial on. If the account has changed since the plan was made, a new plan may fit."""
        if denial.limit == "budget" and self._ledger.is_remote:
            denial = _RESERVED
        on_denied(account, denial)

    def meter(self, ticket: Ticket, output_tokens: int, on_denied: OnDenied) -> None:
        """Reserves a stream's next step, beyond the output that it has written."""
        funds = self._funds.get(ticket)
        if funds is None:
            return
        tokens_per_choice = math.ceil((output_tokens + funds.plan.meter_step) / ticket.request.choices)
        limit = funds.plan.max_output
        if limit and output_tokens <= (limit * _ESTIMATE_ERROR + 1) * ticket.request.choices:
            tokens_per_choice = min(tokens_per_choice, limit)
        self._extend(ticket, funds, funds.quote.usd(tokens_per_choice), funds.accounts, on_denied)

    def meter_replica_time(self, on_denied: Callable[[Ticket, str, Denial], None]) -> None:
        """Reserves from each tenant what its attempts' shares of replicas have come to. Pools pay for theirs anyway."""
        for ticket, step_usd in list(self._timed.items()):
            funds = self._funds[ticket]
            if ticket.replica_share is None:
                continue
            usd = ticket.replica_share.usd()
            if usd >= funds.covered_usd + step_usd:
                self._extend(ticket, funds, usd, [ticket.account], partial(on_denied, ticket))

    def release(self, ticket: Ticket, used_usd: float) -> None:
        """Frees an attempt's money. What it cost is charged to its tenant now, or else noted as owed."""
        funds = self._funds.pop(ticket, None)
        self._timed.pop(ticket, None)
        if funds is not None:
            self._expect_less(funds, funds.expected_usd)
            for name in funds.accounts:
                self._usage[name].attempts -= 1
            for name, held in funds.holds:
                if name == ticket.account:
                    self._ledger.settle(name, held, Amount(usd=used_usd))
                    used_usd = 0.0
                else:
                    self._ledger.settle(name, held, Amount())
        ticket.owed_usd += used_usd

    def learn(self, ticket: Ticket, record: Record, seen_tokens: int) -> None:
        """Compares an attempt's estimates with the backend's counts. `seen_tokens` is 0 for a whole reply."""
        funds = self._funds.get(ticket)
        if funds is None or record.tokens_estimated or record.input_tokens is None or record.output_tokens is None:
            return
        request = ticket.request
        self._usage[ticket.account].learn(request, record.input_tokens, record.output_tokens)
        model = funds.model
        if record.e2e_ms > record.held_ms:
            model.note_pace(record.output_tokens / (record.e2e_ms - record.held_ms) * 1000)
        if seen_tokens and not request.hints.may_hide_output:
            model.note_stream(seen_tokens, record.output_tokens)
        rejected_cap = ticket.rejected_caps.get(funds.route)
        # After a long prompt, a rejected limit says little about other requests.
        if rejected_cap and record.input_tokens < rejected_cap * OVERDRAFT:
            model.rejected_cap = rejected_cap
        if model.rejected_cap and record.output_tokens > model.rejected_cap * request.choices:
            model.rejected_cap = None

    def estimate_unseen(self, ticket: Ticket, record: Record, now_s: float) -> None:
        """Puts in the record what a whole reply that was given up had probably written, at its model's usual pace."""
        funds = self._funds.get(ticket)
        request = ticket.request
        if funds is None or request.streams or record.input_tokens is None or record.output_tokens:
            return
        was_given_up = record.error in (Failure.CANCELLED, Failure.TIMEOUT)
        if record.tokens_estimated and was_given_up and request.output_tokens != 0:
            max_tokens = request.choices * (funds.plan.output_cap or request.output_tokens or _DEFAULT_MAX_OUTPUT)
            written = int(funds.model.tokens_per_s * (now_s - ticket.started_s))
            record.output_tokens = min(max_tokens, written) or record.output_tokens

    def note_outgrown(self, ticket: Ticket, record: Record) -> None:
        """Notes that a reply reached its provisional limit, so that neither it nor the next like it does again."""
        ticket.has_outgrown_cap = True
        usage = self._usage[ticket.account]
        usage.longest_output = max(
            usage.longest_output or 0.0, 2 * (record.output_tokens or 0) / ticket.request.choices
        )

    def note_cap_rejected(self, ticket: Ticket) -> None:
        """Notes that a backend rejected our limit as above its own, which then bounds the reply there."""
        funds = self._funds[ticket]
        if funds.plan.output_cap:
            ticket.rejected_caps[funds.route] = funds.plan.output_cap

    def may_be_refunded(self, account: str) -> bool:
        """Says whether a request that was denied for what others hold could get its money later."""
        is_reserved = self._ledger.accounts[account].reserved_usd > 0
        return is_reserved or self._ledger.is_remote or account in self.waiting.lines

    def _plan(
        self, ticket: Ticket, target: GatewayTarget, quote: PriceQuote, model: ModelUsage, balances: list[BudgetBalance]
    ) -> SpendingPlan | int:
        """Returns the attempt's plan, or the index of a balance that cannot pay for it."""
        request = ticket.request
        traits = pool_output_traits(target.pool.config, target.model)
        rejected_cap = ticket.rejected_caps.get((target.pool.name, target.model)) or model.rejected_cap
        model_limits = [tokens for tokens in (rejected_cap, traits.max_output_tokens) if tokens]
        model_longest = min(model_limits, default=_DEFAULT_MAX_OUTPUT)
        limit = _effective_output_limit(target.pool.config, request)
        longest = model_longest if limit is None else min([limit, *model_limits])
        # A backend may not keep to the request's limit under the name that the client gave it.
        if has_plenty(balances, quote.worst_usd(max(longest, model_longest) if longest else 0)):
            return SpendingPlan(quote.worst_usd(longest))
        has_waiters = ticket.account in self.waiting.lines or target.pool.account in self.waiting.lines
        has_rivals = has_waiters or any(balance.reserved_usd for balance in balances)
        usage = self._usage[ticket.account]
        # A whole reply can be requested again, so once the tenant's lengths are known it leaves room for others.
        is_predictable = not request.streams and usage.longest_output is not None
        long_reply = None
        if (has_rivals or is_predictable) and not ticket.has_outgrown_cap:
            long_reply = usage.long_reply
        is_visible = (
            request.streams
            and model.streams_all_output
            and not (traits.hides_reasoning or request.hints.may_hide_output)
        )
        plan = plan_spending(quote, balances, longest=longest, is_visible=is_visible, long_reply=long_reply)
        if (
            isinstance(plan, SpendingPlan)
            and model_limits
            and (plan.output_cap or 0) * _NEARLY_MODEL_LIMIT >= model_longest
        ):
            return plan._replace(output_cap=None)  # the model's own limit is as good
        return plan

    def _extend(
        self, ticket: Ticket, funds: _AttemptFunds, usd: float, accounts: list[str], on_denied: OnDenied
    ) -> None:
        """Raises what an attempt has reserved to `usd`."""
        more_usd = usd - funds.covered_usd
        if more_usd <= 0:
            return
        funds.covered_usd = usd
        self._expect_less(funds, min(more_usd, funds.expected_usd))
        wanted = [
            (name, self._amount(more_usd, _STREAM_OVERDRAFT * self._balance(name).budget_usd))
            for name in accounts
            if self._ledger.accounts[name].limits.budgets
        ]
        self._take(ticket, funds, wanted, lambda: None, on_denied)

    def _take(
        self,
        ticket: Ticket,
        funds: _AttemptFunds,
        wanted: list[tuple[str, Amount]],
        on_reserved: Callable[[], None],
        on_denied: OnDenied,
    ) -> None:
        """Takes from each account in turn. The answer may come after the attempt has ended."""
        if not wanted:
            on_reserved()
            return
        name, amount = wanted[0]

        def on_answer(denial: Denial | None) -> None:
            if self._funds.get(ticket) is not funds:
                if not denial:
                    self._ledger.settle(name, amount, Amount())
            elif denial:
                on_denied(name, denial)
            else:
                funds.holds.append((name, amount))
                self._take(ticket, funds, wanted[1:], on_reserved, on_denied)

        self._ledger.take(name, amount, on_answer)

    def _amount(self, usd: float, overdraft_usd: float, headroom_usd: float = 0.0) -> Amount:
        """Returns a reservation. A balance is this gateway's share, and the ledger's margins are the whole budget's."""
        sharers = self._ledger.sharers
        return Amount(0, 0, usd, overdraft_usd * sharers, headroom_usd * sharers)

    def _expect_less(self, funds: _AttemptFunds, usd: float) -> None:
        funds.expected_usd -= usd
        for name in funds.accounts:
            self._usage[name].expected_usd -= usd

    def _balance(self, name: str) -> BudgetBalance:
        account = self._ledger.accounts[name]
        left_usd = account.left_usd(self._ledger.unix_clock(), self._ledger.sharers)
        budget_usd = min(account.limits.budgets.values()) / self._ledger.sharers
        return BudgetBalance(budget_usd, left_usd, account.reserved_usd, self._usage[name].attempts)

    def _exhausted(self, name: str, usd: float) -> Denial:
        """Returns the denial for a request that costs more than is left, with the time until that may change."""
        denial = self._ledger.accounts[name].find_denial(self._ledger.unix_clock(), Amount(0, 0, usd))
        if denial and denial.limit == "budget":
            return denial._replace(is_final=True)
        return Denial("budget", 1.0, is_final=True)

    def _model(self, target: GatewayTarget) -> ModelUsage:
        if len(self._models) >= _MAX_MODELS:
            self._models.clear()
        return self._models.setdefault((target.pool.name, target.model), ModelUsage())


def _effective_output_limit(pool: Pool, request: AdmissionRequest) -> int | None:
    """Returns a request's limit on output once the pool's `body` and `drop` have changed it."""
    if request.output_tokens == 0 or not (pool.body or pool.drop):
        return request.output_tokens
    stated = [tokens for name, tokens in pool.body.items() if name in LIMIT_FIELDS and isinstance(tokens, int)]
    if stated:
        return max(stated) if min(stated) > 0 else None
    return None if any(name in pool.drop for name in LIMIT_FIELDS) else request.output_tokens


class BudgetQueue:
    """Lists the requests that wait for money which others have reserved.

    Smaller requests may pass them at first. Once one has waited for a while, later ones wait behind it, or it could
    starve. A request stays listed until it is granted or ends. It `is_parked` except while it tries again.
    """

    def __init__(self) -> None:
        self.lines: dict[str, dict[Ticket, float]] = {}  # by account, the oldest first, each with when it began to wait

    def add(self, ticket: Ticket, account: str, now_s: float, max_waiting: int) -> bool:
        """Lists a request, unless the account's line is full."""
        if ticket.awaited_account != account:
            self.remove(ticket)
            if len(self.lines.get(account, ())) >= max_waiting:
                return False
            self.lines.setdefault(account, {})[ticket] = now_s
            ticket.awaited_account = account
        ticket.is_parked = True
        return True

    def remove(self, ticket: Ticket) -> None:
        """Takes a request off the list, if it is on it."""
        if ticket.awaited_account is not None:
            del self.lines[ticket.awaited_account][ticket]
            if not self.lines[ticket.awaited_account]:
                del self.lines[ticket.awaited_account]
            ticket.awaited_account = None
            ticket.is_parked = False

    def blocks(self, ticket: Ticket, account: str, now_s: float) -> bool:
        """Says whether an earlier request has waited for so long that this one must not pass it."""
        for other, since_s in self.lines.get(account, {}).items():
            if other is ticket or now_s - since_s < _MAY_BE_PASSED_FOR_S:
                return False
            if other.is_parked:
                return True
        return False

    def overdue(self, now_s: float, max_wait_s: float) -> list[Ticket]:
        """Returns the parked requests that have waited for too long, or for longer than their client allows."""
        late = []
        for line in self.lines.values():
            for ticket, since_s in line.items():
                allowed_s = max_wait_s if ticket.request.max_wait_s is None else ticket.request.max_wait_s
                if ticket.is_parked and now_s - since_s > min(allowed_s, max_wait_s):
                    late.append(ticket)
        return late

    def wake(self) -> Iterator[Ticket]:
        """Yields each account's oldest parked requests, which are to try again."""
        for line in list(self.lines.values()):
            parked = [ticket for ticket in line if ticket.is_parked]
            for ticket in parked[:_WOKEN_PER_TICK]:
                if ticket.is_parked:
                    ticket.is_parked = False
                    yield ticket
