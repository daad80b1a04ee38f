-- Every change of a visitor's status, for JOIN, CHECK, ADMIT and LEAVE.
local ADMITTED = require("lib.room.records").ADMITTED
local HAS_PASS = require("lib.room.records").HAS_PASS
local NOTICE_EARLY = require("lib.room.limits").NOTICE_EARLY
local OFFERED = require("lib.room.records").OFFERED
local RETURNED = require("lib.room.records").RETURNED
local STATE_ABSENT = require("lib.room.limits").STATE_ABSENT
local STATE_ADMITTED = require("lib.room.limits").STATE_ADMITTED
local STATE_FULL = require("lib.room.limits").STATE_FULL
local STATE_WAITING = require("lib.room.limits").STATE_WAITING
local create_estimator = require("lib.room.limits").create_estimator
local decode_record = require("lib.room.records").decode_record
local enqueue_visitor = require("lib.room.queue").enqueue_visitor
local extend_session = require("lib.room.slots").extend_session
local fill_slots = require("lib.room.queue").fill_slots
local find_by_item = require("lib.room.records").find_by_item
local get_notice = require("lib.room.limits").get_notice
local get_queue_position = require("lib.room.position").get_queue_position
local has_free_slot = require("lib.room.limits").has_free_slot
local offer_slot = require("lib.room.slots").offer_slot
local release_slot = require("lib.room.counter").release_slot
local release_visitor = require("lib.room.queue").release_visitor
local remove_if_expired = require("lib.room.queue").remove_if_expired
local restore_skipped = require("lib.room.queue").restore_skipped
local save_counter = require("lib.room.counter").save_counter
local save_nodes = require("lib.room.overflow").save_nodes
local start_session = require("lib.room.slots").start_session
local write_record = require("lib.room.records").write_record

---@param room Room
---@param item integer
---@return Visitor
local function find_unexpired(room, item)
  local visitor = find_by_item(room, item)
  if visitor.status then
    remove_if_expired(room, visitor)
  end
  return visitor
end

--- Stores the deadline of a waiter's next poll, and returns their ticket without its `opening`.
---@param room Room
---@param visitor Visitor
---@return integer state, integer position, integer eta_ms, integer poll_ms, integer session_ms, integer notice
local function reply_waiting(room, visitor)
  local position, notice = 1, get_notice(room, visitor.status == RETURNED)
  local eta_ms, poll_ms
  if room.is_early then
    position = 0 -- it would change, and would tell the visitor whether to leave and draw again
    eta_ms = room.opens_ms - room.now_ms
    poll_ms = math.min(room.claim_ms, eta_ms + math.ceil(room.claim_ms / 10))
    notice = NOTICE_EARLY
  else
    if visitor.status ~= OFFERED and visitor.ticket < room.head then
      local rank = redis.call("ZRANK", room.returned_key, string.format("#%d", visitor.ticket))
      position = (rank or room.returned_count) + 1
    elseif visitor.status ~= OFFERED then
      position = get_queue_position(room, visitor.ticket)
    end
    eta_ms, poll_ms = create_estimator(room)(position)
  end
  if visitor.status == OFFERED then
    offer_slot(room, visitor, room.clock_ms + poll_ms + room.claim_ms)
  else
    visitor.deadline_ms = room.clock_ms + poll_ms
  end
  write_record(room, visitor)
  return STATE_WAITING, position, eta_ms, room.has_backlog and 0 or poll_ms, 0, notice
end

---@param room Room
---@param call Call
---@param visitor Visitor
---@return integer state, integer position, integer eta_ms, integer poll_ms, integer session_ms, integer notice
local function reply_admitted(room, call, visitor)
  if call.pass_ms then
    visitor.status = HAS_PASS
    room.passes_end_ms = math.max(room.passes_end_ms, math.min(room.now_ms + call.pass_ms, visitor.deadline_ms))
  end
  write_record(room, visitor)
  return STATE_ADMITTED, 0, 0, 0, visitor.deadline_ms - room.now_ms, 0
end

--- Handles one item of JOIN or CHECK.
---@param room Room
---@param call Call
---@param item integer
---@return integer state, integer position, integer eta_ms, integer poll_ms, integer session_ms, integer notice
local function poll_visitor(room, call, item)
  local visitor = find_unexpired(room, item)
  if visitor.status then
    restore_skipped(room, visitor)
  elseif call.operation == "CHECK" then
    return STATE_ABSENT, 0, 0, 0, 0, 0
  else
    if room.queue_length + room.returned_count >= room.max_queue then
      fill_slots(room)
      if room.queue_length + room.returned_count >= room.max_queue then
        return STATE_FULL, 0, 0, room.claim_ms, 0, 0
      end
    end
    enqueue_visitor(room, visitor)
  end
  if visitor.status < OFFERED and has_free_slot(room) then
    visitor.deadline_ms = room.clock_ms
    write_record(room, visitor)
    fill_slots(room)
    decode_record(room, visitor)
  end
  -- An offer cannot be claimed if the room has since been paused, or its capacity lowered.
  if visitor.status == OFFERED and room.sessions.total < room.limits.capacity and not room.is_blocked then
    release_slot(room.offers, visitor.deadline_ms)
    start_session(room, visitor, room.session_ms, room.max_session_ms)
  elseif visitor.status >= ADMITTED then
    extend_session(room, visitor)
  else
    return reply_waiting(room, visitor)
  end
  return reply_admitted(room, call, visitor)
end

--- Handles ADMIT.
---@param room Room
---@param call Call
---@return integer[] reply
local function admit_visitor(room, call)
  local visitor = find_unexpired(room, 1)
  if not visitor.status then
    enqueue_visitor(room, visitor) -- clean-up finds a record by its ticket
  end
  if visitor.status < ADMITTED then
    release_visitor(room, visitor)
    local max_session_ms = call.longest_ms or call.session_ms or room.max_session_ms
    start_session(room, visitor, call.session_ms or room.session_ms, max_session_ms)
  end
  local reply = { reply_admitted(room, call, visitor) }
  table.insert(reply, room.opening)
  return reply
end

--- Handles LEAVE.
---@param room Room
---@param call Call
---@return integer[] reply
local function remove_visitors(room, call)
  local reply = {}
  for item = 1, call.items do
    local visitor = find_unexpired(room, item)
    reply[item] = visitor.status and 1 or 0
    if visitor.status == HAS_PASS then -- pcall, because an ACL may deny the channel
      redis.pcall("PUBLISH", room.line_key, "LEAVE " .. (call.each and call.each.visitor[item] or call.visitor))
    end
    if visitor.status then
      release_visitor(room, visitor)
      write_record(room, visitor)
    end
  end
  return reply
end

--- Offers the slots that are free after the call's items, and writes what only transitions change.
---@param room Room
local function finish_transitions(room)
  fill_slots(room)
  save_counter(room, room.offers)
  save_counter(room, room.sessions)
  save_nodes(room)
end

return {
  poll_visitor = poll_visitor,
  admit_visitor = admit_visitor,
  remove_visitors = remove_visitors,
  finish_transitions = finish_transitions,
}
