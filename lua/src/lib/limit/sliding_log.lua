-- The sliding log: a list whose element 0 is the record, followed by one entry per millisecond that admitted anything.
-- The record has the newest entry's time, the running total of units, and the time between the oldest and newest entry.
--
-- An entry is a time, and the running total before it. So the units from any entry on are one subtraction away, and
-- more units in the same millisecond need no new entry.

local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
local decode_record = require("lib.limit.record").decode_record
local encode_record = require("lib.limit.record").encode_record
local struct = require("lib.struct").struct

local LOG_FORMAT, ENTRY_LAYOUT, ENTRY_SIZE, TOTAL_MODULUS = 0x04FA, "<I6I5", 11, 2 ^ 40

-- A refund deep in the log cannot rewrite every entry before it. So the record may be followed by the position of entry
-- 1 in its block, and then for each block of entries by the units that were refunded in later blocks.
local BLOCK_SIZE, CORRECTION_LAYOUT, CORRECTION_SIZE = 256, "<I5", 5

--- A log, and the changes that write_log makes to it.
---@class Log
---@field key string
---@field used integer
---@field total integer
---@field newest_ms integer
---@field oldest_ms integer
---@field first_index integer|false of the oldest stored entry that counts; false if none does
---@field corrections string
---@field is_changed boolean
---@field last_index integer? entries after it are removed
---@field appended string[]? entries to add
---@field replaced table<integer, string>? entries to overwrite, by index
---@field record string|false

--- Returns the record of a log: false if the key is absent, and "" if it is not a list.
---@param key string
---@return string|false
local function read_log(key)
  local record = redis.pcall("LINDEX", key, "0")
  if record and record.err then
    return string.find(record.err, "WRONGTYPE", 1, true) and "" or redis.call("LINDEX", key, "0")
  end
  return record
end

--- Returns the units that were refunded after the block of the entry at `index`.
---@param log Log with corrections
---@param index integer
---@return integer
local function get_correction(log, index)
  local block = math.floor((index - 1 + string.byte(log.corrections)) / BLOCK_SIZE)
  local position = 2 + block * CORRECTION_SIZE
  return block >= 0 and position < #log.corrections and struct.unpack(CORRECTION_LAYOUT, log.corrections, position) or 0
end

--- Returns an entry's time, and the units in it and all later entries. Past the end those are infinity and 0.
---@param log Log
---@param index integer
---@return integer time_ms
---@return integer units
local function read_entry(log, index)
  local entry = redis.call("LINDEX", log.key, string.format("%d", index))
  if not entry or #entry ~= ENTRY_SIZE then
    return math.huge, 0
  end
  local time_ms, total_before = struct.unpack(ENTRY_LAYOUT, entry)
  return time_ms,
    (log.total - total_before - (log.corrections == "" and 0 or get_correction(log, index))) % TOTAL_MODULUS
end

--- Finds the first entry that is later than `after_ms`, or that has at most `max_units` from it on. The search is
--- exponential, because that entry is nearly always among the oldest.
---@param log Log
---@param after_ms number
---@param max_units integer
---@return integer index
---@return integer time_ms
---@return integer units
local function find_entry(log, after_ms, max_units)
  local low, high, step, found_ms, found_units = log.first_index, nil, 1, nil, nil
  while low ~= high do
    local index = high and math.floor((low + high) / 2) or low + step - 1
    local time_ms, units = read_entry(log, index)
    if time_ms > after_ms or units <= max_units then
      high = index
      found_ms = time_ms
      found_units = units
    else
      low = index + 1
      step = step * 2
    end
  end
  return high, found_ms, found_units
end

--- Adds units at `time_ms`, which is no earlier than the newest entry.
---@param log Log
---@param units integer
---@param time_ms integer
local function append_units(log, units, time_ms)
  if log.used == 0 or time_ms > log.newest_ms then
    local correction = log.corrections == "" and 0 or get_correction(log, redis.call("LLEN", log.key))
    log.appended = { struct.pack(ENTRY_LAYOUT, time_ms, (log.total - correction) % TOTAL_MODULUS) }
    log.oldest_ms, log.newest_ms = log.used == 0 and time_ms or log.oldest_ms, time_ms
  end
  log.used, log.total, log.is_changed = log.used + units, (log.total + units) % TOTAL_MODULUS, true
end

--- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the log and TTL to write, if any.
---@type Decide
local function decide_log(rule, record, now_ms, cost, is_take, adjust, key)
  local newest_ms, used, total, span_ms, expires_at_ms = decode_record(LOG_FORMAT, record, rule, now_ms)
  if not newest_ms or record and #record > RECORD_SIZE and (#record - RECORD_SIZE) % CORRECTION_SIZE ~= 1 then
    return nil
  end
  local period_ms, time_ms = rule.period_ms, now_ms > newest_ms and now_ms or newest_ms
  local log = {
    key = key,
    used = used,
    total = total,
    newest_ms = newest_ms,
    oldest_ms = newest_ms - span_ms,
    first_index = 1,
    corrections = record and #record > RECORD_SIZE and string.sub(record, RECORD_SIZE + 1) or "",
    is_changed = false,
    appended = nil,
    record = false,
  }
  if newest_ms <= time_ms - period_ms or not expires_at_ms then
    log.used = 0
  elseif log.oldest_ms <= time_ms - period_ms then
    local index, oldest_ms, units = find_entry(log, time_ms - period_ms, 0)
    log.first_index, log.oldest_ms, log.used = index, math.min(oldest_ms, newest_ms), units
  end
  if log.used == 0 then
    log.first_index, log.corrections = false, ""
    if not expires_at_ms and used > 0 then -- the entries are dated in the future, and become one at the current time
      append_units(log, used, time_ms)
    end
  end

  if adjust then
    adjust(rule, time_ms, log)
  end
  local excess, wait_ms = log.used + cost - rule.limit, 0
  local allowed = cost == 0 or excess <= 0
  if not allowed then
    -- The request passes when the entry that holds the last excess unit expires.
    local last_ms = log.oldest_ms
    if excess >= log.used or not log.first_index then
      last_ms = log.newest_ms
    elseif excess > 1 or log.corrections ~= "" then
      last_ms = math.min(log.newest_ms, (read_entry(log, find_entry(log, math.huge, log.used - excess) - 1)))
    end
    wait_ms = math.max(1, last_ms + period_ms - now_ms)
  elseif is_take and cost > 0 then
    append_units(log, cost, time_ms)
  end
  local reset_ms = log.used > 0 and log.newest_ms + period_ms - now_ms or 0
  if not log.is_changed then
    return allowed, rule.limit - log.used, wait_ms, reset_ms
  end
  span_ms = log.newest_ms - log.oldest_ms
  local ttl
  log.record, ttl =
    encode_record(LOG_FORMAT, rule, now_ms, reset_ms, expires_at_ms, log.newest_ms, log.used, log.total, span_ms)
  return allowed, rule.limit - log.used, wait_ms, reset_ms, log, ttl
end

--- Makes the changes that decide_log noted. The first write is one that Redis refuses over maxmemory.
---@param key string
---@param _call Call
---@param log Log
---@param ttl string?
local function write_log(key, _call, log, ttl)
  if not log.record then
    redis.call("UNLINK", key)
    return
  elseif not log.first_index then
    if redis.call("RPUSH", key, log.record, log.appended[1]) > 2 then
      redis.call("LTRIM", key, "-2", "-1")
    end
  else
    local head, corrections = log.first_index == 1 and "0" or string.format("%d", log.first_index - 1), log.corrections
    if corrections ~= "" then -- those of blocks that have expired go with them
      local position = string.byte(corrections) + log.first_index - 1
      corrections = string.sub(corrections, 2 + math.floor(position / BLOCK_SIZE) * CORRECTION_SIZE)
      corrections = corrections == "" and "" or string.char(position % BLOCK_SIZE) .. corrections
    end
    redis.call("LSET", key, head, log.record .. corrections)
    if log.replaced then
      for index, entry in pairs(log.replaced) do
        redis.call("LSET", key, string.format("%d", index), entry)
      end
    end
    if head ~= "0" or log.last_index then
      redis.call("LTRIM", key, head, string.format("%d", log.last_index or -1))
    end
    if log.appended then
      redis.call("RPUSH", key, unpack(log.appended))
    end
  end
  if ttl then
    redis.call("PEXPIRE", key, ttl)
  end
end

return {
  LOG_FORMAT = LOG_FORMAT,
  ENTRY_LAYOUT = ENTRY_LAYOUT,
  ENTRY_SIZE = ENTRY_SIZE,
  TOTAL_MODULUS = TOTAL_MODULUS,
  BLOCK_SIZE = BLOCK_SIZE,
  CORRECTION_LAYOUT = CORRECTION_LAYOUT,
  CORRECTION_SIZE = CORRECTION_SIZE,
  read_log = read_log,
  get_correction = get_correction,
  read_entry = read_entry,
  find_entry = find_entry,
  append_units = append_units,
  decide_log = decide_log,
  write_log = write_log,
}
