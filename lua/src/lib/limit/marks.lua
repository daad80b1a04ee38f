-- Exact refunds for a token bucket's reservations.
--
-- The exact refund is the lesser of the unused units and the reservation's level: the lowest `used` since its take, as
-- earlier refunds have corrected it. A later reservation's level is never lower. So the bucket's history ends with a
-- stack of marks, oldest first, each with a time, its level's increment over the mark before, and a count of open
-- reservations. A reservation belongs to the newest mark that is no later than its take. Refilling lowers the stack
-- from the top, and a refund from its own mark downward.
--
-- Levels count 1 ÷ scale of a unit. The scale is period_ms, which makes them exact, unless that would overflow.

local HISTORY_LAYOUT = require("lib.limit.history").HISTORY_LAYOUT
local HISTORY_SIZE = require("lib.limit.history").HISTORY_SIZE
local add_units = require("lib.limit.record").add_units
local return_tokens = require("lib.limit.bucket").return_tokens
local struct = require("lib.struct").struct

-- The top mark's level, the scale, and the longest KEEP of any reservation precede the marks.
local STACK_LAYOUT, STACK_SIZE, MARK_LAYOUT, MARK_SIZE, MAX_MARKS = "<I7I5I5", 17, "<I6I7I4", 17, 1024

---@class Stack
---@field marks string
---@field level integer of the top mark
---@field scale integer
---@field keep_ms integer
---@field until_ms integer

---@param rule Rule
---@param scale integer
---@param used integer
---@param progress integer
---@return integer level
local function convert_to_level(rule, scale, used, progress)
  local fraction = rule.refill == "INTERVAL" and 0 or scale > 1 and progress or progress > 0 and 1 or 0
  return math.max(0, math.min(used * scale - fraction, 2 ^ 52))
end

--- Lowers the level of the mark at `index`, and of all later ones, by up to `amount`. Returns by how much.
---@param stack Stack
---@param index integer
---@param amount integer
---@param closed_count integer how many of that mark's reservations end
---@return integer removed
local function lower_marks(stack, index, amount, closed_count)
  local marks, removed, open_count = stack.marks, 0, -closed_count
  local earlier, later = "", string.sub(marks, index * MARK_SIZE + 1)
  for offset = (index - 1) * MARK_SIZE, 0, -MARK_SIZE do
    local time_ms, increment, count = struct.unpack(MARK_LAYOUT, marks, offset + 1)
    local rest = increment - (amount - removed)
    open_count = open_count + count
    removed = rest > 0 and amount or removed + increment
    if rest > 0 then -- this mark stays above the one before, and takes the reservations of those that did not
      earlier = string.sub(marks, 1, offset)
      if open_count > 0 then
        earlier = earlier .. struct.pack(MARK_LAYOUT, time_ms, rest, open_count)
      elseif later ~= "" then
        time_ms, increment, count = struct.unpack(MARK_LAYOUT, later)
        later = struct.pack(MARK_LAYOUT, time_ms, increment + rest, count) .. string.sub(later, MARK_SIZE + 1)
      else
        stack.level = stack.level - rest
      end
      break
    end
  end
  stack.marks, stack.level = earlier .. later, stack.level - removed
  return removed
end

--- Reads the stack, and lowers it to the lowest `used` since it was written.
---@param rule Rule
---@param history string
---@return Stack
local function decode_stack(rule, history)
  local size = #history - HISTORY_SIZE - STACK_SIZE
  if size <= 0 or size % MARK_SIZE ~= 0 then
    local is_exact = rule.refill ~= "INTERVAL" and rule.capacity * rule.period_ms <= 2 ^ 50
    return { marks = "", level = 0, scale = is_exact and rule.period_ms or 1, keep_ms = 0, until_ms = 0 }
  end
  local _, _, _, min_used, min_progress, until_ms = struct.unpack(HISTORY_LAYOUT, history)
  local level, scale, keep_ms = struct.unpack(STACK_LAYOUT, history, HISTORY_SIZE + 1)
  local stack = {
    marks = string.sub(history, -size),
    level = level,
    scale = math.max(1, scale),
    keep_ms = keep_ms,
    until_ms = until_ms,
  }
  local excess = level - convert_to_level(rule, stack.scale, min_used, min_progress)
  if excess > 0 then
    lower_marks(stack, size / MARK_SIZE, excess, 0)
  end
  return stack
