"""Reserves each try's money from its tenant's budget and its pool's cap, and extends that as a stream flows."""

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
from trilemma.gateway.dispatch.budget_queue import BudgetQueue
from trilemma.gateway.dispatch.charges import asked_tier
from trilemma.gateway.dispatch.lanes import Stop
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.dispatch.usage import AccountUsage, ModelUsage
from trilemma.gateway.messages import Ask
from trilemma.gateway.setup import Pool
from trilemma.gateway.translation.capabilities import output_traits
from trilemma.gateway.translation.parameters import LIMIT_FIELDS
from trilemma.policy.allowance import Amount, Denial
from trilemma.records.record import Failure, Record

Denied = Callable[[str, Denial], None]  # is told the account that denied

_STREAM_OVERDRAFT = 0.02
_HEADROOM = 0.25  # of what is left, kept from new tries so that streams in flight can go on
_ESTIMATE_ERROR = 1.03  # a stream further beyond its limit than this is not keeping to it
_NEARLY = 1.005
_RESERVED = Denial("budget", 1.0)
_MOST_MODELS = 1024


@dataclass
class _Funds:
    """What one try holds."""

    quote: Quote
    plan: Plan
    route: tuple[str, str]  # its pool and model
    model: ModelUsage
    accounts: list[str]
    covered_usd: float
    expected_usd: float
    holds: list[tuple[str, Amount]] = field(default_factory=list)


