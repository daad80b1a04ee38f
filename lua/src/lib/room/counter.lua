-- An expiry counter counts slots that are each held until a deadline. Its sorted set has one member per deadline,
-- "#<deadline>:<count>", so 100,000 sessions cost as little to expire, or for Redis to free, as a thousand.

---@class ExpiryCounter
---@field key string
---@field total integer
---@field first_deadline_ms? integer
---@field deltas table<integer, integer> by deadline, not yet written

---@param member string?
---@return integer deadline_ms
---@return integer count
local function parse_member(member)
  local deadline_ms, count = string.match(member or "", "^#(%d+):(%d+)$")
  return tonumber(deadline_ms or 0), tonumber(count or 0)
end

---@param key string
---@param total integer
---@param first_member string?
---@return ExpiryCounter
local function create_counter(key, total, first_member)
  return { key = key, total = total, first_deadline_ms = total > 0 and parse_member(first_member) or nil, deltas = {} }
end

--- Counts the slots that have expired at `now_ms`, in at most `max_members` members.
---@param counter ExpiryCounter
---@param now_ms integer
---@param max_members integer
---@return integer slot_count
---@return integer member_count
local function count_expired(counter, now_ms, max_members)
  if not counter.first_deadline_ms or counter.first_deadline_ms > now_ms then
    return 0, 0
  end
  local members = redis.call("ZRANGEBYSCORE", counter.key, "-inf", string.format("%d", now_ms), "LIMIT", 0, max_members)
  local slot_count = 0
  for _, member in ipairs(members) do
    slot_count = slot_count + select(2, parse_member(member))
  end
  return math.min(slot_count, counter.total), #members
end

---@param counter ExpiryCounter
---@param now_ms integer
---@return integer slot_count
local function free_expired(counter, now_ms)
  local slot_count, member_count = count_expired(counter, now_ms, 256)
  if member_count > 0 then
    redis.call("ZREMRANGEBYRANK", counter.key, 0, member_count - 1)
    counter.total = counter.total - slot_count
    counter.first_deadline_ms = counter.total > 0 and parse_member(redis.call("ZRANGE", counter.key, "0", "0")[1])
      or nil
  end
  return slot_count
end

-- Above this many slots, a deadline is rounded up by at most 0.4% of its distance, so that slots share members.
local MAX_EXACT_SLOTS = 1024

---@param counter ExpiryCounter
---@param deadline_ms integer
---@param now_ms integer
---@return integer deadline_ms after rounding, which `release_slot` needs
local function hold_slot(counter, deadline_ms, now_ms)
  local resolution_ms = 1
  while counter.total >= MAX_EXACT_SLOTS and resolution_ms * 512 < deadline_ms - now_ms do
    resolution_ms = resolution_ms * 2
  end
  deadline_ms = math.ceil(deadline_ms / resolution_ms) * resolution_ms
  counter.deltas[deadline_ms] = (counter.deltas[deadline_ms] or 0) + 1
  counter.total = counter.total + 1
  counter.first_deadline_ms = math.min(counter.first_deadline_ms or deadline_ms, deadline_ms)
  return deadline_ms
end

--- Frees a slot before its deadline.
---@param counter ExpiryCounter
---@param deadline_ms integer
local function release_slot(counter, deadline_ms)
  counter.deltas[deadline_ms] = (counter.deltas[deadline_ms] or 0) - 1
  counter.total = math.max(0, counter.total - 1)
end

---@param room Room
---@param counter ExpiryCounter
local function save_counter(room, counter)
  for deadline_ms, delta in pairs(counter.deltas) do
    if delta ~= 0 then
      local score = string.format("%d", deadline_ms)
      local old_member = redis.call("ZRANGEBYSCORE", counter.key, score, score, "LIMIT", "0", "1")[1]
      local count = select(2, parse_member(old_member)) + delta
      if old_member then
        redis.call("ZREM", counter.key, old_member)
      end
      if count > 0 then
        redis.call("ZADD", counter.key, score, string.format("#%d:%d", deadline_ms, count))
      end
      room.needs_ttl[counter.key] = true
    end
  end
end

return {
  create_counter = create_counter,
  count_expired = count_expired,
  free_expired = free_expired,
  hold_slot = hold_slot,
  release_slot = release_slot,
  save_counter = save_counter,
}
