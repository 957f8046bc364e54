"""Reserves each try's money from its tenant's budget and its pool's cap, and extends that as a stream flows.

A request that the budget could pay for, but for what others have reserved, waits here without a slot.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from trilemma.gateway.dispatch.budget_plans import (
    LONGEST_OUTPUT,
    OVERDRAFT,
    STEP_OF_BUDGET,
    Balance,
    Plan,
    Quote,
    has_plenty,
    plan_try,
)
from trilemma.gateway.dispatch.charges import asked_tier
from trilemma.gateway.dispatch.lanes import Stop
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.translation.capabilities import output_traits
from trilemma.policy.allowance import Amount, Denial
from trilemma.records.record import Record

Denied = Callable[[str, Denial], None]  # is told the account that denied

_STREAM_OVERDRAFT = 0.02
_HEADROOM = 0.25  # of what is left, kept from new tries so that streams in flight can go on
_ESTIMATE_ERROR = 1.03  # a stream further beyond its limit than this is not keeping to it
_GROWTH = 4
_MEMORY = 0.1
_LEAST_TELLING_INPUT = 1000  # below this, a chat template outweighs the text
_HIDDEN_FACTOR = 1.5
_HIDDEN_TOKENS = 64
_MOST_MODELS = 1024


@dataclass
class _Model:
    """What replies have shown about one model in one pool."""

    hides_output: bool = False
    seen_tokens: int = 0  # in streams whose count matched what could be seen of them
    refused_cap: int | None = None  # a limit on output that is above its own

    @property
    def streams_all_output(self) -> bool:
        """Says whether streams have shown that metering them would see all that is billed."""
        return self.seen_tokens >= _HIDDEN_TOKENS and not self.hides_output


@dataclass
class _Usage:
    """What one account's requests tend to use, and what its metered streams are still expected to."""

    output_tokens: float | None = None
    input_factor: float = 1.0  # by which its prompts pass their upper estimate
    tries: int = 0
    expected_usd: float = 0.0


@dataclass
class _Funds:
    """What one try holds."""

    quote: Quote
    plan: Plan
    model: _Model
    accounts: list[str]
    covered_usd: float
    expected_usd: float
    holds: list[tuple[str, Amount]] = field(default_factory=list)


