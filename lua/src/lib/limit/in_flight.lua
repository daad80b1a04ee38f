--[[
@arg holder text 1..60 each: Names the request that holds the IN_FLIGHT slots. Make it random, and new for each request.
]]
-- The in-flight limit: a sorted set with one member per request, whose score is the time at which its lease expires.

local format_ttl = require("lib.time").format_ttl

-- Every member starts with this, which tells the set from any other.
local SLOT_TAG = "\250\8"

---@class SlotChange
---@field member string
---@field expires_at_ms integer? nil to remove the member
---@field has_expired_slots boolean
---@field is_renewal boolean?
---@field now_ms integer

--- Returns the member that expires first and its score, in a table that is empty if the key is absent. Returns "" if
--- the key has another type or format.
---@param key string
---@return string[]|string
local function read_slots(key)
  local first = redis.pcall("ZRANGE", key, "0", "0", "WITHSCORES")
  if first.err then
    return string.find(first.err, "WRONGTYPE", 1, true) and "" or redis.call("ZRANGE", key, "0", "0", "WITHSCORES")
  end
  return first[1] and string.sub(first[1], 1, #SLOT_TAG) ~= SLOT_TAG and "" or first
end

--- Decides one request. Nobody knows when a slot will be released, so a refusal names a wait of at most a second.
---@type Decide
local function decide_slots(rule, first, now_ms, cost, is_take, adjust, key)
  if first == "" then
    return nil
  end
  local used = first and first[1] and redis.call("ZCOUNT", key, string.format("(%d", now_ms), "+inf") or 0
  local allowed, change = cost == 0 or used < rule.limit, nil
  if adjust then
    local expires_at_ms = used > 0 and tonumber(redis.call("ZSCORE", key, SLOT_TAG .. rule.holder) or "0")
    allowed = expires_at_ms and expires_at_ms > now_ms
    if allowed then
      change = { member = SLOT_TAG .. rule.holder, now_ms = now_ms }
      used = adjust(rule, change, used)
    end
  elseif allowed and is_take and cost > 0 then
    local has_expired_slots = first[1] ~= nil and tonumber(first[2]) <= now_ms
    change = {
      member = SLOT_TAG .. rule.holder,
      expires_at_ms = now_ms + rule.period_ms,
      has_expired_slots = has_expired_slots,
      now_ms = now_ms,
    }
    used = used + 1
  end
  local wait_ms = (allowed or adjust) and 0 or math.min(1000, rule.period_ms)
  return allowed,
    rule.limit - used,
    wait_ms,
    used > 0 and rule.period_ms or 0,
    change,
    change and format_ttl(rule, 2 * rule.period_ms)
end

---@param _rule Rule
---@param _change SlotChange
---@param used integer
---@return integer used
local function release_slot(_rule, _change, used)
  return used - 1
end

---@param rule Rule
---@param change SlotChange
---@param used integer
---@return integer used
local function renew_slot(rule, change, used)
  change.expires_at_ms, change.is_renewal = change.now_ms + rule.period_ms, true
  return used
end

---@param key string
---@param _call Call
---@param change SlotChange
---@param ttl string
local function write_slots(key, _call, change, ttl)
  if not change.expires_at_ms then
    redis.call("ZREM", key, change.member)
    return
  end
  if change.is_renewal then
    redis.call("PEXPIRE", key, ttl) -- first, so that the ZADD passes over maxmemory too
  end
  redis.call("ZADD", key, string.format("%d", change.expires_at_ms), change.member)
  if change.has_expired_slots then
    redis.call("ZREMRANGEBYSCORE", key, "-inf", string.format("%d", change.now_ms))
  end
  if not change.is_renewal then
    redis.call("PEXPIRE", key, ttl)
  end
end

return {
  read_slots = read_slots,
  decide_slots = decide_slots,
  release_slot = release_slot,
  renew_slot = renew_slot,
  write_slots = write_slots,
}
