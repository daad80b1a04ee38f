-- The sliding counter. Its record has the current window's count as `used`, the previous window's count, and the time
-- since the current window began.

local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
local add_units = require("lib.limit.record").add_units
local decode_record = require("lib.limit.record").decode_record
local encode_record = require("lib.limit.record").encode_record
local get_take_time = require("lib.limit.record").get_take_time
local multiply_divide = require("lib.limit.divide").multiply_divide

local COUNTER_FORMAT = 0x05FA

--- Returns the time from the start of the current window until the estimate is at most `max_used`.
---@param used integer
---@param previous integer
---@param max_used integer
---@param period_ms integer
---@return integer
local function get_decay_ms(used, previous, max_used, period_ms)
  if used > max_used then
    return 2 * period_ms - multiply_divide(max_used, period_ms, period_ms - 1, used)
  elseif used + previous > max_used then
    return period_ms - multiply_divide(max_used - used, period_ms, period_ms - 1, previous)
  end
  return 0
end

--- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
---@type Decide
local function decide_counter(rule, record, now_ms, cost, is_take, adjust)
  local updated_at_ms, used, previous, _, expires_at_ms = decode_record(COUNTER_FORMAT, record, rule, now_ms)
  if not updated_at_ms or record and #record > RECORD_SIZE then
    return nil
  end
  local period_ms, time_ms = rule.period_ms, now_ms > updated_at_ms and now_ms or updated_at_ms
  local elapsed_ms = time_ms % period_ms
  local starts_at_ms = time_ms - elapsed_ms
  if updated_at_ms < starts_at_ms then
    previous = updated_at_ms >= starts_at_ms - period_ms and used or 0
    used = 0
  end

  local count_before = used + previous
  if adjust then
    used, previous = adjust(rule, time_ms, used, previous, starts_at_ms)
  end
  local remaining = rule.limit - used - multiply_divide(previous, period_ms - elapsed_ms, 0, period_ms)
  local allowed, wait_ms = cost == 0 or cost <= remaining, 0
  if not allowed then
    local max_used = math.max(0, rule.limit - cost) -- an overdraw may cost more than the limit
    wait_ms = math.max(1, starts_at_ms + get_decay_ms(used, previous, max_used, period_ms) - now_ms)
  elseif is_take then
    used = used + cost
    remaining = remaining - cost
  end
  local reset_ms = remaining < rule.limit and starts_at_ms + get_decay_ms(used, previous, 0, period_ms) - now_ms or 0
  if used + previous == count_before and expires_at_ms then
    return allowed, remaining, wait_ms, reset_ms
  end
  local new_record, ttl =
    encode_record(COUNTER_FORMAT, rule, now_ms, reset_ms, expires_at_ms, time_ms, used, previous, elapsed_ms)
  return allowed, remaining, wait_ms, reset_ms, new_record, ttl
end

--- Returns units to the window that they were taken in.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param previous integer
---@param starts_at_ms integer
---@return integer used, integer previous
local function refund_counter(rule, time_ms, used, previous, starts_at_ms)
  local at_ms, units = get_take_time(rule, time_ms), rule.cost or 1
  if at_ms >= starts_at_ms then
    return math.max(0, used - units), previous
  end
  return used, at_ms >= starts_at_ms - rule.period_ms and math.max(0, previous - units) or previous
end

--- Charges units to the window that they were used in, even past the limit.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param previous integer
---@param starts_at_ms integer
---@return integer used, integer previous
local function charge_counter(rule, time_ms, used, previous, starts_at_ms)
  local at_ms = get_take_time(rule, time_ms)
  if at_ms >= starts_at_ms then
    return add_units(used, rule.cost), previous
  end
  return used, at_ms >= starts_at_ms - rule.period_ms and add_units(previous, rule.cost) or previous
end

return {
  COUNTER_FORMAT = COUNTER_FORMAT,
  decide_counter = decide_counter,
  refund_counter = refund_counter,
  charge_counter = charge_counter,
}
