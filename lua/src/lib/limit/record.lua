--[[
@arg limit 1..1000000000000 each: Units per period. When it changes, the units already used carry over.
@arg period_ms 1..31622400000 each: The period, up to 366 days.
@arg withtime trailer: Appends the time of the call, once, after the last reply.
@arg withdebt flag: Lets `remaining` be negative where more than the capacity is used.
]]
-- The stored form of one subject's state, which all algorithms share.

---@class Rule: Call
---@field limit integer
---@field period_ms integer
---@field capacity integer
---@field cost integer?

--- Decides a request of `cost` units, and writes nothing. `adjust` first changes the usage, as a refund does. It
--- returns no values for a record of another format. The new record is nil if unchanged, and false to delete it.
---@alias Decide fun(rule: Rule, record: any, now_ms: integer, cost: integer, is_take: boolean, adjust: function?,
--- key: string): allowed: boolean?, remaining: integer, wait_ms: integer, reset_ms: integer, record: any, ttl: string?

local struct = require("lib.struct").struct

local RECORD_SIZE = 27

--- Returns the fields of a record, or nothing if it has another format. An absent record is all zeros. The 27 bytes are
--- a format tag, the time of the write, the used units, two fields of the algorithm, and the key's minimum lifetime.
---@param format integer
---@param record string|false
---@param rule Rule
---@param now_ms integer
---@return integer? updated_at_ms
---@return integer used
---@return integer first
---@return integer second
---@return integer? expires_at_ms nil if the record was moved to `now_ms`, and so must be written
local function decode_record(format, record, rule, now_ms)
  if not record then
    return 0, 0, 0, 0, 0
  elseif #record >= 27 then
    local tag, updated_at_ms, used, first, second, lifetime_ms = struct.unpack("<I2I6I5I5I5I4", record)
    if tag == format and updated_at_ms > now_ms + 60000 and not rule.now_ms then
      return now_ms, used, first, second, nil -- the server's clock has stepped back by over a minute
    elseif tag == format then
      return updated_at_ms, used, first, second, updated_at_ms + lifetime_ms
    end
  end
end

--- Returns the record for a state that is needed for `needed_ms` more, and a TTL if the key's own does not suit that.
---@param format integer
---@param rule Rule
---@param now_ms integer
---@param needed_ms integer
---@param expires_at_ms integer?
---@param updated_at_ms integer
---@param used integer
---@param first integer
---@param second integer
---@return string|false record
---@return string? ttl
local function encode_record(format, rule, now_ms, needed_ms, expires_at_ms, updated_at_ms, used, first, second)
  if needed_ms == 0 then
    return false
  end
  -- A key lives one period longer than needed, so that most writes can leave its expiry alone.
  local spare_ms, ttl = (expires_at_ms or 0) - now_ms - needed_ms, nil
  if spare_ms < 0 or spare_ms > rule.period_ms or rule.now_ms then
    local format_ttl = require("lib.time").format_ttl
    ttl = format_ttl(rule, needed_ms + rule.period_ms)
    expires_at_ms = rule.now_ms and updated_at_ms or now_ms + needed_ms + rule.period_ms
  end
  local lifetime_ms = expires_at_ms - updated_at_ms
  lifetime_ms = lifetime_ms < 0 and 0 or lifetime_ms < 2 ^ 32 and lifetime_ms or 2 ^ 32 - 1
  return struct.pack("<I2I6I5I5I5I4", format, updated_at_ms, used, first, second, lifetime_ms), ttl
end

--- Stores a record. Returns true if the server refused an undeclared key.
---@param key string
---@param call Call
---@param record string|false
---@param ttl string?
---@return boolean is_refused
local function write_record(key, call, record, ttl)
  local redis_call = call.morekeys and redis.pcall or redis.call
  if ttl then
    return redis_call("SET", key, record, "PX", ttl).err ~= nil
  elseif record then
    return redis_call("SETRANGE", key, "0", record) ~= #record
  end
  return type(redis_call("UNLINK", key)) == "table"
end

--- Returns the time of the take that a refund or a late charge concerns, no later than `time_ms`. A take from before
--- the server's clock stepped back has no valid time, and counts as very old.
---@param rule Rule
---@param time_ms integer
---@return integer
local function get_take_time(rule, time_ms)
  local at_ms = rule.at_ms or time_ms
  return at_ms > time_ms + 60000 and not rule.now_ms and 0 or math.min(at_ms, time_ms)
end

--- Adds to a count of units, up to the most that a record can store.
---@param used integer
---@param units integer
---@return integer
local function add_units(used, units)
  return math.min(used + units, 2 ^ 40 - 1)
end

return {
  RECORD_SIZE = RECORD_SIZE,
  decode_record = decode_record,
  encode_record = encode_record,
  write_record = write_record,
  get_take_time = get_take_time,
  add_units = add_units,
}
