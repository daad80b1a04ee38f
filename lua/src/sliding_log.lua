--[[
An exact count over the last period.

A unit admitted at t counts during [t, t + period). The log keeps one entry for each millisecond that admitted anything.

@example sms:15551234 , TAKE 5 3600000
@cost One TIME per call. Per key, one read, two writes if it changes, and O(log n) reads to pass n expired entries.
  A refund rewrites at most 256 entries.
@define options
@define merging
@define repeating
]]
local parse_arguments = require("arguments").parse_arguments
local decide_log = require("lib.limit.sliding_log").decide_log
local read_log = require("lib.limit.sliding_log").read_log
local write_log = require("lib.limit.sliding_log").write_log
local decide_items = require("lib.limit.items").decide_items

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
if call.operation == "TAKE" or call.operation == "PEEK" then
  return decide_items(KEYS, call, read_log, write_log, nil, decide_log)
end

if call.operation == "REFUND" then
  local refund_log = require("lib.limit.log_adjust").refund_log
  return decide_items(KEYS, call, read_log, write_log, nil, decide_log, refund_log)
end

local LOG_FORMAT = require("lib.limit.sliding_log").LOG_FORMAT
local reset_items = require("lib.limit.items").reset_items
return reset_items(KEYS, call, read_log, LOG_FORMAT)
