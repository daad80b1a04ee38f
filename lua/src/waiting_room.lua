--[[
Admits visitors in order of arrival, and never more at once than a capacity.

A visitor calls JOIN, and calls again after `poll_ms` until admitted. These calls also assign the free slots, so nothing
else has to run. A free slot is offered to the first waiter who is still polling, and their next call claims it.
A waiter whose poll is overdue by 2 × `claim_ms` is skipped, and moves to the head of the queue on their next poll.

Each JOIN and CHECK carries the room's configuration. An operator's SET overrides it.

For callers that use PASS, the script publishes on the channel that has the name of the `line` key: `LEAVE <visitor>`
when such a session is removed, and `OPENING <opening>` on RESET, CLOSE and DELETE.

@example r:settings r:line r:gaps r:returned r:offers r:sessions
  r:roster0 r:roster1 r:roster2 r:roster3 , JOIN ada 100 SESSION 300000
@items 128
@cost A few commands per call, and at most a few per visitor. A call advances the queue by at most 128 tickets.

@sharedkey settings: What operators have set. The only key without a TTL.
@sharedkey line: The room's counters, and the order of its tickets.
@sharedkey gaps: Tickets that have left the middle of the queue.
@sharedkey returned: Tickets that were skipped and are polling again.
@sharedkey offers: When offers expire.
@sharedkey sessions: When sessions end.
@sharedkey roster0: A quarter of the visitors' records.
@sharedkey roster1: A quarter of the visitors' records.
@sharedkey roster2: A quarter of the visitors' records.
@sharedkey roster3: A quarter of the visitors' records.

@arg visitor text 1..512 each: The visitor's name. Each name has one queue position or session.
@arg items 1..128: How many visitors the call is for, with EACH VISITOR.
@arg capacity 1..10000000: The maximum number of sessions.
@arg rate 0..10000000: The maximum number of slots offered in one period. Default 0: no limit.
@arg period_ms 1..86400000: The period of the rate. It starts with its first offer. Default 60000.
@arg queue 1..5000000: The maximum number of waiters. Default 5000000.
@arg session_ms 1..2592000000: The length of a session. Default 600000.
@arg longest_ms 1..2592000000: Makes each call of an admitted visitor extend their session, up to this total length.
@arg claim_ms 10..3600000: How long an offer lasts after its visitor's poll was due. The poll interval is a tenth of
  this at the head of the queue, and rises to all of it. Default 20000.
@arg away_ms 1..2592000000: How long a waiter who has stopped polling keeps their position. Default 600000.
@arg opens_ms 0..9000000000000: Unix time before which nobody is admitted. Those who join earlier are shuffled.
@arg pass_ms 1..60000: The caller caches an admission for this long. Until then the slot is not reassigned,
  even after LEAVE, RESET or CLOSE.
@arg setting CAPACITY|RATE: The override to remove.
@define configuration [RATE] [PERIOD] [QUEUE] [SESSION] [LONGEST] [CLAIM] [AWAY] [OPENS]

@reply ticket
@field state: 1 admitted, 2 waiting, 3 the room is closed, 4 the queue is full, 0 the visitor is unknown.
@field position: Waiting: the queue position, from 1, or 0 before a scheduled opening.
@field eta_ms: Waiting: an estimate of the wait. Before a scheduled opening, the time until it.
@field poll_ms: When to call again. For a waiter, 0 means at once: slots are free, and the queue is still advancing.
@field session_ms: Admitted: the time left.
@field notice: Waiting: 1 they were skipped or their offer expired, 2 the room is paused, 3 it has not opened yet. Else
  0.
@field opening: A number that increases whenever the room restarts, which removes all waiters and sessions.

@reply departure
@field found: 1 if the visitor had a queue position or a session, else 0.

@reply status
@field mode: 0 open, 1 paused, 2 closed.
@field inside: Slots in use.
@field offered: Slots that wait to be claimed.
@field waiting: Visitors in the queue.
@field eta_ms: The estimated wait of a newcomer.
@field capacity: The effective capacity, or 0 if nobody has stated one.
@field rate: The effective rate.
@field period_ms: Its period.
@field capacity_is_set: 1 if the capacity is an operator's.
@field rate_is_set: 1 if the rate is an operator's.
@field configured_capacity: The capacity in the latest JOIN or CHECK.
@field configured_rate: Likewise the rate.
@field configured_period_ms: Likewise its period.
@field opens_in_ms: The time until a scheduled opening, or 0.
@field opening: As in a ticket, or 0 if the room is not in use.

@op JOIN visitor capacity $configuration [PASS] [ITEMS] [NOW] -> ticket (resend): Joins the queue, or polls.
@op CHECK visitor capacity $configuration [PASS] [ITEMS] [NOW] -> ticket (resend frees): Polls, and never joins.
  Works over `maxmemory`.
@op LEAVE visitor [ITEMS] [NOW] -> departure (resend urgent): Removes a waiter or a session.
@op ADMIT visitor [SESSION] [LONGEST] [NOW] -> ticket (resend alone frees): Admits one visitor now, even above the
  capacity.
  The session's length is that of the latest JOIN or CHECK, unless given.
@op SHOW [NOW] -> status (readonly alone): Describes the room.
@op PAUSE [NOW] -> status (resend alone frees): Stops admissions. Visitors still join, and sessions continue.
@op RESUME [NOW] -> status (resend alone frees): Opens a paused or closed room.
@op CLOSE [NOW] -> status (resend alone frees): Removes all waiters and sessions, and refuses everyone until RESUME.
@op RESET [NOW] -> status (alone frees): Removes all waiters and sessions. What operators have set stays.
@op DELETE [NOW] -> status (alone frees): Removes every key.
@op SET [CAPACITY] [RATE] [PERIOD] [NOW] -> status (resend alone frees): Overrides the callers' capacity, rate or both.
@op UNSET setting [NOW] -> status (resend alone frees): Removes an override.
]]
local DEFAULT_SESSION_MS = require("lib.room.state").DEFAULT_SESSION_MS
local load_room = require("lib.room.state").load_room
local parse_arguments = require("arguments").parse_arguments
local reply_bad_argument = require("lib.errors").reply_bad_argument

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
elseif call.longest_ms and call.longest_ms < (call.session_ms or DEFAULT_SESSION_MS) then
  return reply_bad_argument("longest_ms must be at least session_ms")
elseif call.operation == "SET" and not call.rate and (call.period_ms or not call.capacity) then
  return reply_bad_argument("SET needs CAPACITY or RATE, and PERIOD goes with RATE")
end

local room = load_room(KEYS, call)
if room.bad_key then
  local reply_bad_state = require("lib.errors").reply_bad_state
  return reply_bad_state(room.bad_key)
elseif room.has_all_keys then -- if a key is absent, Redis itself refuses the call while its slot migrates
  local check_slot_stable = require("lib.migration").check_slot_stable
  err = check_slot_stable(KEYS[1])
  if err then
    return err
  end
end

local serve_visitors = require("lib.room.visitors").serve_visitors
if call.visitor then
  return serve_visitors(room, call)
end

local operate_room = require("lib.room.operator").operate_room
return operate_room(room, call)
