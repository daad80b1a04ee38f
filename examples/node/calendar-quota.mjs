// Calendar quotas that share their state with Go's ratelimit.Daily, Weekly and Monthly. Copy this file.

const DAY_MS = 86_400_000;
const PERIODS_MS = { day: DAY_MS, week: 7 * DAY_MS, month: 31 * DAY_MS };
const START_DAY_RANGES = { week: [0, 6], month: [1, 31] };
const MAX_ATTEMPTS = 3;

export class CalendarQuota {
  /** Redis's clock minus this host's. */
  clockOffsetMs = 0;

  /**
   * Allows `limit` units per `unit` ("day", "week" or "month") in the IANA time zone `zone`. `startDay` is the first
   * day of a week (0 is Sunday) or of a month (1 to 31; a shorter month uses its last day).
   */
  constructor(limit, unit, zone, startDay = 1) {
    if (!Object.hasOwn(PERIODS_MS, unit)) throw new RangeError(`unit must be day, week or month, not ${unit}`);
    const [min, max] = START_DAY_RANGES[unit] ?? [];
    if (!Number.isInteger(startDay) || startDay < min || startDay > max) {
      throw new RangeError(`startDay must be an integer from ${min} to ${max}, not ${startDay}`);
    }
    Object.assign(this, { limit, unit, startDay, zone: new Temporal.ZonedDateTime(0n, zone).timeZoneId });
  }

  /** Returns the arguments FROM and UNTIL for the Unix time `nowMs`. */
  findWindow(nowMs) {
    const today = Temporal.Instant.fromEpochMilliseconds(nowMs).toZonedDateTimeISO(this.zone).toPlainDate();
    // The window can start in the previous month, or on the next date if the clock went back across midnight.
    // toZonedDateTime returns the first instant of a date, also where midnight is skipped or repeated.
    const boundaries = [-1, 0, 1, 2].map(
      (index) => this.#findStartDate(today, index).toZonedDateTime(this.zone).epochMilliseconds,
    );
    return [boundaries.findLast((ms) => ms <= nowMs), boundaries.find((ms) => ms > nowMs)];
  }

  /** Calls `fixedWindow(key, ...arguments)`, and returns [allowed, remaining, waitMs, resetMs]. */
  async take(fixedWindow, key, cost = 1) {
    for (let attempt = 1; ; attempt++) {
      const [fromMs, untilMs] = this.findWindow(Date.now() + this.clockOffsetMs);
      const window = ["FROM", fromMs, "UNTIL", untilMs];
      try {
        return await fixedWindow(key, "TAKE", this.limit, PERIODS_MS[this.unit], "COST", cost, ...window);
      } catch (error) {
        // Redis's clock is outside the window. Nothing was charged, and the error ends with Redis's time.
        const match = /^BADARG FROM and UNTIL do not enclose .* (\d+)$/.exec(error.message);
        if (!match || attempt === MAX_ATTEMPTS) throw error;
        this.clockOffsetMs = Number(match[1]) - Date.now();
      }
    }
  }

  #findStartDate(today, index) {
    if (this.unit === "day") return today.add({ days: index });
    if (this.unit === "week") return today.add({ days: 7 * index - ((today.dayOfWeek - this.startDay + 7) % 7) });
    return today.add({ months: index }).with({ day: this.startDay }, { overflow: "constrain" });
  }
}
