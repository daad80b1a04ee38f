--[[
@arg keep_ms 1..31622400000: How long a reservation can be settled. Default one day.
]]
-- A charge that is corrected afterwards. Its key holds a tag, a digest of the keys that were charged, the time of the
-- take, how long it can be settled, and each rule's cost.

local decide_rule = require("lib.limit.sets").decide_rule
local format_ttl = require("lib.time").format_ttl
local inspect_rules = require("lib.limit.sets").inspect_rules
local read_string = require("lib.values").read_string
local struct = require("lib.struct").struct
local take_set = require("lib.limit.sets").take_set

-- Under the tag of format version 1, token buckets have no mark for the reservation.
local RESERVATION_TAG, UNMARKED_TAG, DIGEST_END = "\250\7", "\250\6", 18
local TIMES_LAYOUT, COSTS_START = "<I6I5", 30
-- A cost and the time of its mark, which is later than the take's if the clock had stepped back; or only a cost.
local MARKED_COST_LAYOUT, MARKED_COST_SIZE, COST_LAYOUT, COST_SIZE = "<I5I6", 11, "<I5", 5

--- Returns the digest of a set's keys, and its reservation: false unless that is open, and nil if its key is bad.
---@param rules SetRule[]
---@param call Call
---@param now_ms integer
---@param key string
---@return string digest
---@return string|false|nil reservation
---@return integer? taken_at_ms
local function read_reservation(rules, call, now_ms, key)
  local names, rule_count = key, 0
  for index = #rules, 1, -1 do
    if rules[index].algorithm ~= "BAN" then -- a ban has nothing to settle
      names = rules[index].key .. "\0" .. names
      rule_count = rule_count + 1
    end
  end
  local digest, reservation = string.sub(redis.sha1hex(names), 1, DIGEST_END - #RESERVATION_TAG), read_string(key, call)
  if not reservation then
    return digest, false
  end
  local cost_size = (#reservation - COSTS_START + 1) / rule_count
  local tag = cost_size == MARKED_COST_SIZE and RESERVATION_TAG or cost_size == COST_SIZE and UNMARKED_TAG
  if not tag or string.sub(reservation, 1, DIGEST_END) ~= tag .. digest then
    return digest, nil
  end
  local taken_at_ms, keep_ms = struct.unpack(TIMES_LAYOUT, reservation, DIGEST_END + 1)
  return digest, now_ms < taken_at_ms + keep_ms and reservation, taken_at_ms
end

--- RESERVE
---@type Operate
local function reserve_set(rules, call, now_ms, key)
  local keep_ms, digest, reservation = call.keep_ms or 86400000, read_reservation(rules, call, now_ms, key)
  if reservation ~= false then
    local bad_index = inspect_rules(rules, now_ms) or not reservation and #rules + 1
    return not bad_index or nil, bad_index or 0, 0
  end
  for index = 1, #rules do
    rules[index].keep_ms = keep_ms
  end
  local allowed, refused_by, wait_ms = take_set(rules, call, now_ms, key)
  if allowed then
    reservation = RESERVATION_TAG .. digest .. struct.pack(TIMES_LAYOUT, now_ms, keep_ms)
    for index = 1, #rules do
      local rule = rules[index]
      if rule.algorithm ~= "BAN" then
        reservation = reservation .. struct.pack(MARKED_COST_LAYOUT, rule.cost, rule.mark_time_ms or 0)
      end
    end
    redis.call("SET", key, reservation, "PX", format_ttl(call, keep_ms))
  end
  return allowed, refused_by, wait_ms
end

--- SETTLE
---@type Operate
local function settle_set(rules, call, now_ms, key)
  local _, reservation, taken_at_ms = read_reservation(rules, call, now_ms, key)
  if not reservation then
    local bad_index = inspect_rules(rules, now_ms) or reservation == nil and #rules + 1
    if bad_index then
      return nil, bad_index
    end
    return false, 0, 0
  end
  local is_marked = string.sub(reservation, 1, #RESERVATION_TAG) == RESERVATION_TAG
  for index = 1, #rules do
    local rule, position = rules[index], COSTS_START + (is_marked and MARKED_COST_SIZE or COST_SIZE) * (index - 1)
    local taken, mark_time_ms = struct.unpack(is_marked and MARKED_COST_LAYOUT or COST_LAYOUT, reservation, position)
    local methods, settled = rule.methods, rule.cost
    local adjust = methods.release
      or taken > 0 and is_marked and methods.settle
      or settled > taken and methods.charge
      or settled < taken and methods.refund
    rule.taken, rule.mark_time_ms, rule.settled = taken, mark_time_ms, settled
    rule.cost, rule.at_ms = math.abs(settled - taken), settled < taken and taken_at_ms or nil
    local allowed = decide_rule(rule, now_ms, 0, false, adjust)
    rule.cost, rule.wait_ms = settled, 0
    if allowed == nil then
      return nil, index
    end
  end
  redis.call("UNLINK", key) -- before the rules are written, so that those writes pass over maxmemory too
  return true, 0, 0
end

return { reserve_set = reserve_set, settle_set = settle_set }
