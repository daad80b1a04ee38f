-- Changes the order of the waiters. Tickets are numbered in order of arrival.
local ADMITTED = require("lib.room.records").ADMITTED
local OFFERED = require("lib.room.records").OFFERED
local RETURNED = require("lib.room.records").RETURNED
local WAITING = require("lib.room.records").WAITING
local count_overflow = require("lib.room.overflow").count_overflow
local delete_nodes = require("lib.room.overflow").delete_nodes
local delete_page = require("lib.room.records").delete_page
local find_by_ticket = require("lib.room.records").find_by_ticket
local free_slot = require("lib.room.slots").free_slot
local has_free_slot = require("lib.room.limits").has_free_slot
local index_tickets = require("lib.room.records").index_tickets
local offer_slot = require("lib.room.slots").offer_slot
local update_overflow = require("lib.room.overflow").update_overflow
local write_record = require("lib.room.records").write_record

-- Keeps `gaps` and `returned` small enough for Redis to free at once.
local MAX_SET_SIZE = 8192
-- How many tickets one call examines to fill slots (enough for all of its items), and to find expired records.
local MAX_OFFER_STEPS, MAX_CLEANUP_STEPS = 128, 32

---@param room Room
---@param key string
---@param ticket integer
---@return 0|1 added_count
local function add_member(room, key, ticket)
  local score = string.format("%d", ticket)
  room.needs_ttl[key] = true
  return redis.call("ZADD", key, score, "#" .. score)
end

---@param room Room
---@param ticket integer
local function add_gap(room, ticket)
  if room.gap_count < MAX_SET_SIZE then
    room.gap_count = room.gap_count + add_member(room, room.gaps_key, ticket)
  else
    update_overflow(room, ticket, 1)
  end
end

---@param room Room
---@param ticket integer
---@return boolean was_gap
local function remove_gap(room, ticket)
  if room.gap_count > 0 and redis.call("ZREM", room.gaps_key, string.format("#%d", ticket)) == 1 then
    room.gap_count = room.gap_count - 1
    return true
  elseif room.overflow_end > ticket and count_overflow(room, ticket, ticket + 1) > 0 then
    update_overflow(room, ticket, -1)
    return true
  end
  return false
end

---@param room Room
local function remove_gaps_before_head(room)
  if room.gap_count > 0 then
    local max_score = string.format("(%d", room.head)
    room.gap_count = room.gap_count - redis.call("ZREMRANGEBYSCORE", room.gaps_key, "-inf", max_score)
  end
end

--- Swaps the newest ticket with a random early arrival's, possibly itself. That is one step of the Fisher-Yates
--- shuffle, so every order is equally likely and no work remains when the room opens.
---@param room Room
---@param visitor Visitor
local function shuffle_ticket(room, visitor)
  local first, last = math.max(room.shuffle_start, room.head), visitor.ticket
  local digest = redis.sha1hex(string.format("%d %d ", room.salt, last) .. room.get_entropy())
  local drawn = first + tonumber(string.sub(digest, 1, 12), 16) % (last - first + 1)
  if drawn >= last then
    return
  end
  local displaced = find_by_ticket(room, drawn)
  if displaced then
    displaced.ticket = last
    write_record(room, displaced)
    index_tickets(room, last, displaced.bucket)
  end
  if not (displaced and displaced.status == WAITING) and remove_gap(room, drawn) then
    add_gap(room, last)
  end
  visitor.ticket = drawn
  index_tickets(room, drawn, visitor.bucket)
end

--- Issues a ticket to a visitor who has no record.
---@param room Room
---@param visitor Visitor
local function enqueue_visitor(room, visitor)
  if room.queue_length == 0 then
    room.head = room.tail
    remove_gaps_before_head(room)
  end
  visitor.ticket = room.tail
  visitor.status = WAITING
  visitor.deadline_ms = room.clock_ms
  visitor.extension_ms = 0
  index_tickets(room, room.tail, visitor.bucket)
  room.tail = room.tail + 1
  room.queue_length = room.queue_length + 1
  if room.is_early then
    shuffle_ticket(room, visitor)
  else
    room.shuffle_start = room.tail
  end
end

--- Moves a visitor who was skipped, or whose offer expired, ahead of the queue. Such visitors are ordered by ticket.
--- While `returned` is full they wait directly behind it.
---@param room Room
---@param visitor Visitor
local function restore_skipped(room, visitor)
  if
    visitor.status == WAITING and visitor.ticket < room.head
    or visitor.status == OFFERED and visitor.deadline_ms <= room.cutoff_ms
  then
    visitor.status = WAITING
    if room.returned_count < MAX_SET_SIZE then
      visitor.status = RETURNED
      room.returned_count = room.returned_count + add_member(room, room.returned_key, visitor.ticket)
    end
  end
