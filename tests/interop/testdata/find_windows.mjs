// Prints FROM and UNTIL for each calendar vector on standard input.
import { json } from "node:stream/consumers";
import { CalendarQuota } from "../../../examples/node/calendar-quota.mjs";

for (const vector of await json(process.stdin)) {
  console.log(new CalendarQuota(1, vector.unit, vector.zone, vector.start_day).findWindow(vector.now_ms).join(" "));
}
