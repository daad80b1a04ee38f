-- The operations of multi_limit that change usage without asking whether it fits.

local decide_rule = require("lib.limit.sets").decide_rule
local inspect_rules = require("lib.limit.sets").inspect_rules
local take_set = require("lib.limit.sets").take_set

--- CHARGE and SETUSED
---@type Operate
local function charge_set(rules, call, now_ms)
  local bad_index = inspect_rules(rules, now_ms)
  if bad_index then
    return nil, bad_index
  end
  for _, rule in ipairs(rules) do
    local cost = rule.cost
    rule.cost, rule.at_ms =
      call.clamp and math.max(0, math.min(cost, rule.remaining)) or cost,
      call.age_ms and math.max(0, now_ms - call.age_ms)
    rule.record = call.operation == "CHARGE" and rule.record
    decide_rule(rule, now_ms, 0, true, rule.methods.charge)
    rule.cost, rule.wait_ms = cost, 0
    if call.operation == "SETUSED" and cost == 0 then
      redis.call("UNLINK", rule.key)
    end
  end
  return true, 0, 0
end

--- TAKE with OVERDRAW
---@type Operate
local function overdraw_set(rules, call, now_ms)
  local allowed, refused_by, wait_ms = take_set(rules, call, now_ms)
  if allowed ~= false then
    return allowed, refused_by, wait_ms
  end
  wait_ms = 0
  for index, rule in ipairs(rules) do
    if rule.wait_ms > 0 and rule.methods.charge then
      decide_rule(rule, now_ms, 0, true, rule.methods.charge)
      if rule.new_record ~= nil then
        rule.methods.write(rule.key, call, rule.new_record, rule.ttl)
      end
      rule.record = rule.methods.read(rule.key, call)
      decide_rule(rule, now_ms, math.min(rule.cost, rule.capacity), false)
    end
    if rule.wait_ms > wait_ms then
      refused_by = index
      wait_ms = rule.wait_ms
    end
  end
  return false, refused_by, wait_ms
end

--- RELEASE and RENEW
---@type Operate
local function update_slots(rules, call, now_ms)
  local is_held = true
  for index, rule in ipairs(rules) do
    local allowed =
      decide_rule(rule, now_ms, 0, false, call.operation == "RENEW" and rule.methods.renew or rule.methods.release)
    if allowed == nil then
      return nil, index
    end
    is_held = is_held and allowed
  end
  return is_held, 0, 0
end

return { charge_set = charge_set, overdraw_set = overdraw_set, update_slots = update_slots }
