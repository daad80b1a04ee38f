--[[
@key subject: The state of one subject. Several keys get one independent decision each, in order, and a key may
  repeat. Among several, a key of an unexpected type or format answers `0 -1 0 0` and the others go on.
@items 1000
@cost One TIME per call, one GET per key, and one write per changed key.

@arg cost 0..1000000000000 each: The units to take or return, at most the capacity. Default 1.
@arg at_ms 0..9000000000000 each: The time of the take, from WITHTIME. Only what still counts of that take is
  returned. Without it, the latest units are.
@arg repeat 1..1000 each: Decides the item up to this many times, with a reply each, and stops at the first refusal.
@arg now_ms 0..9000000000000 each: Unix time that replaces the server's clock: for tests, simulation, and servers that
  refuse TIME. Keys then live one real minute longer.

@reply decision
@field allowed: 1 or 0. A refused request costs nothing.
@field remaining: Whole units that could be taken right now, after this call.
@field wait_ms: Refused: the minimum wait after which this request passes. Allowed: how long to delay it (0, except
  in a leaky bucket).
@field reset_ms: The minimum wait after which `remaining` is back at capacity.

@define merging [MOREKEYS]
@define repeating [REPEAT]
@define refunding [AT]
@op TAKE limit period_ms [COST] [WITHTIME] [WITHDEBT] $options [NOW] $repeating $merging -> decision ():
  Takes the cost, if it fits.
@op PEEK limit period_ms [COST] [WITHTIME] [WITHDEBT] $options [NOW] $merging -> decision (readonly):
  Says whether TAKE would
  pass. The other fields describe the state as it is.
@op REFUND limit period_ms [COST] $refunding [WITHDEBT] $options [NOW] -> decision (urgent): Returns units, never
  above capacity. Give it the rule of the take.
@op RESET [NOW] -> decision (frees): Deletes the subject's state, and answers `1 0 0 0`.
]]
-- Runs one algorithm over the keys of a call.

local decode_record = require("lib.limit.record").decode_record

--- TAKE, PEEK and REFUND: validates every item, then reads, decides and writes each in turn.
---@param keys string[]
---@param call Rule
---@param read fun(key: string, call: Call): string|false
---@param write fun(key: string, call: Call, record: any, ttl: string?): boolean?
---@param check? fun(rule: Rule, now_ms: integer): integer, string?
---@param decide Decide
---@param refund function?
---@param partial? { reply: integer[], item_count: integer, now_ms: integer } the items that are decided already
---@return table reply
local function decide_items(keys, call, read, write, check, decide, refund, partial)
  local get_time = require("lib.time").get_time
  local each, is_take, is_peek = call.each, call.operation == "TAKE", call.operation == "PEEK"
  local now_ms = partial and partial.now_ms or each and each.now_ms and 0 or get_time(call)
  local attempt_count, capacities = 0, each and {}
  for item = 1, each and #keys or 1 do
    if each then
      local select_item = require("lib.arguments").select_item
      select_item(call, item)
    end
    local capacity, err = call.limit, nil
    if check then
      capacity, err = check(call, call.now_ms or now_ms)
    end
    attempt_count = attempt_count + (call["repeat"] or 1) * (each and 1 or #keys)
    err = err or attempt_count > 10000 and "REPEAT asks for over 10000 decisions in all"
    if err or (call.cost or 1) > capacity then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return reply_bad_argument(err or string.format("cost %d is above the capacity of %d", call.cost, capacity))
    end
    call.capacity = capacity
    if each then
      capacities[item] = capacity
    end
  end

  local reply, length = partial and partial.reply or { 0, 0, 0, 0, nil }, partial and 4 * partial.item_count or 0
  local cost, attempts = refund and 0 or call.cost or 1, call["repeat"] or 1
  for item = length / 4 + 1, #keys do
    if each then
      for name, values in pairs(each) do
        call[name] = values[item]
      end
      now_ms, cost, attempts = call.now_ms or now_ms, refund and 0 or call.cost or 1, call["repeat"] or 1
      call.capacity = capacities[item]
    end
    local key, start = keys[item], length
    local record, is_changed, ttl = read(key, call), false, nil
    local allowed
    repeat
      local remaining, wait_ms, reset_ms, new_record, new_ttl
      allowed, remaining, wait_ms, reset_ms, new_record, new_ttl =
        decide(call, record, now_ms, cost, is_take, refund, key)
      reply[length + 1] = allowed and 1 or 0
      reply[length + 2] = remaining and (remaining > 0 or call.withdebt) and remaining or 0
      reply[length + 3] = wait_ms
      reply[length + 4] = reset_ms
      length = length + 4
      if new_record ~= nil then
        record, ttl, is_changed = new_record, new_ttl or ttl, not is_peek
      end
    until not allowed or length == start + 4 * attempts
    if allowed == nil or is_changed and write(key, call, record, ttl) then
      if #keys == 1 then
        local reply_bad_state = require("lib.errors").reply_bad_state
        return reply_bad_state(key)
      end
      for index = start + 1, length do
        reply[index] = index == start + 2 and -1 or index <= start + 4 and 0 or nil
      end
      length = start + 4
    end
  end
  reply[length + 1] = call.withtime and now_ms or nil
  return reply
end

--- RESET
---@param keys string[]
---@param call Rule
---@param read fun(key: string, call: Call): string|false
---@param format integer
---@return table reply
local function reset_items(keys, call, read, format)
  local reply = {}
  for item, key in ipairs(keys) do
    local is_valid = decode_record(format, read(key, call), call, 0) ~= nil
    if is_valid then
      redis.call("UNLINK", key)
    elseif #keys == 1 then
      local reply_bad_state = require("lib.errors").reply_bad_state
      return reply_bad_state(key)
    end
    for field, value in ipairs({ is_valid and 1 or 0, is_valid and 0 or -1, 0, 0 }) do
      reply[item * 4 - 4 + field] = value
    end
  end
  return reply
end

return { decide_items = decide_items, reset_items = reset_items }
