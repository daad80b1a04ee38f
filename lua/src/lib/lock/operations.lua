--[[
@key lock: One lock. Several keys are processed independently, in order, and a key may repeat. Among several, a key with
  an unexpected type or format gets -1 in the second field, and the others are still processed.
@items 1000
@cost Uncontended: one TIME and one MGET per call, and one or two writes per key. Contended: O(log n) in the number of
  holders and waiters. A call removes at most about 100 of them, and admits as many.

@arg token text 1..64 each: Identifies one attempt to hold the lock. Make it random, and new for each attempt.
@arg lease_ms 1..31622400000: How long the lock is held, from this call, unless it is renewed.
@arg wait_ms 1..3600000: Joins the queue if the lock is not free. The queue position is kept for this long after each
  ACQUIRE or RENEW, so this is a heartbeat timeout and not a limit on the wait.
@arg channel text 1..255: Where to publish `GRANTED <fence> <token>` when the waiter is admitted, `RETRY 0 <token>` when
  it should call again, and `ENDED <fence> <token>` after BREAK or CANCEL. A message can be lost. A channel with `{`
  gets SPUBLISH first, and PUBLISH if that reaches no subscriber.
@arg info text 0..256: Describes the caller, for SHOW.
@arg withrecovery flag: Appends three fields to each item's reply, which are 0 unless the token is queued: its heartbeat
  deadline, the longest lease ahead of it, and the most holders ahead of it. If a later RENEW finds no entry, send
  ACQUIRE with the same token and these values as RECOVER, MAXLEASE and MAXHOLDERS.
@arg recover_ms 0..9007199254740991: Unless the token's entry only expired, a placeholder holds the lock until its
  former holders' leases have expired, they have sent LOST, or BREAK removes it.
@arg maxlease_ms 0..9007199254740: With RECOVER. Default lease_ms.
@arg maxholders 0..1000000000: With RECOVER. By default only LOST EXCLUSIVE removes the placeholder.
@arg lost EXCLUSIVE|SHARED: Confirms that a holder has stopped after finding its unexpired lease missing. SHARED is for
  readers and permits.
@arg fence 0..9007199254740991: Keeps the holders with a higher fencing token.

@reply standing
@field held: 1 if the token holds the lock, for at least lease_ms from this call. Else 0.
@field fence: If held, the fencing token: a number above that of every earlier grant of this lock. Else 0.
@field position: The token's queue position, from 1. 0 if it is not queued.
@field retry_ms: If queued, call RENEW after this long, or on a message. If refused, the time until the next lease or
  heartbeat expires; 0 if this call reached its work limit, and another may succeed at once.

@reply recovery
@field deadline_ms: For RECOVER.
@field max_lease_ms: For MAXLEASE.
@field max_holders: For MAXHOLDERS.

@reply release
@field released: 1 if the token held the lock until this call, or until an earlier RELEASE that is still on record.
@field certain: 0 if so many tokens have released since that an earlier release by this one would no longer be on
  record. The record ends when the key expires, 5 s or more after the last release.

@reply eviction
@field broken: How many holders lost the lock.
@field more: 1 if holders are left. Call again with this reply's fence.
@field fence: No holder with a higher fencing token was evicted.

@reply status
@field holder_count: The number of holders.
@field waiter_count: The number of waiters.
@field size: A semaphore's permits. Else 0.
@field pinned: 1 if RESIZE set the size.
@field now_ms: The time of the call.
@field holders list: The first 100, each as mode (WRITE, READ, PERMITS, or RECOVERY for the placeholder), permits,
  fence, start time, deadline, info.
@field waiters list: The first 100, likewise.

@reply party
@field mode text: One row of holders or waiters.
@field permits: 0 unless the mode is PERMITS.
@field fence: 0 for a waiter.
@field since_ms: The time of the grant, or of the arrival.
@field until_ms: The deadline.
@field info text: As given to ACQUIRE.

@op ACQUIRE token lease_ms $request [WAIT] [CHANNEL] [INFO] [WITHRECOVERY] [RECOVER] [MAXLEASE] [MAXHOLDERS] [NOW] ->
  standing (resend): Takes the lock if it is free and has no waiter. For a token that holds or waits already, it does
  what RENEW does.
@op RENEW token lease_ms [WITHRECOVERY] [NOW] -> standing (urgent resend): Extends a holder's lease, and never shortens
  it. Keeps a waiter's queue position. An admitted waiter holds the lock until its heartbeat expires, and claims its
  lease with this call.
@op RELEASE token [NOW] -> release (urgent resend): Releases the lock or the queue position, and admits the next
  waiters.
@op CANCEL token [LOST] [NOW] -> release (urgent resend): RELEASE, and then rejects the token for 30 s. Use it when an
  ACQUIRE got no reply, and so may still arrive.
@op BREAK [FENCE] [NOW] -> eviction (urgent alone): Evicts the holders, notifies them, and admits the next waiters.
@op SHOW [NOW] -> status (readonly alone): Lists holders and waiters.
]]
local reply_bad_state = require("lib.errors").reply_bad_state
local read_string = require("lib.values").read_string
local load_lock = require("lib.lock.contended").load_lock
local update_entry = require("lib.lock.contended").update_entry
local save_lock = require("lib.lock.contended").save_lock
local remove_expired = require("lib.lock.queue").remove_expired
local acquire_or_renew = require("lib.lock.queue").acquire_or_renew
local release_or_cancel = require("lib.lock.queue").release_or_cancel