class Budgets:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._funds: dict[Ticket, _Funds] = {}
        self._timed: dict[Ticket, float] = {}  # tries that pay for a replica's time, each with its step in dollars
        self._usage = defaultdict[str, _Usage](_Usage)
        self._models: dict[tuple[str, str], _Model] = {}
        self.waiting: dict[str, dict[Ticket, None]] = {}  # by account, the oldest first, until they are granted

    def reserve(
        self, ticket: Ticket, stop: Stop, assumed_output: int, then: Callable[[Plan | None], None], denied: Denied
    ) -> None:
        """Calls `then` with the try's plan once its money is held, or with None if no budget applies."""
        accounts = [name for name in (ticket.account, stop.group.account) if self._ledger.accounts[name].terms.budgets]
        prices = stop.group.prices_of(stop.model, self._ledger.unix()) if accounts else None
        if prices is None:
            then(None)
            return
        ask = ticket.ask
        usage = self._usage[ticket.account]
        most_input_tokens = int(max(ask.input_tokens, ask.most_input_tokens) * usage.input_factor)
        quote = Quote(prices, ask, most_input_tokens, asked_tier(ticket, stop.group.pool))
        model = self._model(stop)
        balances = [self._balance(name) for name in accounts]
        plan = self._plan(ticket, stop, quote, model, balances)
        if isinstance(plan, int):
            denied(accounts[plan], self._exhausted(accounts[plan], quote.usd(1)))
            return
        expected_usd = 0.0
        if plan.meter_step:
            usual_tokens = int(usage.output_tokens or assumed_output)
            expected_usd = max(0.0, quote.usd(min(usual_tokens, ask.output_tokens or usual_tokens)) - plan.usd)
        funds = _Funds(quote, plan, model, accounts, plan.usd, expected_usd)
        self._funds[ticket] = funds
        if ticket.replica_share and accounts[0] == ticket.account:
            self._timed[ticket] = STEP_OF_BUDGET * balances[0].budget_usd
        wanted = []
        for name, balance in zip(accounts, balances, strict=True):
            self._usage[name].tries += 1
            self._usage[name].expected_usd += expected_usd
            overdraft_usd = OVERDRAFT * balance.budget_usd
            headroom_usd = overdraft_usd + max(_HEADROOM * balance.left_usd, self._usage[name].expected_usd)
            wanted.append((name, self._amount(plan.usd, overdraft_usd, headroom_usd)))
        self._take(ticket, funds, wanted, partial(then, plan), denied)

    def meter(self, ticket: Ticket, output_tokens: int, denied: Denied) -> None:
        """Reserves a stream's next step, beyond the output that it has written."""
        funds = self._funds.get(ticket)
        if funds is None:
            return
        tokens_a_choice = -(-(output_tokens + funds.plan.meter_step) // ticket.ask.choices)
        limit = funds.plan.most_output
        if limit and output_tokens <= (limit * _ESTIMATE_ERROR + 1) * ticket.ask.choices:
            tokens_a_choice = min(tokens_a_choice, limit)
        self._extend(ticket, funds, funds.quote.usd(tokens_a_choice), funds.accounts, denied)

    def meter_replica_time(self, denied: Callable[[Ticket, str, Denial], None]) -> None:
        """Reserves from each tenant what its tries' shares of replicas have come to. Pools pay for theirs anyway."""
        for ticket, step_usd in list(self._timed.items()):
            funds = self._funds[ticket]
            if ticket.replica_share and (usd := ticket.replica_share.usd()) >= funds.covered_usd + step_usd:
                self._extend(ticket, funds, usd, [ticket.account], partial(denied, ticket))

    def release(self, ticket: Ticket, used_usd: float) -> None:
        """Frees a try's money. What it cost is charged to its tenant now, or else noted as owed."""
        funds = self._funds.pop(ticket, None)
        self._timed.pop(ticket, None)
        if funds is not None:
            self._expect_less(funds, funds.expected_usd)
            for name in funds.accounts:
                self._usage[name].tries -= 1
            for name, held in funds.holds:
                if name == ticket.account:
                    self._ledger.settle(name, held, Amount(usd=used_usd))
                    used_usd = 0.0
                else:
                    self._ledger.settle(name, held, Amount())
        ticket.owed_usd += used_usd

    def learn(self, ticket: Ticket, record: Record, seen_tokens: int) -> None:
        """Compares a finished try's estimates with the backend's own counts. `seen_tokens` is 0 for a whole reply."""
        funds = self._funds.get(ticket)
        if funds is None or record.tokens_estimated or record.input_tokens is None or record.output_tokens is None:
            return
        ask = ticket.ask
        usage = self._usage[ticket.account]
        if ask.output_tokens != 0:
            tokens = record.output_tokens / ask.choices
            usage.output_tokens = tokens + (1 - _MEMORY) * ((usage.output_tokens or tokens) - tokens)
        if ask.most_input_tokens >= _LEAST_TELLING_INPUT and not ask.reads_more:
            usage.input_factor = max(1.0, record.input_tokens / ask.most_input_tokens, usage.input_factor * 0.9)
        if seen_tokens and record.output_tokens > _HIDDEN_FACTOR * seen_tokens + _HIDDEN_TOKENS:
            funds.model.hides_output = True
        else:
            funds.model.seen_tokens += min(seen_tokens, record.output_tokens)
        # After a long prompt, a refused limit says little about other requests.
        if ticket.refused_cap and record.input_tokens < ticket.refused_cap * OVERDRAFT:
            funds.model.refused_cap = ticket.refused_cap
        if funds.model.refused_cap and record.output_tokens > funds.model.refused_cap * ask.choices:
            funds.model.refused_cap = None

    def change_cap(self, ticket: Ticket, *, was_too_low: bool) -> bool:
        """Notes that a try's limit on output was wrong, and says whether the next try can have a better one.

        If the backend refused it as above its own, then its own limit already bounds the reply.
        """
        plan = self._funds[ticket].plan
        if not was_too_low:
            ticket.refused_cap = plan.output_cap
            return True
        ticket.least_output = _GROWTH * (plan.output_cap or 0)
        return plan.is_provisional

    def wait(self, ticket: Ticket, account: str, most_waiting: int) -> bool:
        """Lists a request as waiting, if there is room and some reservation may yet give money back."""
        if ticket.waits_for == account:
            return self._may_be_refunded(account)
        self.stop_waiting(ticket)
        if not self._may_be_refunded(account) or len(self.waiting.get(account, ())) >= most_waiting:
            return False
        self.waiting.setdefault(account, {})[ticket] = None
        ticket.waits_for = account
        return True

    def stop_waiting(self, ticket: Ticket) -> None:
        if ticket.waits_for is not None:
            del self.waiting[ticket.waits_for][ticket]
            if not self.waiting[ticket.waits_for]:
                del self.waiting[ticket.waits_for]
            ticket.waits_for = None

    def _may_be_refunded(self, account: str) -> bool:
        return self._ledger.accounts[account].reserved_usd > 0 or self._ledger.sees_other_gateways

    def _plan(self, ticket: Ticket, stop: Stop, quote: Quote, model: _Model, balances: list[Balance]) -> Plan | int:
        ask = ticket.ask
        traits = output_traits(stop.group.pool, stop.model)
        refused_cap = ticket.refused_cap or model.refused_cap
        model_limits = [limit for limit in (refused_cap, traits.max_output_tokens) if limit]
        model_longest = min(model_limits, default=LONGEST_OUTPUT)
        longest = model_longest if ask.output_tokens is None else min([ask.output_tokens, *model_limits])
        # A backend may not keep to the request's limit under the name that the client gave it.
        if has_plenty(balances, quote.worst_usd(max(longest, model_longest) if longest else 0)):
            return Plan(quote.worst_usd(longest))
        is_alone = self.waiting.keys().isdisjoint((ticket.account, stop.group.account))
        is_alone = is_alone and not any(balance.reserved_usd for balance in balances)
        least_output = ticket.least_output
        if least_output is None and not is_alone:
            least_output = 0
        is_visible = ask.streams and model.streams_all_output and not traits.hides_reasoning
        plan = plan_try(quote, balances, longest=longest, is_visible=is_visible, least_output=least_output)
        if isinstance(plan, Plan) and plan.output_cap in model_limits:
            return plan._replace(output_cap=None)
        return plan

    def _extend(self, ticket: Ticket, funds: _Funds, usd: float, accounts: list[str], denied: Denied) -> None:
        """Raises what a try has reserved to `usd`."""
        more_usd = usd - funds.covered_usd
        if more_usd <= 0:
            return
        funds.covered_usd = usd
        self._expect_less(funds, min(more_usd, funds.expected_usd))
        wanted = [
            (name, self._amount(more_usd, _STREAM_OVERDRAFT * self._balance(name).budget_usd))
            for name in accounts
            if self._ledger.accounts[name].terms.budgets
        ]
        self._take(ticket, funds, wanted, lambda: None, denied)

    def _take(
        self, ticket: Ticket, funds: _Funds, wanted: list[tuple[str, Amount]], then: Callable[[], None], denied: Denied
    ) -> None:
        """Takes from each account in turn. The answer may come after the try has ended."""
        if not wanted:
            then()
            return
        name, amount = wanted[0]

        def answered(denial: Denial | None) -> None:
            if self._funds.get(ticket) is not funds:
                if not denial:
                    self._ledger.settle(name, amount, Amount())
            elif denial:
                denied(name, denial)
            else:
                funds.holds.append((name, amount))
                self._take(ticket, funds, wanted[1:], then, denied)

        self._ledger.take(name, amount, answered)

    def _amount(self, usd: float, overdraft_usd: float, headroom_usd: float = 0.0) -> Amount:
        """Returns a reservation. A balance is this gateway's share, and the ledger's margins are the whole budget's."""
        sharers = self._ledger.sharers
        return Amount(0, 0, usd, overdraft_usd * sharers, headroom_usd * sharers)

    def _expect_less(self, funds: _Funds, usd: float) -> None:
        funds.expected_usd -= usd
        for name in funds.accounts:
            self._usage[name].expected_usd -= usd

    def _balance(self, name: str) -> Balance:
        account = self._ledger.accounts[name]
        left_usd = account.left_usd(self._ledger.unix(), self._ledger.sharers)
        budget_usd = min(account.terms.budgets.values()) / self._ledger.sharers
        return Balance(budget_usd, left_usd, account.reserved_usd, self._usage[name].tries)

    def _exhausted(self, name: str, usd: float) -> Denial:
        """Returns the denial for a request that costs more than is left, with the time until that may change."""
        denial = self._ledger.accounts[name].denial(self._ledger.unix(), Amount(0, 0, usd))
        if denial and denial.limit == "budget":
            return denial._replace(lasts=True)
        return Denial("budget", 1.0, lasts=True)

    def _model(self, stop: Stop) -> _Model:
        if len(self._models) >= _MOST_MODELS:
            self._models.clear()
        return self._models.setdefault((stop.group.name, stop.model), _Model())
