--- Returns the position of a ticket in the queue: its distance from the head, minus the gaps that those who left have
--- made, plus those who have returned after being skipped.
---@param room Room
---@param ticket integer at least `room.head`
---@return integer
local function get_queue_position(room, ticket)
  local head, queue_length = room.head, room.queue_length
  local position = ticket - head + 1
  if room.gap_count > 0 then
    position = position - redis.call("ZCOUNT", room.gaps_key, "-inf", string.format("%d", ticket))
  end
  if room.overflow_end > head then
    local count_overflow = require("lib.room.overflow").count_overflow
    position = math.max(1, position - count_overflow(room, head, ticket))
  end
  return room.returned_count + (position < queue_length and position or queue_length)
end

return { get_queue_position = get_queue_position }
