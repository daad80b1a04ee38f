--[[
Orders the processes that wait for one subject of a limiter, and pauses them all.

It stores only the longest-waiting request that any process has reported. A process whose own oldest request is newer
lets that one go first, so a large request is not starved by small ones.

@example partner-api , CLAIM 8f3a61c2 250 4000
@key queue: The waiters of one subject. CHECK takes several keys; there, a key of an unexpected type or format
  answers `0 -1 0 0`.
@items 1000
@cost One TIME per call, one GET per key, and at most one write.

@arg token text 1..64: Names the process.
@arg age_ms 0..9000000000000: How long the process's oldest request has waited.
@arg retry_ms 0..9000000000000: How long until that request tries again.
@arg pause_ms 1..31622400000: How long nobody should send.

@reply precedence
@field pause_ms: How long the subject stays paused; 0 if it is not.
@field other: 1 if another process has the oldest request. Else this and the next two fields are 0.
@field age_ms: How long that request has waited.
@field retry_ms: How long until it tries again.

@op CHECK token [NOW] -> precedence (readonly): Says who goes first.
@op CLAIM token age_ms retry_ms [NOW] -> precedence (resend alone): Records the process's oldest request for 3 s,
  unless another process has an older one.
@op YIELD token [NOW] -> precedence (resend urgent alone): Removes the process's request.
@op PAUSE pause_ms [NOW] -> precedence (resend alone): Pauses the subject. It never shortens a pause.
]]
local parse_arguments = require("arguments").parse_arguments
local get_time = require("lib.time").get_time
local read_string = require("lib.values").read_string
local struct = require("lib.struct").struct

-- A format tag, the end of the pause, and the oldest request's arrival, next attempt and expiry. Its token follows.
local LAYOUT, SIZE, FORMAT = "<I2I6I6I6I6", 26, 0x21FA

--- Applies the call's operation to one key. Returns the reply's fields, or nothing for an unexpected format.
---@param key string
---@param call Call
---@param now_ms integer
---@return integer? pause_ms, integer other, integer age_ms, integer retry_ms
local function apply_operation(key, call, now_ms)
  local operation, record = call.operation, read_string(key, call)
  local format, paused_until_ms, arrived_at_ms, retry_at_ms, expires_at_ms, token = FORMAT, 0, 0, 0, 0, ""
  if record and #record >= SIZE then
    format, paused_until_ms, arrived_at_ms, retry_at_ms, expires_at_ms = struct.unpack(LAYOUT, record)
    token = string.sub(record, SIZE + 1)
  end
  if format ~= FORMAT or record and #record < SIZE then
    return nil
  end

  -- A request that expires over 3 s from now was recorded before the server's clock stepped back.
  local is_other = now_ms < expires_at_ms and expires_at_ms <= now_ms + 3000 and token ~= call.token
  local is_changed = true
  if operation == "CLAIM" and not (is_other and arrived_at_ms <= now_ms - call.age_ms) then
    is_other, token = false, call.token
    arrived_at_ms, retry_at_ms, expires_at_ms = math.max(0, now_ms - call.age_ms), now_ms + call.retry_ms, now_ms + 3000
  elseif operation == "YIELD" and token == call.token then
    expires_at_ms = 0
  elseif operation == "PAUSE" then
    paused_until_ms = math.max(paused_until_ms, now_ms + call.pause_ms)
  else
    is_changed = false
  end

  local needed_ms = math.max(paused_until_ms, expires_at_ms) - now_ms
  if is_changed and needed_ms > 0 then
    local format_ttl = require("lib.time").format_ttl
    record = struct.pack(LAYOUT, FORMAT, paused_until_ms, arrived_at_ms, retry_at_ms, expires_at_ms) .. token
    redis.call("SET", key, record, "PX", format_ttl(call, needed_ms))
  elseif is_changed then
    redis.call("UNLINK", key)
  end
  local pause_ms = math.max(0, paused_until_ms - now_ms)
  if is_other then
    return pause_ms, 1, math.max(0, now_ms - arrived_at_ms), math.max(0, retry_at_ms - now_ms)
  end
  return pause_ms, 0, 0, 0
end

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local now_ms, reply = get_time(call), {}
for item = 1, #KEYS do
  local pause_ms, other, age_ms, retry_ms = apply_operation(KEYS[item], call, now_ms)
  if not pause_ms and #KEYS == 1 then
    local reply_bad_state = require("lib.errors").reply_bad_state
    return reply_bad_state(KEYS[1])
  end
  reply[item * 4 - 3] = pause_ms or 0
  reply[item * 4 - 2] = other or -1
  reply[item * 4 - 1] = age_ms or 0
  reply[item * 4] = retry_ms or 0
end
return reply