--- Applies the operation to one key, converting it to a sorted set if it is a string.
---@param key string
---@param call LockCall
---@return table? fields or an error reply; nil if the key has an unexpected type or format
---@return integer[]? recovery
local function apply_operation(key, call)
  local lock, string_holder = load_lock(key, read_string(key, call), call.now)
  if not lock then
    return nil
  elseif call.operation == "SHOW" then
    local format_status = require("lib.lock.report").format_status
    local status = format_status(lock, string_holder, call.now)
    return not lock.is_corrupt and status or nil
  elseif not lock.header and not lock.is_absent then
    local check_slot_stable = require("lib.migration").check_slot_stable
    local slot_error = check_slot_stable(key)
    if slot_error then
      return slot_error
    end
    redis.call("DEL", key)
    if string_holder then
      update_entry(lock, string_holder, 1)
    end
  end

  remove_expired(lock, call)
  local apply = call.lease_ms and acquire_or_renew or release_or_cancel
  if call.operation == "BREAK" then
    local evict_holders = require("lib.lock.queue").evict_holders
    apply = evict_holders
  elseif call.operation == "RESIZE" then
    local resize_semaphore = require("lib.lock.queue").resize_semaphore
    apply = resize_semaphore
  end
  local fields, recovery = apply(lock, call)
  save_lock(lock, call)
  return not lock.is_corrupt and fields or nil, recovery
end

--- Completes the reply of apply_uncontended with the items that it deferred.
---@param keys string[]
---@param call LockCall
---@param reply integer[]
---@param deferred_items integer[]
---@return table reply
local function apply_contended(keys, call, reply, deferred_items)
  call.max_steps = math.max(4, math.floor(100 / #keys))
  local width = #reply / #keys
  local base_width = width - (call.withrecovery and 3 or 0)
  for _, item in ipairs(deferred_items) do
    call.token = call.each and call.each.token[item] or call.token
    local fields, recovery = apply_operation(keys[item], call)
    if not fields and #keys == 1 then
      return reply_bad_state(keys[item])
    elseif fields and (fields.err or not call.token) then -- an operation without a token has one item
      return fields
    end
    fields = fields or { 0, -1 }
    for index = 1, width do
      reply[(item - 1) * width + index] = index <= base_width and fields[index]
        or recovery and recovery[index - base_width]
        or 0
    end
  end
  return reply
end

return { apply_contended = apply_contended }
