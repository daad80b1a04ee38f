-- Validates the RULE clauses of multi_limit, and binds each to the functions of its algorithm.

local read_string = require("lib.values").read_string
local select_item = require("lib.arguments").select_item
local write_record = require("lib.limit.record").write_record

---@class Algorithm
---@field read fun(key: string, call: Call): any
---@field write fun(key: string, call: Call, record: any, ttl: string?)
---@field decide Decide
---@field check? fun(rule: Rule, now_ms: integer): integer, string?
---@field refund? function
---@field charge? function
---@field reserve? function
---@field settle? function replaces refund and charge for a reservation that `reserve` saw
---@field release? function
---@field renew? function

---@class SetRule: Rule
---@field methods Algorithm

--- Returns the functions of a rule's algorithm. Those that only adjust usage are defined if `is_adjusting` is set.
---@param name string
---@param is_adjusting boolean
---@return Algorithm
local function load_algorithm(name, is_adjusting)
  if name == "TOKEN_BUCKET" or name == "LEAKY_BUCKET" then
    local check_bucket = require("lib.limit.bucket").check_bucket
    local decide_bucket = require("lib.limit.bucket").decide_bucket
    local methods = { read = read_string, write = write_record, decide = decide_bucket, check = check_bucket }
    if is_adjusting then
      local charge_bucket = require("lib.limit.bucket").charge_bucket
      local refund_bucket = require("lib.limit.bucket").refund_bucket
      methods.charge = charge_bucket
      if name == "TOKEN_BUCKET" then
        local add_mark = require("lib.limit.marks").add_mark
        local settle_mark = require("lib.limit.marks").settle_mark
        methods.refund, methods.reserve, methods.settle = refund_bucket, add_mark, settle_mark
      end
    end
    return methods
  elseif name == "FIXED_WINDOW" then
    local check_window = require("lib.limit.fixed_window").check_window
    local decide_window = require("lib.limit.fixed_window").decide_window
    local methods = { read = read_string, write = write_record, decide = decide_window, check = check_window }
    if is_adjusting then
      local charge_window = require("lib.limit.fixed_window").charge_window
      local refund_window = require("lib.limit.fixed_window").refund_window
      methods.charge, methods.refund = charge_window, refund_window
    end
    return methods
  elseif name == "SLIDING_COUNTER" then
    local decide_counter = require("lib.limit.sliding_counter").decide_counter
    local charge_counter = require("lib.limit.sliding_counter").charge_counter
    local refund_counter = require("lib.limit.sliding_counter").refund_counter
    return {
      read = read_string,
      write = write_record,
      decide = decide_counter,
      charge = charge_counter,
      refund = refund_counter,
    }
  elseif name == "SLIDING_LOG" then
    local decide_log = require("lib.limit.sliding_log").decide_log
    local read_log = require("lib.limit.sliding_log").read_log
    local write_log = require("lib.limit.sliding_log").write_log
    local methods = { read = read_log, write = write_log, decide = decide_log }
    if is_adjusting then
      local charge_log = require("lib.limit.log_adjust").charge_log
      local refund_log = require("lib.limit.log_adjust").refund_log
      methods.charge, methods.refund = charge_log, refund_log
    end
    return methods
  elseif name == "BAN" then
    local charge_ban = require("lib.limit.ban").charge_ban
    local check_ban = require("lib.limit.ban").check_ban
    local decide_ban = require("lib.limit.ban").decide_ban
    return { read = read_string, write = write_record, decide = decide_ban, check = check_ban, charge = charge_ban }
  end
  local decide_slots = require("lib.limit.in_flight").decide_slots
  local read_slots = require("lib.limit.in_flight").read_slots
  local release_slot = require("lib.limit.in_flight").release_slot
  local renew_slot = require("lib.limit.in_flight").renew_slot
  local write_slots = require("lib.limit.in_flight").write_slots
  return { read = read_slots, write = write_slots, decide = decide_slots, release = release_slot, renew = renew_slot }
end

--- Gives a rule the arguments and capacity of one set. Returns an error if they are invalid.
---@param rule SetRule
---@param call Call
---@param item integer
---@param now_ms integer
---@return string? err
local function prepare_rule(rule, call, item, now_ms)
  if rule.each then
    select_item(rule, item)
  end
  local name, operation, capacity, err = rule.algorithm, call.operation, rule.limit, nil
  if rule.methods.check then
    capacity, err = rule.methods.check(rule, now_ms)
  end
  rule.capacity, rule.cost = capacity, rule.cost or 1
  if (rule.burst or rule.refill) and name ~= "TOKEN_BUCKET" then
    return "BURST and REFILL are for TOKEN_BUCKET"
  elseif (rule.queue or rule.within_ms) and name ~= "LEAKY_BUCKET" then
    return "QUEUE and WITHIN are for LEAKY_BUCKET"
  elseif (rule.align_ms or rule.from_ms or rule.until_ms) and name ~= "FIXED_WINDOW" then
    return "ALIGN, FROM and UNTIL are for FIXED_WINDOW"
  elseif (rule.duration_ms or rule.maxduration_ms) and name ~= "BAN" then
    return "DURATION and MAXDURATION are for BAN"
  elseif name == "BAN" and operation == "SETTLE" then
    return "SETTLE takes no BAN"
  elseif name == "IN_FLIGHT" then
    local has_holder = call.holder or call.each and call.each.holder or operation == "PEEK" or operation == "SETUSED"
    return operation == "SETUSED" and rule.cost > 0 and "SETUSED can only set IN_FLIGHT to 0"
      or rule.limit > 1000000 and "the limit of IN_FLIGHT is at most 1000000"
      or operation ~= "SETTLE" and operation ~= "CHARGE" and rule.cost > 1 and "the cost of IN_FLIGHT is 0 or 1"
      or not has_holder and operation ~= "CHARGE" and "IN_FLIGHT needs HOLDER"
  elseif operation == "RELEASE" or operation == "RENEW" then
    return operation .. " is for IN_FLIGHT"
  end
  local must_fit = operation == "TAKE" and not call.overdraw or operation == "PEEK" or operation == "RESERVE"
  return err
    or must_fit and rule.cost > capacity and string.format("cost %d is above the capacity of %d", rule.cost, capacity)
end

--- Binds the call's rules to their algorithms. Returns an error if a rule or key of any set is invalid.
---@param keys string[]
---@param width integer keys per set
---@param call Call
---@param now_ms integer
---@return string? err
local function prepare_rules(keys, width, call, now_ms)
  local is_adjusting, previous = call.operation ~= "TAKE" and call.operation ~= "PEEK" or call.overdraw, nil
  local ban_count = 0
  for index, rule in ipairs(call.rule) do
    ban_count = rule.algorithm == "BAN" and ban_count + 1 or ban_count
    if index - ban_count > 16 or ban_count > 16 then
      return call.operation .. " needs 1 to 16 RULE clauses, besides up to 16 with BAN"
    end
    rule.methods = previous and previous.algorithm == rule.algorithm and previous.methods
      or load_algorithm(rule.algorithm, is_adjusting)
    rule.now_ms, rule.is_leaky = call.now_ms, rule.algorithm == "LEAKY_BUCKET" or nil
    for item = 1, rule.each and call.items or 1 do
      local err = prepare_rule(rule, call, item, now_ms)
      if err then
        return "rule " .. index .. ": " .. err
      end
    end
    previous = rule
  end
  for index = 1, #keys do
    for other = index - (index - 1) % width, index - 1 do
      if keys[other] == keys[index] then
        return "a key stands twice in one set"
      end
    end
  end
end

return { prepare_rules = prepare_rules }
