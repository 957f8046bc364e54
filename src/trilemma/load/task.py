"""A conversation or an agent's task under way: its history, and which calls come next. No clock or I/O.

The history holds the model's real answers, so a prefix cache works as it would in production.
A call that fails ends its task, once the calls beside it have ended.
"""

from collections import Counter

from trilemma.load.call import new_record
from trilemma.protocols.request import Fields, ModelRequest
from trilemma.records.record import Phase, Record
from trilemma.workload.requests import PlannedRequest, RequestComposer, chat_message


class Task:
    def __init__(
        self,
        request: PlannedRequest,
        phase: Phase,
        segment: str | None,
        composer: RequestComposer,
        *,
        sends_history: bool = True,
    ) -> None:
        self._sends_history = sends_history
        self._request, self._phase, self._segment, self._composer = request, phase, segment, composer
        self._steps = request.steps or []
        self._turn_calls = Counter[int]()
        for step in self._steps:
            self._turn_calls[step.turn] += step.calls
        self._opening = composer.opening(request)
        self._history: list[Fields] = []
        self._history_tokens = self._begun = self._in_turn = self._open = self._ended_at = 0
        self._answers: dict[int, str] = {}
        self._failed = False

    def next_calls(self) -> list[tuple[Record, ModelRequest]]:
        step, first = self._steps[self._begun], not self._begun
        self._in_turn = 1 if first or self._steps[self._begun - 1].turn != step.turn else self._in_turn + 1
        self._begun, self._open, self._answers = self._begun + 1, step.calls, {}
        calls = []
        for branch in range(step.calls):
            record = new_record(self._request, self._phase, self._segment)
            record.turn, record.turns, record.turn_calls = step.turn, self._steps[-1].turn, self._turn_calls[step.turn]
            record.step, record.branch = self._in_turn, branch + 1
            if first:
                ask = self._composer.opening(self._request, branch) if branch else self._opening
                if branch and self._request.prompts and not self._request.salted:  # the same prompt again
                    record.shared_tokens = step.input_tokens
            else:
                ask = self._later_ask(branch)
                record.asked_input_tokens = self._history_tokens * self._sends_history + step.input_tokens
                record.asked_output_tokens, record.shared_tokens = step.output_tokens, self._history_tokens
            calls.append((record, ask))
        self._history, self._history_tokens = calls[0][1].messages, self._history_tokens + step.input_tokens
        return calls

    def note_end(self, record: Record, answer: str, at: int) -> int | None:
        """Sets the record's `continues`. Gives when the next step is due, if this call was its last obstacle."""
        self._open, self._ended_at = self._open - 1, max(self._ended_at, at)
        self._failed |= record.error is not None
        self._answers[record.branch or 0] = answer
        self._history_tokens += max(0, (record.output_tokens or 0) - (record.reasoning_tokens or 0))
        record.continues = bool(self._open) or not (self._failed or self._begun == len(self._steps))
        if self._open or not record.continues:
            return None
        answers = "\n\n".join(self._answers[branch] for branch in sorted(self._answers))
        self._history = [
            *self._history,
            chat_message("assistant", answers if answers.strip() else "..."),
        ]  # blank is refused
        return self._ended_at + round(self._steps[self._begun].wait_s * 1e9)

    def _later_ask(self, branch: int) -> ModelRequest:
        step, opening = self._steps[self._begun - 1], self._opening
        text = step.text or self._composer.follow_up(f"{self._request.index}.{self._begun}.{branch}", step.input_tokens)
        messages = [*self._history, chat_message("user", text)]
        return ModelRequest(messages, step.output_tokens, opening.fields, None, opening.shared_characters, opening.name)
