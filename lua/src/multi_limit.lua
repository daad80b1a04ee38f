--[[
Several limits at once: all are charged, or none.

Each RULE has one key, which it shares with the script of that algorithm. On a cluster the keys need a common hash
tag. For a cost that is known only afterwards, RESERVE an estimate and SETTLE the real one.

The algorithm IN_FLIGHT limits concurrent requests. Its limit is the number of slots, up to 1,000,000, and its period is
a slot's lease. A request takes one slot under its HOLDER, extends the lease with RENEW, and frees the slot with RELEASE
or SETTLE.

The algorithm BAN guards the rule before it. Each refusal by that rule counts as COST violations, and CHARGE counts
failures. After `limit` violations (up to 1,000) within the period, BAN refuses for its DURATION. SETUSED with COST 0
ends the ban. SETTLE takes the rules and keys of RESERVE without the bans.

@example {org7}:ada {org7}:all , TAKE RULE SLIDING_LOG 5 60000 RULE TOKEN_BUCKET 10 60000
@key state...: One key per rule, in order. The set of keys may repeat, up to 1,000 keys, for one independent
  decision each. There, a set with a key of an unexpected type or format answers `0 -1 0 0` and that key's number.
@key reservation: Only for RESERVE and SETTLE, as the last of each set: a key used for no other reservation. One that
  was made on other keys, or in another order, has an unexpected format.
@items 1000
@cost One TIME per call, one read per key, and one write per changed key. A sliding log costs what it does alone, and
  IN_FLIGHT two reads and two writes.

@arg rule clause: One to 16 rules, besides up to 16 bans.
@arg algorithm TOKEN_BUCKET|LEAKY_BUCKET|FIXED_WINDOW|SLIDING_LOG|SLIDING_COUNTER|IN_FLIGHT|BAN: The rule's algorithm.
@arg items 1..1000: How many sets there are. Needed, ahead of the rules, only if there is an EACH.
@arg cost 0..1000000000000 each: The rule's units. Default 1. In TAKE, PEEK and RESERVE, at most its capacity.
@arg detail flag: Appends three integers per rule: its remaining, its wait_ms (0 unless it refused), its reset_ms.
@arg overdraw flag: A cost above the capacity is a refusal, and each rule that refuses is charged anyway.
@arg age_ms 0..9000000000000 each: How long ago the units were used. They are charged only as far as they still count.
@arg clamp flag: Charges no more than remains, so that no rule goes into debt.

@reply detail
@field remaining: What the rule has left.
@field wait_ms: 0 unless the rule refused.
@field reset_ms: The minimum wait after which the rule is back at capacity.

@reply verdict
@field allowed: 1 or 0. A refused request costs nothing under any rule. For SETTLE, 0 means that the reservation was
  settled before, or has expired. For RELEASE and RENEW, 0 means that a slot was not held.
@field remaining: The minimum that any rule has left.
@field wait_ms: Refused: the minimum wait after which this request passes; for IN_FLIGHT, at most a second. Allowed:
  how long to delay it (0, except in leaky buckets).
@field reset_ms: The minimum wait after which every rule is back at capacity.
@field refused_by: Counting from 1, the refusing rule with the longest wait; else 0.

@clause RULE algorithm limit period_ms [COST] [BURST] [REFILL] [QUEUE] [WITHIN] [ALIGN] [FROM] [UNTIL] [DURATION]
  [MAXDURATION]: One rule, with the options of its algorithm.
@define common [ITEMS] [RULE] [DETAIL] [WITHDEBT] [NOW]
@op TAKE $common [WITHTIME] [HOLDER] [OVERDRAW] -> verdict (): Takes every rule's cost, if all fit.
@op PEEK $common [WITHTIME] -> verdict (readonly): Says whether TAKE would pass.
@op RESERVE $common [HOLDER] [KEEP] -> verdict (): TAKE, with a record of the costs. Left unsettled, they stay charged.
  While the reservation is open, repeating the call charges nothing.
@op SETTLE $common [HOLDER] -> verdict (resend urgent): With the keys and rules of RESERVE and the real costs, corrects
  the charges, once. An overrun is charged now, even past the capacity. What was not used is returned as far as it
  still counts, and never to a leaky bucket.
@op CHARGE $common [AGE] [CLAMP] -> verdict (): Charges every rule's cost, whether or not it fits. It takes no slot.
@op SETUSED $common -> verdict (): Replaces each rule's state by one in which its cost has just been used.
@op RENEW $common [HOLDER] -> verdict (resend urgent): Extends the leases of the holder's IN_FLIGHT slots.
@op RELEASE $common [HOLDER] -> verdict (resend urgent): Frees the holder's IN_FLIGHT slots.
]]
local parse_arguments = require("arguments").parse_arguments
-- Several algorithms need these. Imported here, the shipped script contains each of them once.
-- luacheck: push ignore 211
local decode_record = require("lib.limit.record").decode_record
local encode_record = require("lib.limit.record").encode_record
local get_take_time = require("lib.limit.record").get_take_time
local add_units = require("lib.limit.record").add_units
local multiply_divide = require("lib.limit.divide").multiply_divide
-- luacheck: pop
local prepare_rules = require("lib.limit.rules").prepare_rules
local take_set = require("lib.limit.sets").take_set
local decide_sets = require("lib.limit.sets").decide_sets
local get_time = require("lib.time").get_time
local reply_bad_argument = require("lib.errors").reply_bad_argument

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local operation, now_ms = call.operation, get_time(call)
local has_reservation = operation == "RESERVE" or operation == "SETTLE"
local width = (call.rule and #call.rule or 0) + (has_reservation and 1 or 0)
if not call.rule then
  err = operation .. " needs 1 to 16 RULE clauses"
elseif #KEYS % width ~= 0 or #KEYS > 1000 then
  local expected_keys = has_reservation and "one key per rule, and then the reservation's" or "one key per rule"
  err = operation .. " takes " .. expected_keys .. ", up to 1000 keys in all"
elseif (call.has_lists or call.items > 1) and call.items * width ~= #KEYS then
  err = "ITEMS must be the number of sets of keys"
end
err = err or prepare_rules(KEYS, width, call, now_ms)
if err then
  return reply_bad_argument(err)
end

if operation == "TAKE" and not call.overdraw or operation == "PEEK" then
  return decide_sets(KEYS, width, call, now_ms, take_set)
end

-- luacheck: push ignore 211
local inspect_rules = require("lib.limit.sets").inspect_rules
-- luacheck: pop

if has_reservation then
  local reserve_set = require("lib.limit.reservation").reserve_set
  local settle_set = require("lib.limit.reservation").settle_set
  return decide_sets(KEYS, width, call, now_ms, operation == "RESERVE" and reserve_set or settle_set)
end

if operation == "TAKE" then
  local overdraw_set = require("lib.limit.charges").overdraw_set
  return decide_sets(KEYS, width, call, now_ms, overdraw_set)
end

local charge_set = require("lib.limit.charges").charge_set
local update_slots = require("lib.limit.charges").update_slots
return decide_sets(
  KEYS,
  width,
  call,
  now_ms,
  (operation == "CHARGE" or operation == "SETUSED") and charge_set or update_slots
)
