-- Refunds and late charges on a sliding log.

local BLOCK_SIZE = require("lib.limit.sliding_log").BLOCK_SIZE
local CORRECTION_LAYOUT = require("lib.limit.sliding_log").CORRECTION_LAYOUT
local CORRECTION_SIZE = require("lib.limit.sliding_log").CORRECTION_SIZE
local ENTRY_LAYOUT = require("lib.limit.sliding_log").ENTRY_LAYOUT
local ENTRY_SIZE = require("lib.limit.sliding_log").ENTRY_SIZE
local TOTAL_MODULUS = require("lib.limit.sliding_log").TOTAL_MODULUS
local add_units = require("lib.limit.record").add_units
local append_units = require("lib.limit.sliding_log").append_units
local find_entry = require("lib.limit.sliding_log").find_entry
local get_correction = require("lib.limit.sliding_log").get_correction
local get_take_time = require("lib.limit.record").get_take_time
local read_entry = require("lib.limit.sliding_log").read_entry
local struct = require("lib.struct").struct

--- Returns the entries from index `first` to `last`, with `units` added to their running totals.
---@param log Log
---@param first integer
---@param last integer
---@param units integer
---@return string[]
local function shift_entries(log, first, last, units)
  local entries = redis.call("LRANGE", log.key, string.format("%d", first), string.format("%d", last))
  for position, entry in ipairs(entries) do
    if #entry == ENTRY_SIZE then
      local time_ms, total_before = struct.unpack(ENTRY_LAYOUT, entry)
      entries[position] = struct.pack(ENTRY_LAYOUT, time_ms, (total_before + units) % TOTAL_MODULUS)
    end
  end
  return entries
end

--- Removes units from an entry far from the newest: rewrites its block up to it, and corrects the blocks before.
---@param log Log
---@param index integer
---@param units integer
local function remove_deep_units(log, index, units)
  log.corrections = log.corrections == "" and "\0" or log.corrections
  local position = index - 1 + string.byte(log.corrections)
  local first, block = math.max(log.first_index, index - position % BLOCK_SIZE), math.floor(position / BLOCK_SIZE)
  log.replaced = {}
  for offset, entry in ipairs(shift_entries(log, first, index, units)) do
    log.replaced[first + offset - 1] = entry
  end
  local parts = { string.sub(log.corrections, 1, 1) }
  for earlier = 0, block do
    local correction = get_correction(log, index - (block - earlier) * BLOCK_SIZE) + (earlier < block and units or 0)
    parts[#parts + 1] = struct.pack(CORRECTION_LAYOUT, correction % TOTAL_MODULUS)
  end
  log.corrections = table.concat(parts) .. string.sub(log.corrections, 2 + (block + 1) * CORRECTION_SIZE)
end

--- Returns units of the entry at rule.at_ms, or without that the newest units. It rewrites BLOCK_SIZE entries at most.
---@param rule Rule
---@param time_ms integer
---@param log Log
local function refund_log(rule, time_ms, log)
  local units, index, entry_units, later_ms, later_units = math.min(rule.cost or 1, log.used), nil, nil, nil, 0
  if rule.at_ms and log.first_index then
    local at_ms = get_take_time(rule, time_ms)
    local found_index, found_ms, found_units = find_entry(log, at_ms - 1, 0)
    later_ms, later_units = read_entry(log, found_index + 1)
    index = found_index
    entry_units = found_ms == at_ms and found_units - later_units or 0
    units = math.min(units, entry_units)
  end
  if units <= 0 or not log.first_index then
    return
  elseif later_units == 0 then
    log.last_index = find_entry(log, math.huge, units) - 1
    log.newest_ms = math.max(log.oldest_ms, math.min(log.newest_ms, (read_entry(log, log.last_index))))
  elseif redis.call("LLEN", log.key) - index <= BLOCK_SIZE then
    local is_emptied = units == entry_units and log.corrections == "" -- corrections depend on the entries' indexes
    if log.corrections ~= "" then -- they tell decide_log that an entry may be empty, so they must outlast this one
      local block_count = math.floor((index - 1 + string.byte(log.corrections)) / BLOCK_SIZE) + 1
      log.corrections = log.corrections
        .. string.rep("\0", math.max(0, 1 + block_count * CORRECTION_SIZE - #log.corrections))
    end
    log.appended, log.last_index = shift_entries(log, index + 1, -1, -units), is_emptied and index - 1 or index
    log.oldest_ms = is_emptied and index == log.first_index and math.min(later_ms, log.newest_ms) or log.oldest_ms
  else
    remove_deep_units(log, index, units)
  end
  log.total = log.replaced and log.total or (log.total - units) % TOTAL_MODULUS
  log.used, log.is_changed = log.used - units, true
end

--- Charges units even past the limit, unless they have expired. They count from their time, or from the newest entry's.
---@param rule Rule
---@param time_ms integer
---@param log Log
local function charge_log(rule, time_ms, log)
  local at_ms, units = get_take_time(rule, time_ms), add_units(log.used, rule.cost) - log.used
  if units > 0 and at_ms > time_ms - rule.period_ms then
    append_units(log, units, log.used > 0 and math.max(at_ms, log.newest_ms) or at_ms)
  end
end

return { refund_log = refund_log, charge_log = charge_log }
