-- The rules of a contended lock: a FIFO queue of weighted leases.
local struct = require("lib.struct").struct
local SHARED = require("lib.lock.constants").SHARED
local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
local MAX_RELEASED_BYTES = require("lib.lock.released").MAX_RELEASED_BYTES
local remove_released_token = require("lib.lock.released").remove_released_token
local get_release_status = require("lib.lock.released").get_release_status
local decode_deadline = require("lib.lock.contended").decode_deadline
local update_entry = require("lib.lock.contended").update_entry
local add_marker = require("lib.lock.contended").add_marker
local find_entry = require("lib.lock.contended").find_entry
local list_entries = require("lib.lock.contended").list_entries
local get_max_deadline = require("lib.lock.contended").get_max_deadline
local load_leases = require("lib.lock.recovery").load_leases
local save_leases = require("lib.lock.recovery").save_leases
local get_recovery_bounds = require("lib.lock.recovery").get_recovery_bounds
local drop_entry = require("lib.lock.recovery").drop_entry
local recover_lock = require("lib.lock.recovery").recover_lock
local confirm_release = require("lib.lock.recovery").confirm_release

-- How long a cancelled or broken token is rejected, in case one of its ACQUIRE calls is still in flight.
local REJECTION_MS = 30000
-- How long the size that RESIZE set outlasts the last lease.
local PINNED_MS = 3600000
-- Only this many waiters poll when a lease is due to expire. One live waiter among them is enough.
local MAX_EXPIRY_POLLERS = 32

--- A message is only a hint, so a failure to publish is ignored.
---@param entry Entry
---@param kind "GRANTED"|"RETRY"|"ENDED"
local function notify_owner(entry, kind)
  local channel = string.sub(entry.owner, 2, (string.byte(entry.owner) or 0) + 1)
  if channel ~= "" then
    local message = string.format("%s %d ", kind, entry.state == "H" and entry.number or 0) .. entry.token
    -- PUBLISH goes to every node of a cluster. SPUBLISH stays in the shard, but needs a subscriber there.
    local receiver_count = string.find(channel, "{", 1, true) and redis.pcall("SPUBLISH", channel, message)
    if type(receiver_count) ~= "number" or receiver_count == 0 then
      redis.pcall("PUBLISH", channel, message)
    end
  end
end

---@param lock Lock
---@param weight integer
---@return boolean is_available the request fits beside the current holders
---@return boolean exceeds_size it can never fit
local function check_capacity(lock, weight)
  if weight == EXCLUSIVE then
    return lock.holder_count == 0, false
  elseif weight == SHARED then
    return lock.used < EXCLUSIVE, false
  end
  return lock.used + weight <= lock.size, weight > lock.size
end

--- Adds an entry as the last holder or waiter. Its number follows the clock, as in the string form.
---@param lock Lock
---@param call LockCall
---@param entry Entry
---@param state "H"|"W"
local function append_entry(lock, call, entry, state)
  lock.last_number = math.max(lock.last_number + 1, call.now_us)
  entry.number, entry.state = lock.last_number, state
  update_entry(lock, entry, 1)
end

---@param lock Lock
---@param call LockCall
local function remove_expired(lock, call)
  for _ = 1, lock.min_deadline <= call.now and call.max_steps or 0 do
    local entry = list_entries(lock, "D", 1)[1]
    if not entry or entry.deadline > call.now then
      return
    end
    drop_entry(lock, entry)
  end
end

--- Grants the lock to the first waiters, while they fit. Each keeps its heartbeat deadline until it claims its lease,
--- so any number of dead waiters cost one timeout in total.
---@param lock Lock
---@param call LockCall
---@return boolean? is_incomplete max_steps was reached
local function admit_waiters(lock, call)
  for step = 0, call.max_steps do
    local waiter = lock.waiter_count > 0 and lock.used < EXCLUSIVE and list_entries(lock, "W", 1)[1]
    if not waiter then
      return
    end
    local is_available, exceeds_size = check_capacity(lock, waiter.weight)
    local is_valid = waiter.deadline > call.now and not exceeds_size
    if is_valid and not is_available then
      return
    elseif step == call.max_steps then
      notify_owner(waiter, "RETRY") -- its call continues from here
      return true
    elseif is_valid then
      update_entry(lock, waiter, -1)
      append_entry(lock, call, waiter, "H")
    else
      drop_entry(lock, waiter)
    end
    notify_owner(waiter, is_valid and "GRANTED" or "RETRY")
  end
end

--- Returns the entry of call.token, unless it has expired.
---@param lock Lock
---@param call LockCall
---@return Entry?
local function find_caller(lock, call)
  local entry = find_entry(lock, call.token)
  if entry and entry.deadline <= call.now then
    return drop_entry(lock, entry)
  end
  return entry
end

--- Extends a holder's lease or a waiter's heartbeat.
---@param lock Lock
---@param call LockCall
---@param entry Entry
---@return Entry? entry nil for a waiter whose request exceeds the size
local function extend_entry(lock, call, entry)
  if entry.state == "W" and select(2, check_capacity(lock, entry.weight)) then
    return drop_entry(lock, entry)
  end
  update_entry(lock, entry, -1)
  if entry.state == "W" then
    entry.deadline = math.max(entry.deadline, call.now + entry.heartbeat_ms)
  else
    entry.deadline = math.max(entry.heartbeat_ms == 0 and entry.deadline or 0, call.now + call.lease_ms)
    entry.heartbeat_ms = 0
  end
  update_entry(lock, entry, 1)
  return entry
end

