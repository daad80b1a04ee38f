--[[
@arg now_ms 0..9000000000000: Unix time that replaces the server's clock for this call: for tests, simulation,
  and servers that refuse TIME. Keys then live one real minute longer.
]]

--- Returns the time of the call in Unix milliseconds, and the microseconds within that millisecond.
---@param call Call
---@return integer now_ms
---@return integer microseconds
local function get_time(call)
  if call.now_ms then
    return call.now_ms, 0
  end
  local time = redis.call("TIME")
  local microseconds = time[2] + 0
  return time[1] * 1000 + (microseconds - microseconds % 1000) / 1000, microseconds % 1000
end

--- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
---@param call Call
---@param lifetime_ms integer
---@return string
local function format_ttl(call, lifetime_ms)
  return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
end

return { get_time = get_time, format_ttl = format_ttl }
