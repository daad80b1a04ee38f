--[[
A steady rate, with room for a burst.

The bucket starts full and refills at limit ÷ period. No fraction of a token is ever lost.

@example user:42 , TAKE 100 60000 BURST 20 COST 3
@define options [BURST] [REFILL]
@define refunding [AT] [TAKEN]
@op INSPECT period_ms [REFILL] [NOW] -> usage (readonly alone): Says what is used, without knowing the limit.
]]
local parse_arguments = require("arguments").parse_arguments
local refill_tokens = require("lib.limit.bucket").refill_tokens
local get_refill_ms = require("lib.limit.bucket").get_refill_ms
local TOKEN_BUCKET_FORMAT = require("lib.limit.bucket").TOKEN_BUCKET_FORMAT
local struct = require("lib.struct").struct
local encode_record = require("lib.limit.record").encode_record
local write_record = require("lib.limit.record").write_record
local get_time = require("lib.time").get_time

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end

-- The usual TAKE: one continuous rule for all keys. The first key in an unusual state, and the keys after it, go to
-- decide_items below, which also has every other operation and option.
local limit, period_ms, cost, partial = call.limit, call.period_ms, call.cost or 1, nil
local capacity = call.burst or limit
local is_usual = call.operation == "TAKE" and not (call.each or call.refill or call["repeat"])
if is_usual and cost > 0 and cost <= capacity and capacity <= 99 * limit then
  local now_ms, reply, length, pcall_redis = get_time(call), { 0, 0, 0, 0, nil }, 0, redis.pcall
  for item = 1, #KEYS do
    local key = KEYS[item]
    local record, used, progress, expires_at_ms = pcall_redis("GET", key), 0, 0, 0
    if record then
      if #record ~= 27 then
        break
      end
      local format, updated_at_ms, stored_used, stored_progress, stored_limit, lifetime_ms =
        struct.unpack("<I2I6I5I5I5I4", record)
      if format ~= TOKEN_BUCKET_FORMAT or stored_limit ~= limit or stored_used > capacity or updated_at_ms > now_ms then
        break
      end
      used, progress = refill_tokens(stored_used, stored_progress, now_ms - updated_at_ms, limit, period_ms)
      expires_at_ms = updated_at_ms + lifetime_ms
    end

    local allowed, wait_ms = 1, 0
    if used + cost <= capacity then
      used = used + cost
    else
      allowed = 0
      wait_ms = get_refill_ms(used + cost - capacity, progress, limit, period_ms)
    end
    local reset_ms = get_refill_ms(used, progress, limit, period_ms)
    if allowed == 1 then
      local new_record, ttl =
        encode_record(TOKEN_BUCKET_FORMAT, call, now_ms, reset_ms, expires_at_ms, now_ms, used, progress, limit)
      if write_record(key, call, new_record, ttl) then
        break
      end
    end
    reply[length + 1] = allowed
    reply[length + 2] = capacity - used
    reply[length + 3] = wait_ms
    reply[length + 4] = reset_ms
    length = length + 4
  end
  if length == 4 * #KEYS then
    reply[length + 1] = call.withtime and now_ms or nil
    return reply
  end
  partial = { reply = reply, item_count = length / 4, now_ms = now_ms }
end

local read_string = require("lib.values").read_string
local check_bucket = require("lib.limit.bucket").check_bucket
local decide_bucket = require("lib.limit.bucket").decide_bucket
local decide_items = require("lib.limit.items").decide_items

if call.operation == "TAKE" or call.operation == "PEEK" then
  return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket, nil, partial)
end

if call.operation == "REFUND" then
  local refund_bucket = require("lib.limit.bucket").refund_bucket
  return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket, refund_bucket)
end

if call.operation == "INSPECT" then
  local inspect_bucket = require("lib.limit.bucket").inspect_bucket
  return inspect_bucket(KEYS[1], call, get_time(call))
end

local reset_items = require("lib.limit.items").reset_items
return reset_items(KEYS, call, read_string, TOKEN_BUCKET_FORMAT)