--- Grants a lease to a new token, or queues it.
---@param lock Lock
---@param call LockCall
---@return Entry? entry nil if the request is refused
local function add_caller(lock, call)
  local is_available, exceeds_size = check_capacity(lock, call.weight)
  local is_granted = is_available and lock.waiter_count == 0
  if lock.is_corrupt or not is_granted and (not call.wait_ms or exceeds_size) then
    return nil
  end
  local entry = {
    token = call.token,
    weight = call.weight,
    deadline = call.now + (is_granted and call.lease_ms or call.wait_ms),
    heartbeat_ms = is_granted and 0 or call.wait_ms,
    owner = string.char(#(call.channel or "")) .. (call.channel or "") .. (call.info or ""),
  }
  append_entry(lock, call, entry, is_granted and "H" or "W")
  lock.released = remove_released_token(lock.released, call.token)
  return entry
end

---@param lock Lock
---@param call LockCall
---@return integer delay_ms until the earliest deadline
local function get_expiry_delay(lock, call)
  local deadline = decode_deadline(redis.call("ZRANGEBYLEX", lock.key, "[D", "(E", "LIMIT", "0", "1")[1])
  lock.is_corrupt = lock.is_corrupt or not deadline and lock.holder_count + lock.waiter_count + lock.used > 0
  return math.max(0, (deadline or 0) - call.now)
end

--- ACQUIRE and RENEW.
---@param lock Lock
---@param call LockCall
---@return integer[] standing
---@return integer[]? recovery
local function acquire_or_renew(lock, call)
  local is_acquire = call.operation == "ACQUIRE"
  if lock.pinned_until > call.now then
    lock.pinned_until = math.max(lock.pinned_until, call.now + call.lease_ms + PINNED_MS)
  elseif call.size then
    lock.size = call.size
  end
  if call.recover_ms and not find_caller(lock, call) then
    recover_lock(lock, call)
  end
  local is_incomplete = admit_waiters(lock, call)
  local entry, leases = find_caller(lock, call), load_leases(lock, call.withrecovery)
  if entry and entry.state == "X" then
    return { 0, 0, 0, is_acquire and entry.deadline - call.now or 0, lock.size }
  elseif entry then
    entry = extend_entry(lock, call, entry)
  elseif is_acquire then
    entry = add_caller(lock, call)
  end

  if not entry then
    return { 0, 0, 0, is_acquire and not is_incomplete and get_expiry_delay(lock, call) or 0, lock.size }
  elseif leases then
    save_leases(lock, call, leases, entry)
  end
  if entry.state == "H" then
    return { 1, entry.number, 0, 0, lock.size }
  end
  local reverse_rank = redis.call("ZREVRANK", lock.key, "W" .. struct.pack(">I7", entry.number) .. entry.token)
  local position, retry_ms = lock.waiter_count - (reverse_rank or 0), math.ceil(entry.heartbeat_ms / 3)
  if position <= MAX_EXPIRY_POLLERS then
    retry_ms = is_incomplete and 0 or math.min(retry_ms, get_expiry_delay(lock, call))
  end
  local recovery = leases and call.withrecovery and { entry.deadline, get_recovery_bounds(lock, leases, position) }
  return { 0, 0, position, retry_ms, lock.size }, recovery
end

--- RELEASE and CANCEL.
---@param lock Lock
---@param call LockCall
---@return integer[] release
local function release_or_cancel(lock, call)
  local entry, token = find_caller(lock, call), call.token
  local state = entry and entry.state
  if entry and state ~= "X" then
    update_entry(lock, entry, -1)
  end
  if call.operation == "CANCEL" and state ~= "X" and not lock.is_corrupt then
    redis.call("ZREM", lock.key, "") -- over maxmemory, a script may grow a key only after another write
    add_marker(lock, token, call.now + REJECTION_MS, 0)
    if entry then
      notify_owner(entry, "ENDED")
    end
  end
  -- Only the placeholder can hold the lock exclusively beside another holder.
  if call.lost and state ~= "X" and not lock.is_corrupt or state == "H" and lock.used >= EXCLUSIVE then
    confirm_release(lock, call, state == "H" and entry or nil)
  end
  admit_waiters(lock, call)
  if state == "H" then
    lock.released = string.sub(string.char(#token) .. token .. lock.released, 1, MAX_RELEASED_BYTES)
    return { 1, 1 }
  end
  local was_released, is_certain = get_release_status(lock.released, token)
  return { was_released, entry and call.operation == "RELEASE" and 1 or is_certain }
end

--- BREAK.
---@param lock Lock
---@param call LockCall
---@return integer[] eviction
local function evict_holders(lock, call)
  local max_fence, broken_count, has_more = call.fence or lock.last_number, 0, 0
  for index, holder in ipairs(list_entries(lock, "H", call.max_steps + 1)) do
    if holder.number > max_fence then
      break
    elseif index > call.max_steps then
      has_more = 1
    else
      update_entry(lock, holder, -1)
      add_marker(lock, holder.token, call.now + REJECTION_MS, 0)
      notify_owner(holder, "ENDED")
      broken_count = broken_count + (holder.deadline > call.now and 1 or 0)
    end
  end
  admit_waiters(lock, call)
  return { broken_count, has_more, max_fence }
end

--- RESIZE.
---@param lock Lock
---@param call LockCall
---@return integer[] resized
local function resize_semaphore(lock, call)
  lock.pinned_until = 0
  if call.new_size > 0 then
    lock.size = call.new_size
    lock.pinned_until = math.max(call.now, get_max_deadline(lock) or 0) + PINNED_MS
  end
  admit_waiters(lock, call)
  return { lock.used % EXCLUSIVE }
end

return {
  remove_expired = remove_expired,
  acquire_or_renew = acquire_or_renew,
  release_or_cancel = release_or_cancel,
  evict_holders = evict_holders,
  resize_semaphore = resize_semaphore,
}
