--[[
A count that starts again each period.

The first admitted request opens a window of one period, unless ALIGN, or FROM and UNTIL, place it.

@example login:ada , TAKE 2 1000
@define options [ALIGN] [FROM] [UNTIL]
]]
local parse_arguments = require("arguments").parse_arguments
local get_window_end = require("lib.limit.fixed_window").get_window_end
local WINDOW_FORMAT = require("lib.limit.fixed_window").WINDOW_FORMAT
local struct = require("lib.struct").struct
local encode_record = require("lib.limit.record").encode_record
local write_record = require("lib.limit.record").write_record
local get_time = require("lib.time").get_time

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end

-- The usual TAKE: one rule for all keys. The first key in an unusual state, and the keys after it, go to decide_items
-- below, which also has every other operation and option.
local limit, cost, partial = call.limit, call.cost or 1, nil
local is_usual = call.operation == "TAKE" and not (call.each or call.from_ms or call.until_ms or call["repeat"])
if is_usual and cost > 0 and cost <= limit then
  local now_ms, reply, length, pcall_redis = get_time(call), { 0, 0, 0, 0, nil }, 0, redis.pcall
  for item = 1, #KEYS do
    local key = KEYS[item]
    local record = pcall_redis("GET", key)
    -- The window had its first request `open_ms` before the last write, and ends `left_ms` after it.
    local format, updated_at_ms, used, open_ms, left_ms, lifetime_ms = WINDOW_FORMAT, 0, 0, 0, 0, 0
    if record and #record == 27 then
      format, updated_at_ms, used, open_ms, left_ms, lifetime_ms = struct.unpack("<I2I6I5I5I5I4", record)
    elseif record then
      break
    end
    if format ~= WINDOW_FORMAT or used > limit or updated_at_ms > now_ms then
      break
    end

    open_ms = open_ms + (now_ms - updated_at_ms)
    left_ms = left_ms - (now_ms - updated_at_ms)
    if left_ms <= 0 then
      used, open_ms, left_ms = 0, 0, get_window_end(call, now_ms) - now_ms
    end
    local allowed = used + cost <= limit
    if allowed then
      used = used + cost
      local new_record, ttl =
        encode_record(WINDOW_FORMAT, call, now_ms, left_ms, updated_at_ms + lifetime_ms, now_ms, used, open_ms, left_ms)
      if write_record(key, call, new_record, ttl) then
        break
      end
    end
    reply[length + 1] = allowed and 1 or 0
    reply[length + 2] = limit - used
    reply[length + 3] = allowed and 0 or left_ms
    reply[length + 4] = left_ms
    length = length + 4
  end
  if length == 4 * #KEYS then
    reply[length + 1] = call.withtime and now_ms or nil
    return reply
  end
  partial = { reply = reply, item_count = length / 4, now_ms = now_ms }
end

local read_string = require("lib.values").read_string
local check_window = require("lib.limit.fixed_window").check_window
local decide_window = require("lib.limit.fixed_window").decide_window
local decide_items = require("lib.limit.items").decide_items

if call.operation == "TAKE" or call.operation == "PEEK" then
  return decide_items(KEYS, call, read_string, write_record, check_window, decide_window, nil, partial)
end

if call.operation == "REFUND" then
  local refund_window = require("lib.limit.fixed_window").refund_window
  return decide_items(KEYS, call, read_string, write_record, check_window, decide_window, refund_window)
end

local reset_items = require("lib.limit.items").reset_items
return reset_items(KEYS, call, read_string, WINDOW_FORMAT)