class Budgets:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._funds: dict[Ticket, _Funds] = {}
        self._timed: dict[Ticket, float] = {}  # tries that pay for a replica's time, each with its step in dollars
        self._usage = defaultdict[str, AccountUsage](AccountUsage)
        self._models: dict[tuple[str, str], ModelUsage] = {}
        self.waiting = BudgetQueue()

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
        most_input_tokens = int(max(ask.input_tokens, ask.needs.most_input_tokens) * usage.input_factor)
        quote = Quote(prices, ask, most_input_tokens, asked_tier(ticket, stop.group.pool))
        model = self._model(stop)
        balances = [self._balance(name) for name in accounts]
        plan = self._plan(ticket, stop, quote, model, balances)
        if isinstance(plan, int):
            denied(accounts[plan], self._exhausted(accounts[plan], quote.usd(1)))
            return
        for name in accounts:
            if self.waiting.blocks(ticket, name, ticket.placed_s):
                denied(name, _RESERVED)
                return
        expected_usd = 0.0
        if plan.meter_step:
            usual_tokens = int(usage.usual_output or assumed_output)
            expected_usd = max(0.0, quote.usd(min(usual_tokens, ask.output_tokens or usual_tokens)) - plan.usd)
        funds = _Funds(quote, plan, (stop.group.name, stop.model), model, accounts, plan.usd, expected_usd)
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
        self._take(ticket, funds, wanted, partial(then, plan), partial(self._plan_denied, denied))

    def _plan_denied(self, denied: Denied, account: str, denial: Denial) -> None:
        """Passes a denial on. If the account has changed since the plan was made, a new plan may fit."""
        if denial.limit == "budget" and self._ledger.answers_late:
            denial = _RESERVED
        denied(account, denial)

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
        self._usage[ticket.account].learn(ask, record.input_tokens, record.output_tokens)
        model = funds.model
        if record.e2e_ms > record.held_ms:
            model.note_pace(record.output_tokens / (record.e2e_ms - record.held_ms) * 1000)
        if seen_tokens and not ask.needs.may_hide_output:
            model.note_stream(seen_tokens, record.output_tokens)
        refused_cap = ticket.refused_caps.get(funds.route)
        # After a long prompt, a refused limit says little about other requests.
        if refused_cap and record.input_tokens < refused_cap * OVERDRAFT:
            model.refused_cap = refused_cap
        if model.refused_cap and record.output_tokens > model.refused_cap * ask.choices:
            model.refused_cap = None

    def estimate_unseen(self, ticket: Ticket, record: Record, now_s: float) -> None:
        """Puts in the record what a whole reply that was given up had probably written, at its model's usual pace."""
        funds = self._funds.get(ticket)
        ask = ticket.ask
        if funds is None or ask.streams or record.input_tokens is None or record.output_tokens:
            return
        if record.tokens_estimated and record.error in (Failure.CANCELLED, Failure.TIMEOUT) and ask.output_tokens != 0:
            most = ask.choices * (funds.plan.output_cap or ask.output_tokens or LONGEST_OUTPUT)
            written = int(funds.model.tokens_a_second * (now_s - ticket.placed_s))
            record.output_tokens = min(most, written) or record.output_tokens

    def note_outgrown(self, ticket: Ticket, record: Record) -> None:
        """Notes that a reply reached its provisional limit, so that neither it nor the next like it does again."""
        ticket.has_outgrown_cap = True
        usage = self._usage[ticket.account]
        usage.longest_output = max(usage.longest_output or 0.0, 2 * (record.output_tokens or 0) / ticket.ask.choices)

    def note_cap_refused(self, ticket: Ticket) -> None:
        """Notes that a backend refused our limit as above its own, which then bounds the reply there."""
        funds = self._funds[ticket]
        if funds.plan.output_cap:
            ticket.refused_caps[funds.route] = funds.plan.output_cap

    def may_be_refunded(self, account: str) -> bool:
        """Says whether a request that was denied for what others hold could get its money later."""
        is_reserved = self._ledger.accounts[account].reserved_usd > 0
        return is_reserved or self._ledger.answers_late or account in self.waiting.lines

    def _plan(self, ticket: Ticket, stop: Stop, quote: Quote, model: ModelUsage, balances: list[Balance]) -> Plan | int:
        ask = ticket.ask
        traits = output_traits(stop.group.pool, stop.model)
        refused_cap = ticket.refused_caps.get((stop.group.name, stop.model)) or model.refused_cap
        model_limits = [tokens for tokens in (refused_cap, traits.max_output_tokens) if tokens]
        model_longest = min(model_limits, default=LONGEST_OUTPUT)
        limit = _limit_in(stop.group.pool, ask)
        longest = model_longest if limit is None else min([limit, *model_limits])
        # A backend may not keep to the request's limit under the name that the client gave it.
        if has_plenty(balances, quote.worst_usd(max(longest, model_longest) if longest else 0)):
            return Plan(quote.worst_usd(longest))
        has_company = any(balance.reserved_usd for balance in balances)
        has_company |= not self.waiting.lines.keys().isdisjoint((ticket.account, stop.group.account))
        usage = self._usage[ticket.account]
        # A whole reply can be asked for again, so once the tenant's lengths are known it leaves room for others.
        is_predictable = not ask.streams and usage.longest_output is not None
        long_reply = None
        if (has_company or is_predictable) and not ticket.has_outgrown_cap:
            long_reply = usage.long_reply
        is_visible = (
            ask.streams and model.streams_all_output and not (traits.hides_reasoning or ask.needs.may_hide_output)
        )
        plan = plan_try(quote, balances, longest=longest, is_visible=is_visible, long_reply=long_reply)
        if isinstance(plan, Plan) and model_limits and (plan.output_cap or 0) * _NEARLY >= model_longest:
            return plan._replace(output_cap=None)  # the model's own limit is as good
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

    def _model(self, stop: Stop) -> ModelUsage:
        if len(self._models) >= _MOST_MODELS:
            self._models.clear()
        return self._models.setdefault((stop.group.name, stop.model), ModelUsage())


def _limit_in(pool: Pool, ask: Ask) -> int | None:
    """Returns a request's limit on output once the pool's `body` and `drop` have changed it."""
    if ask.output_tokens == 0 or not (pool.body or pool.drop):
        return ask.output_tokens
    stated = [tokens for name, tokens in pool.body.items() if name in LIMIT_FIELDS and isinstance(tokens, int)]
    if stated:
        return max(stated) if min(stated) > 0 else None
    return None if any(name in pool.drop for name in LIMIT_FIELDS) else ask.output_tokens
