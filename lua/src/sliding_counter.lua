--[[
A close estimate of the count over the last period, in constant memory.

Windows are aligned to the epoch. Usage is the current window's count, plus the previous window's count times the
share of it that the last period covers, rounded down.

@example user:42 , TAKE 1000 3600000
@define options
]]
local parse_arguments = require("arguments").parse_arguments
local decide_counter = require("lib.limit.sliding_counter").decide_counter
local read_string = require("lib.values").read_string
local write_record = require("lib.limit.record").write_record
local decide_items = require("lib.limit.items").decide_items

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
if call.operation == "TAKE" or call.operation == "PEEK" then
  return decide_items(KEYS, call, read_string, write_record, nil, decide_counter)
end

if call.operation == "REFUND" then
  local refund_counter = require("lib.limit.sliding_counter").refund_counter
  return decide_items(KEYS, call, read_string, write_record, nil, decide_counter, refund_counter)
end

local COUNTER_FORMAT = require("lib.limit.sliding_counter").COUNTER_FORMAT
local reset_items = require("lib.limit.items").reset_items
return reset_items(KEYS, call, read_string, COUNTER_FORMAT)
