--[[
@arg align_ms -9000000000000..9000000000000 each: Windows start at this offset + k × period, not at the first
  request.
@arg from_ms 0..9000000000000 each: With UNTIL, for calendar quotas: the start of the current window. If the call's
  time is outside the two, the answer is a BADARG that ends with that time.
@arg until_ms 1..9000000000000 each: The end of the current window, at most 366 days after FROM.
]]
-- The fixed window. Its record has the time since the window's first request, and the time until the window ends.

local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
local add_units = require("lib.limit.record").add_units
local decode_record = require("lib.limit.record").decode_record
local encode_record = require("lib.limit.record").encode_record
local get_take_time = require("lib.limit.record").get_take_time

local WINDOW_FORMAT = 0x03FA

--- Returns the capacity, and an error if the rule is invalid.
---@param rule Rule
---@param now_ms integer
---@return integer capacity
---@return string? err
local function check_window(rule, now_ms)
  if not rule.from_ms and not rule.until_ms then
    return rule.limit
  elseif not rule.from_ms or not rule.until_ms or rule.align_ms then
    return rule.limit, "FROM and UNTIL go together, and without ALIGN"
  elseif rule.until_ms - rule.from_ms > 366 * 86400000 then
    return rule.limit, "UNTIL is over 366 days after FROM"
  elseif now_ms < rule.from_ms or now_ms >= rule.until_ms then
    return rule.limit, string.format("FROM and UNTIL do not enclose the time, which is %d", now_ms)
  end
  return rule.limit
end

--- Returns the end of a window whose first request comes at `time_ms`.
---@param rule Rule
---@param time_ms integer
---@return integer
local function get_window_end(rule, time_ms)
  if rule.until_ms then
    return math.max(time_ms + 1, rule.until_ms)
  end
  return time_ms + rule.period_ms - (time_ms - (rule.align_ms or time_ms)) % rule.period_ms
end

--- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
---@type Decide
local function decide_window(rule, record, now_ms, cost, is_take, adjust)
  local updated_at_ms, used, open_ms, left_ms, expires_at_ms = decode_record(WINDOW_FORMAT, record, rule, now_ms)
  if not updated_at_ms or record and #record > RECORD_SIZE then
    return nil
  end
  local time_ms = now_ms > updated_at_ms and now_ms or updated_at_ms
  local opened_at_ms, ends_at_ms = updated_at_ms - open_ms, updated_at_ms + left_ms
  local previous_end_ms = ends_at_ms
  if time_ms >= ends_at_ms or not expires_at_ms then
    used = time_ms < ends_at_ms and used or 0
    opened_at_ms = time_ms
    ends_at_ms = get_window_end(rule, time_ms)
  end

  local used_before = used
  if adjust then
    used, opened_at_ms, ends_at_ms = adjust(rule, time_ms, used, opened_at_ms, ends_at_ms, previous_end_ms)
  end
  local allowed = cost == 0 or used + cost <= rule.limit
  if allowed and is_take then
    used = used + cost
  end
  local wait_ms, reset_ms = allowed and 0 or ends_at_ms - now_ms, used > 0 and ends_at_ms - now_ms or 0
  if used == used_before and expires_at_ms then
    return allowed, rule.limit - used, wait_ms, reset_ms
  end
  open_ms = time_ms - opened_at_ms
  left_ms = ends_at_ms - time_ms
  local new_record, ttl =
    encode_record(WINDOW_FORMAT, rule, now_ms, reset_ms, expires_at_ms, time_ms, used, open_ms, left_ms)
  return allowed, rule.limit - used, wait_ms, reset_ms, new_record, ttl
end

--- Returns units that were taken in the current window.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param opened_at_ms integer
---@param ends_at_ms integer
---@return integer used, integer opened_at_ms, integer ends_at_ms
local function refund_window(rule, time_ms, used, opened_at_ms, ends_at_ms)
  local is_current = get_take_time(rule, time_ms) >= opened_at_ms
  return is_current and math.max(0, used - (rule.cost or 1)) or used, opened_at_ms, ends_at_ms
end

--- Charges units even past the limit, unless the window that they were used in has ended.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param opened_at_ms integer
---@param ends_at_ms integer
---@param previous_end_ms integer the end of the stored window
---@return integer used, integer opened_at_ms, integer ends_at_ms
local function charge_window(rule, time_ms, used, opened_at_ms, ends_at_ms, previous_end_ms)
  local at_ms, is_placed = get_take_time(rule, time_ms), rule.from_ms or rule.align_ms
  local starts_at_ms = rule.from_ms or is_placed and ends_at_ms - rule.period_ms or time_ms - rule.period_ms + 1
  if at_ms < math.min(starts_at_ms, opened_at_ms) or used == 0 and at_ms < previous_end_ms then
    return used, opened_at_ms, ends_at_ms
  elseif used == 0 then
    return rule.cost, at_ms, is_placed and ends_at_ms or at_ms + rule.period_ms
  end
  return add_units(used, rule.cost), opened_at_ms, ends_at_ms
end

return {
  WINDOW_FORMAT = WINDOW_FORMAT,
  get_window_end = get_window_end,
  check_window = check_window,
  decide_window = decide_window,
  refund_window = refund_window,
  charge_window = charge_window,
}
