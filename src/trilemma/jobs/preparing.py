"""From settings to a run that is ready to start, with its golden set checked."""

from pathlib import Path
from typing import TYPE_CHECKING

from trilemma.jobs.bench import Bench
from trilemma.jobs.plan import Plan
from trilemma.jobs.settings import Notify, Settings
from trilemma.jobs.staffing import Measured
from trilemma.records.storage import check_unused

if TYPE_CHECKING:
    from trilemma.jobs.grading import Grading


def prepare(
    settings: Settings, out: Path | None, notify: Notify, *, simulated: bool = False, function: Measured | None = None
) -> Bench:
    """Finds the model too, where none is named."""
    if out is not None:
        check_unused(out)
    plan = Plan(settings, discover=True, function=function is not None)
    plan.choose_length()
    return Bench(plan, out, notify, simulated=simulated, function=function, grading=grading_for(plan, notify))


def grading_for(plan: Plan, notify: Notify, *, contacts: bool = True) -> "Grading | None":
    if all(part["golden"] is None for part in plan.parts):
        return None
    from trilemma.jobs.grading import Grading

    return Grading(plan, notify, contacts=contacts)
