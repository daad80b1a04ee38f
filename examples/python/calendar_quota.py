"""Calendar quotas that share their state with Go's ratelimit.Daily, Weekly and Monthly. Copy this file."""

import calendar
import re
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import redis

DAY_MS = 86_400_000
PERIODS_MS = {"day": DAY_MS, "week": 7 * DAY_MS, "month": 31 * DAY_MS}
MAX_ATTEMPTS = 3


@dataclass
class CalendarQuota:
    """Allows `limit` units per `unit` ("day", "week" or "month") in the IANA time zone `zone`.

    `start_day` is the first day of a week (0 is Sunday) or of a month (1 to 31; a shorter month uses its last day).
    """

    limit: int
    unit: str
    zone: str
    start_day: int = 1
    clock_offset_ms: int = 0  # Redis's clock minus this host's

    def __post_init__(self):
        if self.unit not in PERIODS_MS:
            raise ValueError(f"unit must be day, week or month, not {self.unit!r}")
        valid_days = {"week": range(7), "month": range(1, 32)}.get(self.unit)
        if valid_days and self.start_day not in valid_days:
            raise ValueError(f"start_day must be from {valid_days[0]} to {valid_days[-1]}, not {self.start_day!r}")
        self._zone = ZoneInfo(self.zone)

    def find_window(self, now_ms):
        """Returns the arguments FROM and UNTIL for the Unix time `now_ms`."""
        today = datetime.fromtimestamp(now_ms // 1000, self._zone).date()
        # The window can start in the previous month, or on the next date if the clock went back across midnight.
        boundaries = [self._find_start_ms(today, index) for index in range(-1, 3)]
        return max(ms for ms in boundaries if ms <= now_ms), min(ms for ms in boundaries if ms > now_ms)

    def take(self, fixed_window, key, cost=1):
        """Calls the registered script `fixed_window`, and returns [allowed, remaining, wait_ms, reset_ms]."""
        for attempt in range(1, MAX_ATTEMPTS + 1):
            from_ms, until_ms = self.find_window(get_time_ms() + self.clock_offset_ms)
            arguments = ["TAKE", self.limit, PERIODS_MS[self.unit], "COST", cost, "FROM", from_ms, "UNTIL", until_ms]
            try:
                return fixed_window([key], arguments)
            except redis.ResponseError as error:
                # Redis's clock is outside the window. Nothing was charged, and the error ends with Redis's time.
                match = re.match(r"BADARG FROM and UNTIL do not enclose .* (\d+)$", str(error))
                if not match or attempt == MAX_ATTEMPTS:
                    raise
                self.clock_offset_ms = int(match[1]) - get_time_ms()

    def _find_start_ms(self, today, index):
        if self.unit == "day":
            start = today + timedelta(days=index)
        elif self.unit == "week":
            start = today + timedelta(days=7 * index - (today.isoweekday() - self.start_day) % 7)
        else:
            year, month_index = divmod(today.year * 12 + today.month - 1 + index, 12)
            _, day_count = calendar.monthrange(year, month_index + 1)
            start = date(year, month_index + 1, min(self.start_day, day_count))
        # fold=0, the default, selects the first of two midnights, and the end of the gap if midnight is skipped.
        return int(datetime(start.year, start.month, start.day, tzinfo=self._zone).timestamp()) * 1000


def get_time_ms():
    return time.time_ns() // 1_000_000
