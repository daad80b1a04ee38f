-- Decides the sets of a multi_limit call. The rules of a set are all decided first, and only then written.

local reply_bad_state = require("lib.errors").reply_bad_state
local select_item = require("lib.arguments").select_item

---@class SetRule
---@field key string
---@field record any as it was read, or last written
---@field new_record any
---@field ttl string?
---@field remaining integer
---@field wait_ms integer 0 unless the rule refused
---@field reset_ms integer

--- Decides a set whose records have been read. Returns nil and a key's number if that key has an unexpected format.
---@alias Operate fun(rules: SetRule[], call: Call, now_ms: integer, reservation_key: string?):
--- allowed: boolean?, refused_by: integer, wait_ms: integer

--- Decides one rule, and keeps the result in it. Returns whether it passes (nil for a bad record), and its wait.
---@param rule SetRule
---@param now_ms integer
---@param cost integer
---@param is_take boolean
---@param adjust function?
---@return boolean? allowed
---@return integer wait_ms
local function decide_rule(rule, now_ms, cost, is_take, adjust)
  local allowed, remaining, wait_ms, reset_ms, new_record, ttl =
    rule.methods.decide(rule, rule.record, now_ms, cost, is_take, adjust, rule.key)
  rule.remaining, rule.wait_ms, rule.reset_ms, rule.new_record, rule.ttl =
    remaining, allowed and 0 or wait_ms, reset_ms, new_record, ttl
  return allowed, wait_ms
end

--- TAKE and PEEK, and the decision of RESERVE.
---@type Operate
local function take_set(rules, call, now_ms, reservation_key)
  local is_take, refused_by, wait_ms, delay_ms = call.operation ~= "PEEK", 0, 0, 0
  for index = 1, #rules do
    local rule = rules[index]
    local reserve = reservation_key and rule.cost > 0 and rule.methods.reserve
    local allowed, rule_wait_ms = decide_rule(rule, now_ms, rule.cost, is_take, reserve)
    if allowed == nil then
      return nil, index
    elseif allowed then
      delay_ms = rule_wait_ms > delay_ms and rule_wait_ms or delay_ms
    elseif refused_by == 0 or rule_wait_ms > wait_ms then
      refused_by = index
      wait_ms = rule_wait_ms
    end
  end
  if refused_by == 0 then
    return true, 0, delay_ms
  end
  for index = 1, is_take and #rules or 0 do
    local rule = rules[index]
    if rule.wait_ms == 0 or reservation_key then -- nothing is taken after all
      decide_rule(rule, now_ms, rule.cost, false)
    end
    if rule.algorithm == "BAN" and index > 1 and rules[index - 1].wait_ms > 0 then -- the refusal is a violation
      decide_rule(rule, now_ms, 0, false, rule.methods.charge)
      if rule.wait_ms > wait_ms then
        refused_by = index
        wait_ms = rule.wait_ms
      end
    end
  end
  return false, refused_by, wait_ms
end

--- Runs an operation on each set of `width` keys.
---@param keys string[]
---@param width integer
---@param call Call
---@param now_ms integer
---@param operate Operate
---@return table reply
local function decide_sets(keys, width, call, now_ms, operate)
  local rules, reply, length = call.rule, { 0, 0, 0, 0, 0, nil, nil, nil }, 0
  local detail, withdebt, is_peek = call.detail, call.withdebt, call.operation == "PEEK"
  for item = 1, #keys / width do
    if call.each then
      select_item(call, item)
    end
    for index = 1, #rules do
      local rule, key = rules[index], keys[(item - 1) * width + index]
      if rule.each then
        select_item(rule, item)
        rule.capacity = rule.methods.check and rule.methods.check(rule, now_ms) or rule.limit
      end
      rule.key, rule.record, rule.holder = key, rule.methods.read(key, call), call.holder
    end
    local allowed, refused_by, wait_ms = operate(rules, call, now_ms, width > #rules and keys[item * width])
    if allowed == nil and #keys == width then
      return reply_bad_state(keys[refused_by])
    end

    local start, min_remaining, max_reset_ms = length, allowed == nil and -1 or math.huge, 0
    for index = start + 1, start + 5 do -- in order, so that the table stays an array
      reply[index] = 0
    end
    length = start + 5
    for index = 1, #rules do
      local rule, remaining, rule_wait_ms, reset_ms = rules[index], 0, 0, 0
      if allowed ~= nil then
        if rule.new_record ~= nil and not is_peek then
          rule.methods.write(rule.key, call, rule.new_record, rule.ttl)
        end
        remaining, rule_wait_ms, reset_ms =
          (rule.remaining > 0 or withdebt) and rule.remaining or 0, rule.wait_ms, rule.reset_ms
        min_remaining = remaining < min_remaining and remaining or min_remaining
        max_reset_ms = reset_ms > max_reset_ms and reset_ms or max_reset_ms
      end
      if detail then
        reply[length + 1] = remaining
        reply[length + 2] = rule_wait_ms
        reply[length + 3] = reset_ms
        length = length + 3
      end
    end
    reply[start + 1], reply[start + 2], reply[start + 3] = allowed and 1 or 0, min_remaining, wait_ms or 0
    reply[start + 4], reply[start + 5] = max_reset_ms, refused_by
    if allowed == false and wait_ms == 0 and min_remaining < 0 then
      reply[start + 2] = 0 -- or it would read as the reply for a bad key
    end
  end
  reply[length + 1] = call.withtime and now_ms or nil
  return reply
end

--- Reads each rule's state without changing it. Returns the number of a rule whose record is bad, if any.
---@param rules SetRule[]
---@param now_ms integer
---@return integer?
local function inspect_rules(rules, now_ms)
  for index = 1, #rules do
    if decide_rule(rules[index], now_ms, 0, false) == nil then
      return index
    end
    rules[index].wait_ms, rules[index].new_record = 0, nil
  end
end

return {
  decide_rule = decide_rule,
  take_set = take_set,
  decide_sets = decide_sets,
  inspect_rules = inspect_rules,
}
