--[[
A fair semaphore whose permits are leased, and taken one or several at a time.

Waiters are served first in, first out, so small requests never starve a large one. The size may change at any
time. Shrinking evicts no holder, and drops the waiters that ask for more than the new size.

@example exports , ACQUIRE 8f3a61c2 10000 8 PERMITS 2 WAIT 5000
@arg size 1..1000000000: How many permits there are. The newest ACQUIRE decides, unless RESIZE has.
@arg permits 1..1000000000: How many to take, at most the size. Default 1.
@arg new_size 0..1000000000: The size from now on. 0 lets ACQUIRE decide again.
@define request size [PERMITS]

@reply standing
@field held: 1 if the token holds its permits, for at least lease_ms from this call. Else 0.
@field fence: If held, the fencing token: a number above that of every earlier grant of this semaphore. Else 0.
@field position: The token's queue position, from 1. 0 if it is not queued.
@field retry_ms: As for `mutex`.
@field size: The size in force, or 0 if the semaphore is not in use. A request for more is refused, and not queued.

@reply resized
@field used: The permits that are held, which may be more than the size.

@op RESIZE new_size [NOW] -> resized (urgent resend alone): Sets the size, whatever ACQUIRE says, until the semaphore
  has been idle for an hour.
]]
local parse_arguments = require("arguments").parse_arguments
local reply_bad_argument = require("lib.errors").reply_bad_argument
local apply_uncontended = require("lib.lock.uncontended").apply_uncontended

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local permits = call.permits or 1
if call.size and permits > call.size then
  return reply_bad_argument(string.format("permits must be at most the size, %d, not %d", call.size, permits))
end
local reply, deferred_items = apply_uncontended(KEYS, call, permits, 5)
if not deferred_items then
  return reply
end

local apply_contended = require("lib.lock.operations").apply_contended
return apply_contended(KEYS, call, reply, deferred_items)