end

---@param stack Stack
---@param history string
---@param time_ms integer
---@param used integer
---@param progress integer
---@return string history
local function encode_stack(stack, history, time_ms, used, progress)
  local peak_limit, changed_at_ms, peak_until_ms = 0, 0, 0
  if history ~= "" then
    peak_limit, changed_at_ms, peak_until_ms = struct.unpack(HISTORY_LAYOUT, history)
  end
  if stack.marks == "" and peak_until_ms <= time_ms then
    return ""
  end
  return struct.pack(HISTORY_LAYOUT, peak_limit, changed_at_ms, peak_until_ms, used, progress, stack.until_ms)
    .. (stack.marks == "" and "" or struct.pack(STACK_LAYOUT, math.max(0, stack.level), stack.scale, stack.keep_ms))
    .. stack.marks
end

--- Marks a reservation of rule.cost units, which is about to be taken, and sets rule.mark_time_ms.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param progress integer
---@param history string
---@return integer used, integer progress, string history
local function add_mark(rule, time_ms, used, progress, history)
  local stack = decode_stack(rule, history)
  rule.mark_time_ms, stack.keep_ms = time_ms, math.max(stack.keep_ms, rule.keep_ms)
  if stack.marks ~= "" and struct.unpack(MARK_LAYOUT, stack.marks) + stack.keep_ms <= time_ms then
    lower_marks(stack, 1, 0, 2 ^ 32) -- its reservations can no longer be settled
  end
  local marks, count = stack.marks, 1
  local increment = math.max(0, convert_to_level(rule, stack.scale, used + rule.cost, progress) - stack.level)
  local mark_time_ms, top_increment, top_count = -1, 0, 0
  if marks ~= "" then
    mark_time_ms, top_increment, top_count = struct.unpack(MARK_LAYOUT, marks, #marks - MARK_SIZE + 1)
  end
  if mark_time_ms == time_ms or #marks >= MAX_MARKS * MARK_SIZE then
    -- On a full stack the reservation shares an earlier mark, whose level is a lower bound for its own.
    increment = mark_time_ms == time_ms and increment or 0
    marks = string.sub(marks, 1, -MARK_SIZE - 1)
    count = top_count + 1
  else
    mark_time_ms = time_ms
    top_increment = 0
  end
  stack.marks = marks .. struct.pack(MARK_LAYOUT, mark_time_ms, top_increment + increment, count)
  stack.level, stack.until_ms = stack.level + increment, math.max(stack.until_ms, time_ms + rule.keep_ms)
  return used, progress, encode_stack(stack, history, time_ms, used + rule.cost, progress)
end

--- Ends a reservation of rule.taken units at rule.mark_time_ms, whose real cost was rule.settled.
---@param rule Rule
---@param time_ms integer
---@param used integer
---@param progress integer
---@param history string
---@return integer used, integer progress, string history
local function settle_mark(rule, time_ms, used, progress, history)
  local stack, unused = decode_stack(rule, history), rule.taken - rule.settled
  local low, high = 0, rule.mark_time_ms <= time_ms and #stack.marks / MARK_SIZE or 0
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if struct.unpack(MARK_LAYOUT, stack.marks, (middle - 1) * MARK_SIZE + 1) <= rule.mark_time_ms then
      low = middle
    else
      high = middle - 1
    end
  end
  local removed = lower_marks(stack, low, math.max(0, math.min(unused * stack.scale, 2 ^ 52)), 1)
  local fraction = removed % stack.scale
  used, progress = return_tokens(rule, used, progress, (removed - fraction) / stack.scale, fraction)
  return add_units(used, math.max(0, -unused)), progress, encode_stack(stack, history, time_ms, used, progress)
end

return { add_mark = add_mark, settle_mark = settle_mark }
