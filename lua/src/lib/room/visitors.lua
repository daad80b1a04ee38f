-- JOIN, CHECK, LEAVE and ADMIT. In a busy room nearly every item is a waiter who keeps waiting, or a newcomer who joins
-- the tail. Those two are handled here, and the code for all other cases is defined only when a call needs it.
local FINGERPRINT_BYTES = require("lib.room.records").FINGERPRINT_BYTES
local MODE_CLOSED = require("lib.room.state").MODE_CLOSED
local RECORD_BYTES = require("lib.room.records").RECORD_BYTES
local RECORD_LAYOUT = require("lib.room.records").RECORD_LAYOUT
local STATE_CLOSED = require("lib.room.limits").STATE_CLOSED
local STATE_WAITING = require("lib.room.limits").STATE_WAITING
local WAITING = require("lib.room.records").WAITING
local advance_clock = require("lib.room.limits").advance_clock
local apply_configuration = require("lib.room.state").apply_configuration
local begin_write = require("lib.room.state").begin_write
local create_estimator = require("lib.room.limits").create_estimator
local get_notice = require("lib.room.limits").get_notice
local get_queue_position = require("lib.room.position").get_queue_position
local has_free_slot = require("lib.room.limits").has_free_slot
local index_tickets = require("lib.room.records").index_tickets
local save_room = require("lib.room.state").save_room
local struct = require("lib.struct").struct

--- Answers items from `first_item` on, for as long as each is a waiter in the queue or a newcomer at its tail. The room
--- must be open for queueing, with waiters and without a free slot.
---@param room Room
---@param call Call
---@param first_item integer
---@param reply integer[]
---@return integer item the first that it has not answered
local function poll_waiters(room, call, first_item, reply)
  local buckets, item_buckets, fingerprints = room.buckets, room.item_buckets, room.fingerprints
  local head, old_tail, clock_ms, expiry_ms = room.head, room.tail, room.clock_ms, room.cutoff_ms - room.away_ms
  local find, sub, pack_fields, unpack_fields = string.find, string.sub, struct.pack, struct.unpack
  local notice, opening, is_join = get_notice(room, false), room.opening, call.operation == "JOIN"
  local estimate_wait, new_buckets, record_ends = nil, {}, {}
  local item, item_count = first_item, call.items
  while item <= item_count do
    local bucket = item_buckets[item]
    local records, after = buckets[bucket], ""
    local position, before
    local start = records ~= "" and find(records, fingerprints[item], 1, true)
    if start then
      local ticket, status, deadline_ms = unpack_fields(RECORD_LAYOUT, records, start + FINGERPRINT_BYTES)
      if status ~= WAITING or ticket < head or deadline_ms <= expiry_ms or start % RECORD_BYTES ~= 1 then
        break
      end
      position = get_queue_position(room, ticket)
      before = sub(records, 1, start + FINGERPRINT_BYTES + 5) -- up to the deadline
      if start + RECORD_BYTES < #records then
        after = sub(records, start + RECORD_BYTES)
      end
    else
      local ticket, queue_length = room.tail, room.queue_length + 1
      position = room.returned_count + queue_length
      if not is_join or position > room.max_queue then
        break
      end
      room.tail = ticket + 1
      room.queue_length = queue_length
      new_buckets[ticket - old_tail + 1] = bucket
      before = records .. fingerprints[item] .. pack_fields(">I5I1", ticket, WAITING)
    end
    estimate_wait = estimate_wait or create_estimator(room)
    local eta_ms, poll_ms = estimate_wait(position)
    local record_end = record_ends[poll_ms]
    if not record_end then
      record_end = pack_fields(">I6I4", clock_ms + poll_ms, 0)
      record_ends[poll_ms] = record_end
    end
    buckets[bucket] = before .. record_end .. after
    local last = item * 7
    reply[last - 6] = STATE_WAITING
    reply[last - 5] = position
    reply[last - 4] = eta_ms
    reply[last - 3] = poll_ms
    reply[last - 2] = 0
    reply[last - 1] = notice
    reply[last] = opening
    item = item + 1
  end
  if new_buckets[1] then
    index_tickets(room, old_tail, table.concat(new_buckets))
    room.shuffle_start = room.tail
  end
  return item
end

--- Defines the transitions, once per call.
---@param room Room
---@return table<string, function>
local function load_transitions(room)
  if not room.transitions then
    local remove_expired = require("lib.room.queue").remove_expired
    local poll_visitor = require("lib.room.transitions").poll_visitor
    local admit_visitor = require("lib.room.transitions").admit_visitor
    local remove_visitors = require("lib.room.transitions").remove_visitors
    local finish_transitions = require("lib.room.transitions").finish_transitions
    room.transitions = {
      remove_expired = remove_expired,
      poll_visitor = poll_visitor,
      ADMIT = admit_visitor,
      LEAVE = remove_visitors,
      finish_transitions = finish_transitions,
    }
  end
  return room.transitions
end

--- Handles JOIN and CHECK.
---@param room Room
---@param call Call
---@return integer[] reply
local function poll_visitors(room, call)
  local reply, item = {}, 1
  while item <= call.items do
    if room.queue_length > 0 and not room.is_early and not has_free_slot(room) then
      item = poll_waiters(room, call, item, reply)
    end
    if item <= call.items then
      local last = item * 7
      reply[last - 6], reply[last - 5], reply[last - 4], reply[last - 3], reply[last - 2], reply[last - 1] =
        load_transitions(room).poll_visitor(room, call, item)
      reply[last] = room.opening
      item = item + 1
    end
  end
  return reply
end

---@param room Room
---@param call Call
---@return integer[] reply
local function serve_visitors(room, call)
  local operation = call.operation
  if call.capacity then
    apply_configuration(room, call)
  end
  if room.settings.mode == MODE_CLOSED or room.is_new and operation == "LEAVE" then
    local fields = operation == "LEAVE" and { 0 } or { STATE_CLOSED, 0, 0, room.claim_ms, 0, 0, room.opening }
    for index = #fields + 1, #fields * call.items do
      fields[index] = fields[index - (operation == "LEAVE" and 1 or 7)]
    end
    return fields
  end
  begin_write(room, operation == "JOIN")
  advance_clock(room)
  if room.now_ms >= room.next_cleanup_ms then
    load_transitions(room).remove_expired(room, call)
  end
  local reply = (call.capacity and poll_visitors or load_transitions(room)[operation])(room, call)
  if room.transitions then -- otherwise no slot is free
    room.transitions.finish_transitions(room)
  end
  save_room(room, call)
  return reply
end

return { serve_visitors = serve_visitors }
