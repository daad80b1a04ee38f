--[[
An even pace, first in, first out.

One unit leaves each period ÷ limit. An admitted caller must delay its request by `wait_ms`, which is its turn; a
request that overflows the queue is refused. Only the newest request can be cancelled, or two callers would leave
together.

@example partner-api , TAKE 10 1000 QUEUE 3
@define options [QUEUE] [WITHIN]
@drop REFUND
@arg drained_ms 0..9000000000000: The time of the take, from WITHTIME, plus its reset_ms.
@op CANCEL limit period_ms drained_ms [COST] [QUEUE] [NOW] -> decision (urgent alone): Takes a request out of the queue
  if it is the newest there. `allowed` says whether it was.
@op INSPECT period_ms [NOW] -> usage (readonly alone): Says what is queued, without knowing the limit.
]]
local parse_arguments = require("arguments").parse_arguments
local check_bucket = require("lib.limit.bucket").check_bucket
local decide_bucket = require("lib.limit.bucket").decide_bucket
local read_string = require("lib.values").read_string
local write_record = require("lib.limit.record").write_record
local decide_items = require("lib.limit.items").decide_items

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
call.is_leaky = true
if call.operation == "TAKE" or call.operation == "PEEK" then
  return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket)
end

local get_time = require("lib.time").get_time

if call.operation == "CANCEL" then
  local return_tokens = require("lib.limit.bucket").return_tokens
  local now_ms, record = get_time(call), read_string(KEYS[1], call)
  call.capacity = check_bucket(call)
  local is_valid, remaining, _, reset_ms = decide_bucket(call, record, now_ms, 0, false)
  if is_valid and now_ms + reset_ms ~= call.drained_ms then
    return { 0, math.max(0, remaining), 0, reset_ms }
  end
  ---@param rule Rule
  ---@param _time_ms integer
  ---@param used integer
  ---@param progress integer
  ---@param history string
  ---@return integer used, integer progress, string history
  local function remove_request(rule, _time_ms, used, progress, history)
    used, progress = return_tokens(rule, used, progress, rule.cost or 1, 0)
    return used, progress, history
  end
  return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket, remove_request)
end

if call.operation == "INSPECT" then
  local inspect_bucket = require("lib.limit.bucket").inspect_bucket
  return inspect_bucket(KEYS[1], call, get_time(call))
end

local LEAKY_BUCKET_FORMAT = require("lib.limit.bucket").LEAKY_BUCKET_FORMAT
local reset_items = require("lib.limit.items").reset_items
return reset_items(KEYS, call, read_string, LEAKY_BUCKET_FORMAT)
