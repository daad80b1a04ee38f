--[[
@arg burst 1..1000000000000 each: The bucket's capacity. Default: the limit. It must refill within 100 years.
@arg refill CONTINUOUS|INTERVAL: INTERVAL adds `limit` at once, each whole period after the bucket was drawn from
  full. Default CONTINUOUS.
@arg taken 1..1000000000000 each: With AT, the units of that take that have not been refunded yet. Default: the cost.
@arg queue 0..1000000000000 each: How many units may wait behind the one that is leaving. Default: the limit. The
  queue must drain within 100 years.
@arg within_ms 0..9000000000000 each: Refuses a request whose turn would come later than this, so that a caller
  who cannot wait leaves no gap.
@reply usage
@field used: The tokens that the bucket lacks now, or the units in its queue.
@field limit: The limit that it was last written under. 0 if `used` is 0.
@field reset_ms: The wait until `used` is 0.
]]
-- The token bucket and the leaky bucket. The tokens that one lacks are the units queued in the other, where a request's
-- turn comes when all before it have drained.

local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
local add_units = require("lib.limit.record").add_units
local decode_record = require("lib.limit.record").decode_record
local encode_record = require("lib.limit.record").encode_record
local get_take_time = require("lib.limit.record").get_take_time
local multiply_divide = require("lib.limit.divide").multiply_divide
local read_string = require("lib.values").read_string
local reply_bad_state = require("lib.errors").reply_bad_state
local struct = require("lib.struct").struct

local TOKEN_BUCKET_FORMAT, LEAKY_BUCKET_FORMAT = 0x01FA, 0x02FA

--- Returns the capacity, and an error if the rule is invalid.
---@param rule Rule
---@return integer capacity
---@return string? err
local function check_bucket(rule)
  local limit = rule.limit
  local capacity = rule.is_leaky and (rule.queue or limit) + 1 or rule.burst or limit
  if capacity > limit and multiply_divide(capacity, rule.period_ms, limit - 1, limit) > 36525 * 86400000 then
    return capacity, string.format("a capacity of %d would take over 100 years to refill", capacity)
  end
  return capacity
end

--- Refills a bucket for `elapsed_ms`. It lacks `used` tokens, and `progress` ÷ period_ms of the next one is back.
---@param used integer
---@param progress integer
---@param elapsed_ms integer
---@param limit integer
---@param period_ms integer
---@return integer used, integer progress
local function refill_tokens(used, progress, elapsed_ms, limit, period_ms)
  local refilled_tokens, new_progress = multiply_divide(elapsed_ms, limit, progress, period_ms)
  if refilled_tokens >= used then
    return 0, 0
  end
  return used - refilled_tokens, new_progress
end

--- Returns the time until `tokens` more are back: (tokens × period_ms - progress) ÷ limit, rounded up.
---@param tokens integer at least 1
---@param progress integer
---@param limit integer
---@param period_ms integer
---@return integer
local function get_refill_ms(tokens, progress, limit, period_ms)
  return (multiply_divide(tokens - 1, period_ms, period_ms - progress + limit - 1, limit))
end

--- Returns the wait for `tokens` under either kind of refill, plus `lag_ms`. It is at most 200 years.
---@param rule Rule
---@param limit integer
---@param tokens integer
---@param progress integer
---@param lag_ms integer
---@return integer
local function get_wait_ms(rule, limit, tokens, progress, lag_ms)
  if tokens <= 0 then
    return 0
  end
  local wait_ms = rule.refill == "INTERVAL" and math.ceil(tokens / limit) * rule.period_ms - progress
    or get_refill_ms(tokens, progress, limit, rule.period_ms)
  return wait_ms + lag_ms < 6324480000000 and wait_ms + lag_ms or 6324480000000
end

--- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
--- The limit is stored because time passes at the rate that held then. Under INTERVAL, `progress` is the time since the
--- last refill.
---@type Decide
local function decide_bucket(rule, record, now_ms, cost, is_take, adjust)
  local is_leaky, capacity, limit = rule.is_leaky, rule.capacity, rule.limit
  local format = is_leaky and LEAKY_BUCKET_FORMAT or TOKEN_BUCKET_FORMAT
  local updated_at_ms, used, progress, stored_limit, expires_at_ms = decode_record(format, record, rule, now_ms)
  if not updated_at_ms then
    return nil
  end
  local time_ms = now_ms > updated_at_ms and now_ms or updated_at_ms
  local lag_ms = time_ms - now_ms
  if rule.refill == "INTERVAL" then
    local refill_count, elapsed_ms = multiply_divide(time_ms - updated_at_ms, 1, progress, rule.period_ms)
    used = math.max(0, used - refill_count * stored_limit)
    progress = used > 0 and elapsed_ms or 0
  else
    used, progress = refill_tokens(used, progress, time_ms - updated_at_ms, stored_limit, rule.period_ms)
  end

  -- A refund is made under the rule of its take, which may have been replaced, so it keeps the stored limit.
  local new_limit = adjust and not is_take and used > 0 and stored_limit > 0 and stored_limit or limit
  local is_changed, history, history_ms = used > 0 and new_limit ~= stored_limit or not expires_at_ms, "", 0
  if record and (#record > RECORD_SIZE or is_changed and not is_leaky) then
    local update_history = require("lib.limit.history").update_history
    local old_refill_ms = new_limit ~= stored_limit and get_wait_ms(rule, math.max(1, stored_limit), used, progress, 0)
    history, history_ms = update_history(expires_at_ms and record, time_ms, used, progress, stored_limit, old_refill_ms)
    if not history then
      return nil
    end
    expires_at_ms = nil -- the record's size may change, so it is written whole
  end
  if adjust then
    used, progress, history = adjust(rule, time_ms, used, progress, history, updated_at_ms, new_limit)
    is_changed = true
  end

  local wait_ms = is_leaky and not adjust and get_wait_ms(rule, limit, used, progress, lag_ms) or 0
  local late_ms = is_leaky and rule.within_ms and wait_ms - rule.within_ms or 0
  local allowed = late_ms <= 0 and (cost == 0 or used + cost <= capacity)
  if not allowed then
    wait_ms = math.max(late_ms, get_wait_ms(rule, limit, used + cost - capacity, progress, lag_ms))
  elseif is_take and cost > 0 then
    used = used + cost
    is_changed = true
  end
  local reset_ms = get_wait_ms(rule, limit, used, progress, lag_ms)
  if not is_changed then
    return allowed, capacity - used, wait_ms, reset_ms
  end
  local needed_ms = new_limit == limit and reset_ms or get_wait_ms(rule, new_limit, used, progress, lag_ms)
  needed_ms = history_ms > needed_ms and history_ms or needed_ms
  local new_record, ttl =
    encode_record(format, rule, now_ms, needed_ms, expires_at_ms, time_ms, used, progress, new_limit)
  return allowed,
    capacity - used,
    wait_ms,
    reset_ms,
    history ~= "" and new_record and new_record .. history or new_record,
    ttl
end

--- Returns `tokens` and `fraction` ÷ period_ms of one more to the bucket.
---@param rule Rule
---@param used integer
---@param progress integer
---@param tokens integer
---@param fraction integer
---@return integer used, integer progress
local function return_tokens(rule, used, progress, tokens, fraction)
  local carry = fraction > 0 and progress + fraction >= rule.period_ms and 1 or 0
  if used <= tokens + carry then
    return 0, 0
  end
  return used - tokens - carry, progress + fraction - carry * rule.period_ms
end

--- Returns the tokens that were refilled between two times at `limit`, and a fraction as `progress` has it.
---@param rule Rule
---@param limit integer
---@param from_ms integer
---@param to_ms integer
---@param last_refill_ms integer under INTERVAL, the time of any refill
---@return integer tokens, integer fraction
local function count_refilled(rule, limit, from_ms, to_ms, last_refill_ms)
  local period_ms = rule.period_ms
  if from_ms >= to_ms then
    return 0, 0
  elseif rule.refill == "INTERVAL" then
    return limit * (math.floor((to_ms - last_refill_ms) / period_ms) - math.floor(
      (from_ms - last_refill_ms) / period_ms
    )),
      0
  end
  return multiply_divide(to_ms - from_ms, limit, 0, period_ms)
end

--- The exact refund is at most the lowest `used` since the take. The record has no history of `used` between the take
--- and the last write, so the refund is a lower bound: the units taken, less all that was refilled in that time.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param progress integer
---@param history string
---@param updated_at_ms integer
---@param stored_limit integer
---@return integer used, integer progress, string history
local function refund_bucket(rule, time_ms, used, progress, history, updated_at_ms, stored_limit)
  local at_ms, units, limit = get_take_time(rule, time_ms), rule.cost or 1, math.max(rule.limit, stored_limit)
  if history ~= "" then
    local peak_limit, changed_at_ms = struct.unpack("<I5I6", history)
    limit = at_ms <= changed_at_ms and math.max(limit, peak_limit) or limit
  end
  local refilled, fraction = count_refilled(rule, limit, at_ms, updated_at_ms, time_ms - progress)
  local proven = (rule.taken or units) - refilled
  if proven > units or proven > 0 and fraction == 0 then
    used, progress = return_tokens(rule, used, progress, math.min(units, proven), 0)
  elseif proven > 0 then
    used, progress = return_tokens(rule, used, progress, proven - 1, rule.period_ms - fraction)
  end
  return used, progress, history
end

--- Charges units even past the capacity, less what has been refilled since they were used.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param progress integer
---@param history string
---@return integer used, integer progress, string history
local function charge_bucket(rule, time_ms, used, progress, history)
  local refilled = count_refilled(rule, rule.limit, get_take_time(rule, time_ms), time_ms, time_ms - progress)
  return add_units(used, math.max(0, rule.cost - refilled)), progress, history
end

--- INSPECT: a bucket stores its limit, so it can be described without its rule.
---@param key string
---@param call Rule
---@param now_ms integer
---@return table reply
local function inspect_bucket(key, call, now_ms)
  local record = read_string(key, call)
  local _, _, _, limit =
    decode_record(call.is_leaky and LEAKY_BUCKET_FORMAT or TOKEN_BUCKET_FORMAT, record, call, now_ms)
  call.limit, call.capacity = math.max(1, limit or 1), 0
  local allowed, remaining, _, reset_ms = decide_bucket(call, record, now_ms, 0, false)
  return allowed and { 0 - remaining, remaining < 0 and limit or 0, reset_ms } or reply_bad_state(key)
end

return {
  TOKEN_BUCKET_FORMAT = TOKEN_BUCKET_FORMAT,
  LEAKY_BUCKET_FORMAT = LEAKY_BUCKET_FORMAT,
  refill_tokens = refill_tokens,
  get_refill_ms = get_refill_ms,
  check_bucket = check_bucket,
  decide_bucket = decide_bucket,
  return_tokens = return_tokens,
  refund_bucket = refund_bucket,
  charge_bucket = charge_bucket,
  inspect_bucket = inspect_bucket,
}
