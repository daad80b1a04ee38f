-- Holds and frees the slots of offers and sessions.
local ADMITTED = require("lib.room.records").ADMITTED
local HAS_PASS = require("lib.room.records").HAS_PASS
local OFFERED = require("lib.room.records").OFFERED
local hold_slot = require("lib.room.counter").hold_slot
local record_session_length = require("lib.room.limits").record_session_length
local refund_offers = require("lib.room.limits").refund_offers
local release_slot = require("lib.room.counter").release_slot

--- Reserves a slot for a waiter, or moves the deadline of their offer.
---@param room Room
---@param visitor Visitor
---@param deadline_ms integer on the room's clock
local function offer_slot(room, visitor, deadline_ms)
  if visitor.status == OFFERED then
    release_slot(room.offers, visitor.deadline_ms)
  else
    room.window_end_ms = room.window_used == 0 and room.now_ms + room.limits.period_ms or room.window_end_ms
    room.window_used = room.window_used + 1
  end
  visitor.status = OFFERED
  visitor.deadline_ms = hold_slot(room.offers, deadline_ms, room.clock_ms)
end

---@param room Room
---@param visitor Visitor
---@param session_ms integer
---@param max_session_ms integer
local function start_session(room, visitor, session_ms, max_session_ms)
  visitor.status = ADMITTED
  visitor.deadline_ms = hold_slot(room.sessions, room.now_ms + session_ms, room.now_ms)
  visitor.extension_ms = math.max(0, room.now_ms + max_session_ms - visitor.deadline_ms)
end

---@param room Room
---@param visitor Visitor
local function extend_session(room, visitor)
  local old_end_ms = visitor.deadline_ms
  local end_ms = math.min(room.now_ms + room.session_ms, old_end_ms + visitor.extension_ms)
  if end_ms > old_end_ms then
    release_slot(room.sessions, old_end_ms)
    visitor.deadline_ms = hold_slot(room.sessions, end_ms, room.now_ms)
    visitor.extension_ms = math.max(0, visitor.extension_ms - (visitor.deadline_ms - old_end_ms))
  end
end

--- Frees the visitor's slot, if they have one: at once, or when their pass has expired.
---@param room Room
---@param visitor Visitor
local function free_slot(room, visitor)
  local deadline_ms, now_ms = visitor.deadline_ms, room.now_ms
  if visitor.status == OFFERED and deadline_ms > room.cutoff_ms then
    release_slot(room.offers, deadline_ms)
    refund_offers(room, 1)
  elseif visitor.status >= ADMITTED and deadline_ms > now_ms then
    release_slot(room.sessions, deadline_ms)
    if visitor.status == HAS_PASS and room.passes_end_ms > now_ms then
      hold_slot(room.sessions, math.min(deadline_ms, room.passes_end_ms), now_ms)
    end
    record_session_length(room, math.max(0, room.max_session_ms - visitor.extension_ms - (deadline_ms - now_ms)), 1)
  end
end

return {
  offer_slot = offer_slot,
  start_session = start_session,
  extend_session = extend_session,
  free_slot = free_slot,
}
