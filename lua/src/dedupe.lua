--[[
Lets one of many duplicates do a piece of work, and gives its outcome to the others.

CLAIM the work, RENEW while it runs, then COMPLETE it or, if it failed and may be retried, RELEASE it. The claim
of a worker that crashed expires with its lease. TICK guards a job that every host starts on a schedule. Each operation
is safe to resend with the same token. RENEW, COMPLETE and RELEASE work on a server that is over `maxmemory`.

@key work: The record of one piece of work. Several keys get one reply each, in order, and a key may repeat.
@items 1000
@cost One TIME and at most two reads per call, and one write per changed key.
@example order:17 , CLAIM 9f2c41d7 30000

@arg token text 1..255 each: Identifies one attempt. Generate a random one for each.
@arg lease_ms 1..31622400000 each: How long the claim lasts unless it is renewed.
@arg keep_ms 1..31622400000 each: How long the work is recorded as done.
@arg fingerprint text 0..255 each: A digest of the work's input, the same in CLAIM and COMPLETE. Default empty.
@arg result text 0..1048576 each: The value that duplicates receive. Default empty.
@arg oversize flag: Records that the work had a result, and that it was too large to store.
@arg every_ms 1..31622400000 each: The length of a tick, up to 366 days.
@arg align_ms 0..31622400000 each: Ticks start at this Unix time plus any multiple of their length. Default 0.
@arg from_ms 0..9000000000000 each: For calendar ticks, instead of ALIGN: the only tick to take starts at this Unix
  time. If the call's time is outside that tick, nothing changes, and the reply is 0, the call's time, and 0.

@reply claim
@field state text: `claimed`: do the work. `running`: another attempt is doing it. `done`: it has been done.
  `oversize`: done, and the result was not stored. `mismatch`: running or done, with another fingerprint.
@field ttl_ms: How much longer that state lasts, unless a call changes it.
@field result text: The value that COMPLETE stored. Empty unless the state is `done`.

@reply ownership
@field owned: 1, or 0 if this token does not own the work, and nothing changed. Under MOREKEYS, -1 for an item that
  could not be processed.

@reply tick
@field won: 1 for the one token that is to run the job in this tick, else 0.
@field tick_ms: The Unix time at which this tick started.
@field next_ms: The time until a tick can next be won.

@op CLAIM token lease_ms [FINGERPRINT] [NOW] [MOREKEYS] -> claim (resend): Claims the work, unless it is running or
  done.
@op RENEW token lease_ms [NOW] [MOREKEYS] -> ownership (resend urgent): Extends a claim that has not expired.
@op COMPLETE token keep_ms [FINGERPRINT] [RESULT] [OVERSIZE] [NOW] [MOREKEYS] -> ownership (resend urgent): Records the
  work as done, also after the claim has expired, unless another token owns the work by then.
@op RELEASE token [NOW] [MOREKEYS] -> ownership (resend urgent): Releases a claim or a tick, so that the next attempt
  wins. It answers 1 if the work has no owner afterwards.
@op TICK token every_ms [ALIGN] [FROM] [NOW] -> tick (resend): Claims the current tick of the server's clock, until
  its end.
]]
local parse_arguments = require("arguments").parse_arguments

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end

local process_items = require("lib.dedupe.records").process_items

if call.operation == "CLAIM" then
  local claim_work = require("lib.dedupe.operations").claim_work
  return process_items(KEYS, call, claim_work, 3)
elseif call.operation == "COMPLETE" then
  local complete_work = require("lib.dedupe.operations").complete_work
  return process_items(KEYS, call, complete_work, 1)
elseif call.operation == "RENEW" then
  local renew_claim = require("lib.dedupe.operations").renew_claim
  return process_items(KEYS, call, renew_claim, 1)
elseif call.operation == "RELEASE" then
  local release_claim = require("lib.dedupe.operations").release_claim
  return process_items(KEYS, call, release_claim, 1)
end

local lists = call.each or call
if (call.from_ms or lists.from_ms) and (call.align_ms or lists.align_ms) then
  return redis.error_reply("BADARG FROM and ALIGN exclude each other")
end
local claim_tick = require("lib.dedupe.operations").claim_tick
return process_items(KEYS, call, claim_tick, 3)
