--[[
@arg duration_ms 1..31622400000: For BAN, how long the first ban lasts. Default: the period.
@arg maxduration_ms 1..31622400000: For BAN, each further ban lasts twice as long, up to this. The next ban is a first
  one again once this long, and at least one period, has passed since the last one ended. Default: DURATION.
]]
-- An escalating ban. A violation is a refusal by the preceding rule, or a failure that the caller reports with CHARGE.

local format_ttl = require("lib.time").format_ttl
local struct = require("lib.struct").struct

-- A format tag, the time of the write, the end of the last ban, and the number of bans. Then follows the time of each
-- violation since that ban, oldest first.
local BAN_LAYOUT, BAN_SIZE, BAN_FORMAT, VIOLATION_LAYOUT, VIOLATION_SIZE = "<I2I6I6I1", 15, 0x20FA, "<I6", 6

---@param rule Rule
---@return integer capacity
---@return string? err
local function check_ban(rule)
  rule.duration_ms = rule.duration_ms or rule.period_ms
  return 1000000000000,
    rule.limit > 1000 and "the limit of BAN is at most 1000"
      or rule.maxduration_ms and rule.maxduration_ms < rule.duration_ms and "MAXDURATION must be at least DURATION"
      or nil
end

--- Refuses while the subject is banned. `adjust` returns how many violations to count; none count during a ban.
---@type Decide
local function decide_ban(rule, record, now_ms, _cost, _is_take, adjust)
  local format, updated_at_ms, banned_until_ms, ban_count = BAN_FORMAT, 0, 0, 0
  if record and (#record < BAN_SIZE or (#record - BAN_SIZE) % VIOLATION_SIZE ~= 0) then
    return nil
  elseif record then
    format, updated_at_ms, banned_until_ms, ban_count = struct.unpack(BAN_LAYOUT, record)
  end
  if format ~= BAN_FORMAT then
    return nil
  end
  local violations = record and string.sub(record, BAN_SIZE + 1) or ""
  local has_clock_stepped_back = updated_at_ms > now_ms + 60000 and not rule.now_ms
  if has_clock_stepped_back then
    banned_until_ms = math.max(0, banned_until_ms - updated_at_ms + now_ms)
    violations = ""
  end

  local max_duration_ms = rule.maxduration_ms or rule.duration_ms
  local history_ms = math.max(max_duration_ms, rule.period_ms)
  local new_count = adjust and banned_until_ms <= now_ms and adjust(rule) or 0
  if new_count > 0 then
    local start = 1
    while start <= #violations and struct.unpack(VIOLATION_LAYOUT, violations, start) <= now_ms - rule.period_ms do
      start = start + VIOLATION_SIZE
    end
    violations = string.sub(violations, start)
    if #violations / VIOLATION_SIZE + new_count < rule.limit then
      violations = violations .. string.rep(struct.pack(VIOLATION_LAYOUT, now_ms), new_count)
    else
      ban_count = now_ms < banned_until_ms + history_ms and math.min(ban_count + 1, 64) or 1
      banned_until_ms = now_ms + math.min(rule.duration_ms * 2 ^ (ban_count - 1), max_duration_ms)
      violations = ""
    end
  end

  local wait_ms, new_record, ttl = math.max(0, banned_until_ms - now_ms), nil, nil
  if new_count > 0 or has_clock_stepped_back then
    new_record = struct.pack(BAN_LAYOUT, BAN_FORMAT, now_ms, banned_until_ms, ban_count) .. violations
    ttl = format_ttl(rule, math.max(rule.period_ms, ban_count > 0 and banned_until_ms + history_ms - now_ms or 0))
  end
  return wait_ms == 0, wait_ms == 0 and rule.capacity or 0, wait_ms, wait_ms, new_record, ttl
end

---@param rule Rule
---@return integer violation_count
local function charge_ban(rule)
  return rule.cost
end

return { check_ban = check_ban, decide_ban = decide_ban, charge_ban = charge_ban }
