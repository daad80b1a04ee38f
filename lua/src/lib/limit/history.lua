-- What a token bucket's record is followed by, while refunds need more than its current state.

local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
local struct = require("lib.struct").struct

-- The highest limit before the last change of limit, the time of that change, and until when it matters. Then the
-- lowest `used` and its `progress` since the marks of open reservations were updated, and until when those matter.
local HISTORY_LAYOUT, HISTORY_SIZE = "<I5I6I6I5I5I6", 33

--- Brings the history behind a record up to date. Returns it ("" if it is not needed, nil if it is malformed), and
--- how long it must be kept.
---@param record string?
---@param time_ms integer
---@param used integer
---@param progress integer
---@param old_limit integer
---@param old_refill_ms integer|false the time that the bucket needs at old_limit, if the limit is changing
---@return string? history
---@return integer needed_ms
local function update_history(record, time_ms, used, progress, old_limit, old_refill_ms)
  local peak_limit, changed_at_ms, peak_until_ms, min_used, min_progress, marks_until_ms = 0, 0, 0, 0, 0, 0
  if record and #record > RECORD_SIZE then
    if #record < RECORD_SIZE + HISTORY_SIZE then
      return nil
    end
    peak_limit, changed_at_ms, peak_until_ms, min_used, min_progress, marks_until_ms =
      struct.unpack(HISTORY_LAYOUT, record, RECORD_SIZE + 1)
  end
  if old_refill_ms then
    peak_limit = math.max(old_limit, peak_until_ms > time_ms and peak_limit or 0)
    changed_at_ms = time_ms
    peak_until_ms = math.max(peak_until_ms, time_ms + old_refill_ms)
  end
  if used < min_used or used == min_used and progress > min_progress then
    min_used = used
    min_progress = progress
  end
  local marks = min_used > 0 and marks_until_ms > time_ms and string.sub(record, RECORD_SIZE + HISTORY_SIZE + 1) or ""
  if marks == "" and peak_until_ms <= time_ms then
    return "", 0
  end
  local fields =
    struct.pack(HISTORY_LAYOUT, peak_limit, changed_at_ms, peak_until_ms, min_used, min_progress, marks_until_ms)
  return fields .. marks, peak_until_ms - time_ms
end

return { HISTORY_LAYOUT = HISTORY_LAYOUT, HISTORY_SIZE = HISTORY_SIZE, update_history = update_history }
