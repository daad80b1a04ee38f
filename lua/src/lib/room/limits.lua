-- Advances a room in time, decides whether it has a free slot, and estimates waits.
local MODE_OPEN = require("lib.room.state").MODE_OPEN
local MODE_PAUSED = require("lib.room.state").MODE_PAUSED
local free_expired = require("lib.room.counter").free_expired

--- Computes the effective limits: an operator's, or else the configured ones.
---@param room Room
local function apply_settings(room)
  local settings, now_ms = room.settings, room.now_ms
  local rate_source = settings.period_ms > 0 and settings or room
  local period_ms = rate_source.period_ms
  room.limits = {
    capacity = settings.capacity > 0 and settings.capacity or room.capacity,
    rate = rate_source.rate,
    period_ms = period_ms,
    -- An offer counts against the rate. In a long period an unclaimed one is refunded, or absent waiters would use up
    -- the period. In a short one it is not, because open offers would then use up every period.
    refunds_offers = period_ms > 3 * room.claim_ms,
  }
  room.is_early = now_ms < room.opens_ms
  room.is_blocked = settings.mode ~= MODE_OPEN or room.is_early or now_ms < room.blocked_until_ms
  room.window_end_ms = math.min(room.window_end_ms, now_ms + period_ms)
  if now_ms >= room.window_end_ms then
    -- An offer that may be refunded to a period has to count in it.
    room.window_used = room.limits.refunds_offers and room.offers.total or 0
    room.window_end_ms = room.window_used > 0 and now_ms + period_ms or room.window_end_ms
  end
end

---@param room Room
---@param offer_count integer how many were not claimed
local function refund_offers(room, offer_count)
  if room.limits.refunds_offers then
    room.window_used = math.max(0, room.window_used - offer_count)
  end
end

--- Updates the moving average of the session length.
---@param room Room
---@param length_ms integer
---@param session_count integer how many sessions had that length
local function record_session_length(room, length_ms, session_count)
  local mean_ms = room.mean_session_ms > 0 and room.mean_session_ms or room.session_ms
  room.mean_session_ms = math.max(1, math.floor(length_ms + (mean_ms - length_ms) * 0.95 ^ session_count))
end

--- Advances the room to the time of the call. Deadlines of waiters and offers are then compared with `room.cutoff_ms`.
---@param room Room
local function advance_clock(room)
  -- Every waiter polls once per claim window. After a longer period without calls, either Redis was unreachable or all
  -- have left. A grace period of one claim window tells which: nothing expires during it, and at its end the clock is
  -- past every earlier deadline.
  local idle_ms, claim_ms = room.now_ms - room.last_call_ms, room.claim_ms
  if idle_ms > 1.1 * claim_ms then
    room.grace_start_ms = room.clock_ms
    room.grace_end_ms = room.clock_ms + 3 * claim_ms
    room.clock_ms = room.clock_ms + 2 * claim_ms
    room.has_new_extension = true
  else
    room.clock_ms = room.clock_ms + math.min(idle_ms, claim_ms)
  end
  room.cutoff_ms = room.clock_ms < room.grace_end_ms and room.grace_start_ms or room.clock_ms
  room.last_call_ms = room.now_ms
  apply_settings(room)
  refund_offers(room, free_expired(room.offers, room.cutoff_ms))
  local expired_count = free_expired(room.sessions, room.now_ms)
  if expired_count > 0 then
    record_session_length(room, room.session_ms, expired_count)
  end
end

---@param room Room
---@return boolean
local function has_free_slot(room)
  local limits = room.limits
  return room.sessions.total + room.offers.total < limits.capacity
    and (limits.rate == 0 or room.window_used < limits.rate)
    and not room.is_blocked
end

--- Returns a function from a queue position to the estimated wait and the poll interval. It is valid until a slot is
--- taken or freed.
---@param room Room
---@return fun(position: integer): integer, integer
local function create_estimator(room)
  local limits, sessions, claim_ms, window_used = room.limits, room.sessions, room.claim_ms, room.window_used
  local capacity, rate, period_ms = limits.capacity, limits.rate, limits.period_ms
  local free_count = capacity - sessions.total - room.offers.total
  local mean_ms = room.mean_session_ms > 0 and room.mean_session_ms or room.session_ms
  local first_ms = math.min(sessions.first_deadline_ms and sessions.first_deadline_ms - room.now_ms or mean_ms, mean_ms)
  local elapsed_ms = window_used > 0 and room.now_ms + period_ms - room.window_end_ms or 0
  local batch_size, max_poll_ms = math.min(capacity, 1000), claim_ms
  if room.clock_ms < room.grace_end_ms and sessions.total == 0 and room.offers.total > 0 then
    max_poll_ms = math.min(claim_ms, room.grace_end_ms - room.clock_ms) -- the offers may all expire then
  end
  return function(position)
    local eta_ms, poll_ms = 0, claim_ms
    if position > free_count and capacity > 0 then
      eta_ms = first_ms + (position - 1 - free_count) * mean_ms / capacity
      eta_ms = eta_ms - eta_ms % 1
    end
    if rate > 0 then
      eta_ms = math.max(eta_ms, math.floor((window_used + position - 1) / rate) * period_ms - elapsed_ms)
    end
    if position <= 9 * batch_size then -- those near the head poll more often
      poll_ms = math.ceil(math.ceil(position / batch_size) * claim_ms / 10)
    end
    return eta_ms < 0 and 0 or eta_ms > 1e12 and 1e12 or eta_ms, poll_ms < max_poll_ms and poll_ms or max_poll_ms
  end
end

-- The values of a ticket's `state` and `notice`.
local STATE_ABSENT = 0
local STATE_ADMITTED = 1
local STATE_WAITING = 2
local STATE_CLOSED = 3
local STATE_FULL = 4
local NOTICE_MISSED_TURN, NOTICE_PAUSED = 1, 2
local NOTICE_EARLY = 3

---@param room Room
---@param has_returned boolean
---@return integer notice
local function get_notice(room, has_returned)
  return room.settings.mode == MODE_PAUSED and NOTICE_PAUSED or has_returned and NOTICE_MISSED_TURN or 0
end

return {
  STATE_ABSENT = STATE_ABSENT,
  STATE_ADMITTED = STATE_ADMITTED,
  STATE_WAITING = STATE_WAITING,
  STATE_CLOSED = STATE_CLOSED,
  STATE_FULL = STATE_FULL,
  NOTICE_EARLY = NOTICE_EARLY,
  apply_settings = apply_settings,
  refund_offers = refund_offers,
  record_session_length = record_session_length,
  advance_clock = advance_clock,
  has_free_slot = has_free_slot,
  create_estimator = create_estimator,
  get_notice = get_notice,
}
