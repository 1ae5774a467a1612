"""The triggers that decide when a flow runs."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator

from airflow_odf.resources.base import ByKind, Model
from airflow_odf.resources.faults import invalid, quote, suggest
from airflow_odf.resources.references import SourceRef
from airflow_odf.resources.scalars import Count, Duration, Positive
from airflow_odf.resources.selectors import DatasetSelector, EventFilter, TargetSelector

CRON_MACROS = ("@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually")

# croniter also reads `R` and `H` as a random value, which would move a schedule each time it is evaluated.
_RANDOM_FIELD = re.compile(r"(?<![a-z])[rh](?![a-z])", re.IGNORECASE)


@lru_cache(maxsize=1024)
def _check_cron(text: str) -> str:
    from croniter import CroniterBadDateError, croniter

    cron = " ".join(text.split())
    if cron.startswith("@"):
        if cron.lower() not in CRON_MACROS:
            raise invalid(f"{quote(cron)} is not a cron macro; {suggest(cron, CRON_MACROS)}")
        return cron.lower()
    advice = "write five fields (minute, hour, day of month, month, day of week), such as `*/30 * * * *`, or `@daily`"
    if cron.count(" ") != 4 or len(cron) > 500 or not cron.isascii() or _RANDOM_FIELD.search(cron):
        raise invalid(f"{quote(cron)} is not a cron expression; {advice}")
    try:
        croniter(cron, datetime(2000, 1, 1, tzinfo=UTC)).get_next(datetime)
    except CroniterBadDateError:
        raise invalid(f"{quote(cron)} never fires; check its day of month against its month") from None
    except (ValueError, LookupError, TypeError, ArithmeticError):
        raise invalid(f"{quote(cron)} has a field that is malformed or out of range; {advice}") from None
    return cron


class BaseTrigger(Model):
    """What all kinds share."""

    kind: str
    enabled: bool = True
    cooldown: Duration | None = None
    cooldown_max_batch: Count | None = None


class ManualTrigger(BaseTrigger):
    """Fires on a command, an API call or a button."""

    kind: Literal["Manual"] = "Manual"


class ScheduleTrigger(BaseTrigger):
    """Fires on a cron schedule, in UTC."""

    kind: Literal["Schedule"] = "Schedule"
    cron: Annotated[str, AfterValidator(_check_cron)]


class IntervalTrigger(BaseTrigger):
    """Fires at regular intervals."""

    kind: Literal["Interval"] = "Interval"
    interval: Annotated[Duration, Positive]


class BatchingTrigger(BaseTrigger):
    """A trigger that can wait for records to accumulate."""

    min_records_to_await: Count | None = None
    max_await_interval: Duration | None = None


class SourceTrigger(BatchingTrigger):
    """Fires when records are pushed to a Source."""

    kind: Literal["Source"] = "Source"
    source: SourceRef


class InputsUpdatedTrigger(BatchingTrigger):
    """Fires when the inputs of a derivative dataset get new data. `target` defaults to the flow's."""

    kind: Literal["InputsUpdated"] = "InputsUpdated"
    target: DatasetSelector | None = None


class EventTrigger(BaseTrigger):
    """Fires on a matching event about a resource that `target` selects, by default the flow's own target."""

    kind: Literal["Event"] = "Event"
    events: EventFilter
    target: TargetSelector | None = None


FlowTrigger = Annotated[
    ManualTrigger | ScheduleTrigger | IntervalTrigger | SourceTrigger | InputsUpdatedTrigger | EventTrigger,
    ByKind(
        renamed={"Cron": "Schedule", "SourceUpdated": "Source"},
        retired={
            "Dataset": "the `Dataset` trigger no longer exists; use `kind: Event` with "
            "`events: {type: dataset.ref.updated}` and the dataset as its `target`"
        },
    ),
]