end

--- Releases a visitor's queue position or slot, and clears `visitor.status`.
---@param room Room
---@param visitor Visitor
local function release_visitor(room, visitor)
  if visitor.status == RETURNED then
    local member = string.format("#%d", visitor.ticket)
    room.returned_count = room.returned_count - redis.call("ZREM", room.returned_key, member)
  elseif visitor.status == WAITING and visitor.ticket >= room.head then
    room.queue_length = math.max(0, room.queue_length - 1)
    add_gap(room, visitor.ticket)
  else
    free_slot(room, visitor)
  end
  visitor.status = nil
end

--- Removes the record of a visitor whose session has ended, or whose poll is overdue by `away_ms`.
---@param room Room
---@param visitor Visitor
---@return boolean was_removed
local function remove_if_expired(room, visitor)
  local expiry_ms = visitor.status >= ADMITTED and room.now_ms or room.cutoff_ms - room.away_ms
  if visitor.deadline_ms > expiry_ms then
    return false
  end
  release_visitor(room, visitor)
  write_record(room, visitor)
  return true
end

--- Removes the first ticket from the queue.
---@param room Room
---@return Visitor? visitor nil if they no longer wait
local function dequeue_ticket(room)
  if room.returned_count > 0 then
    local ticket = tonumber(string.match(redis.call("ZPOPMIN", room.returned_key)[1], "^#(%d+)$") or room.tail)
    room.returned_count = room.returned_count - 1
    local visitor = find_by_ticket(room, ticket)
    return visitor and visitor.status == RETURNED and visitor or nil
  end
  local visitor = find_by_ticket(room, room.head)
  local is_waiting = visitor and visitor.status == WAITING
  room.head = room.head + 1
  room.queue_length = math.min(room.queue_length - (is_waiting and 1 or 0), room.tail - room.head)
  return is_waiting and visitor or nil
end

--- Offers free slots to the first waiters, and skips those whose poll is overdue by two claim windows. No offer lasts
--- beyond that time either, so waiters who left together delay the others only once.
---@param room Room
local function fill_slots(room)
  local old_head = room.head
  room.offer_steps = room.offer_steps or 0
  while room.queue_length + room.returned_count > 0 and has_free_slot(room) do
    if room.offer_steps == MAX_OFFER_STEPS then
      room.has_backlog = true
      break
    end
    room.offer_steps = room.offer_steps + 1
    local visitor = dequeue_ticket(room)
    if visitor then
      local skip_ms = visitor.deadline_ms + 2 * room.claim_ms
      if room.cutoff_ms < skip_ms then
        offer_slot(room, visitor, math.min(math.max(room.clock_ms, visitor.deadline_ms) + room.claim_ms, skip_ms))
        write_record(room, visitor)
      elseif visitor.status == RETURNED then
        visitor.status = WAITING
        write_record(room, visitor)
      end
    end
  end
  if room.head > old_head then
    remove_gaps_before_head(room)
  end
end

--- Removes expired records before the head, oldest first.
---@param room Room
---@param max_steps integer
---@return boolean has_more
local function clean_dequeued(room, max_steps)
  for _ = 1, max_steps do
    if room.oldest >= room.head then
      return false
    end
    local visitor = find_by_ticket(room, room.oldest)
    if visitor and not remove_if_expired(room, visitor) then
      return false
    end
    delete_page(room, room.oldest)
    delete_nodes(room, room.oldest)
    room.oldest = room.oldest + 1
  end
  return true
end

--- Continues a cyclic scan of the queue for expired records.
---@param room Room
---@return boolean has_removed
local function clean_queue(room)
  local has_removed = false
  for _ = 1, math.min(MAX_CLEANUP_STEPS, room.tail - room.head) do
    if room.scan_cursor < room.head or room.scan_cursor >= room.tail then
      room.scan_cursor = room.head
    end
    local visitor = find_by_ticket(room, room.scan_cursor)
    has_removed = visitor and remove_if_expired(room, visitor) or has_removed
    room.scan_cursor = room.scan_cursor + 1
  end
  return has_removed
end

--- Removes some expired records, and schedules the next clean-up: at once if there may be more, or else in a second.
---@param room Room
---@param call Call
local function remove_expired(room, call)
  local has_more = clean_dequeued(room, MAX_CLEANUP_STEPS + call.items)
  room.next_cleanup_ms = (clean_queue(room) or has_more) and room.now_ms or room.now_ms + 1000
end

return {
  enqueue_visitor = enqueue_visitor,
  restore_skipped = restore_skipped,
  release_visitor = release_visitor,
  remove_if_expired = remove_if_expired,
  fill_slots = fill_slots,
  remove_expired = remove_expired,
}
