-- Keeps exclusion when Redis loses a lock's entries while a waiter is queued. Each reply tells the waiter how long the
-- former holders could still run. If its entry vanishes, it passes that back, and a placeholder holds the lock until
-- that time has passed or the former holders have confirmed that they stopped.
local struct = require("lib.struct").struct
local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
local RECOVERY_TOKEN = require("lib.lock.constants").RECOVERY_TOKEN
local update_entry = require("lib.lock.contended").update_entry
local add_marker = require("lib.lock.contended").add_marker
local find_entry = require("lib.lock.contended").find_entry
local list_entries = require("lib.lock.contended").list_entries
local get_max_deadline = require("lib.lock.contended").get_max_deadline

-- The fields of Leases, in order.
local LEASES_FIELDS, LEASES_BYTES = ">I6I6I6I7I6", 32
-- As a number of holders: unknown. As a number of confirmations: from all of them.
local ALL_HOLDERS = 1000000000

---@class Leases Entries do not store their lease duration, so this member tracks the maximum in two intervals.
---@field current_ms integer the longest lease_ms in this interval
---@field previous_ms integer likewise in the previous one
---@field interval_end integer by then, every entry from the start of this interval has been renewed or has expired
---@field fence integer of the holder that called last
---@field holder_ms integer that holder's lease_ms
---@field member? string as it is stored

--- Returns the lock's Leases. It has none until a call with WITHRECOVERY, which passes `should_create`.
---@param lock Lock
---@param should_create? boolean
---@return Leases?
local function load_leases(lock, should_create)
  local member, leases = redis.call("ZRANGEBYLEX", lock.key, "[L", "(M", "LIMIT", "0", "1")[1], nil
  if member and #member == LEASES_BYTES then
    leases = { member = member }
    leases.current_ms, leases.previous_ms, leases.interval_end, leases.fence, leases.holder_ms =
      struct.unpack(LEASES_FIELDS, member, 2)
  elseif member then
    lock.is_corrupt = true
  elseif should_create then
    -- A fencing token is the time of its grant, so no existing lease is longer than this.
    local oldest = list_entries(lock, "H", 1)[1]
    local bound_ms = oldest and math.max(0, (get_max_deadline(lock) or 0) - math.floor(oldest.number / 1000)) or 0
    leases = { current_ms = bound_ms, previous_ms = 0, interval_end = 0, fence = 0, holder_ms = 0 }
  end
  return leases
end

--- Records the lease_ms of the call that added or renewed `entry`.
---@param lock Lock
---@param call LockCall
---@param leases Leases
---@param entry Entry
local function save_leases(lock, call, leases, entry)
  if call.now >= leases.interval_end then
    leases.previous_ms = leases.current_ms
    leases.current_ms, leases.interval_end = 0, get_max_deadline(lock) or 0
  end
  leases.current_ms = math.max(leases.current_ms, call.lease_ms, call.maxlease_ms or 0)
  -- A RENEW that leaves the deadline unchanged says nothing about the holder's lease.
  if entry.state == "H" and entry.deadline == call.now + call.lease_ms then
    leases.fence, leases.holder_ms = entry.number, call.lease_ms
  end
  local member = "L"
    .. struct.pack(
      LEASES_FIELDS,
      leases.current_ms,
      leases.previous_ms,
      leases.interval_end,
      leases.fence,
      leases.holder_ms
    )
  if member ~= leases.member then
    redis.call("ZADD", lock.key, "0", member)
    redis.call("ZREM", lock.key, leases.member or "")
  end
end

--- Returns upper bounds for the tokens that can hold the lock before the waiter at `position` does.
---@param lock Lock
---@param leases Leases
---@param position integer
---@return integer max_lease_ms
---@return integer max_holders
local function get_recovery_bounds(lock, leases, position)
  local max_holders = lock.used < EXCLUSIVE and lock.holder_count + position - 1 or ALL_HOLDERS
  local holder = position == 1 and lock.holder_count == 1 and list_entries(lock, "H", 1)[1]
  if holder and holder.heartbeat_ms == 0 then
    local since_grant_ms = math.max(0, holder.deadline - math.floor(holder.number / 1000))
    return holder.number == leases.fence and leases.holder_ms or since_grant_ms, max_holders
  end
  return math.max(leases.current_ms, leases.previous_ms), max_holders
end

--- Removes an entry that has expired or can never be admitted. A waiter gets a tombstone, which proves to RECOVER that
--- no data was lost.
---@param lock Lock
---@param entry Entry
local function drop_entry(lock, entry)
  update_entry(lock, entry, -1)
  local leases = entry.heartbeat_ms > 0 and load_leases(lock)
  if leases then
    local earlier = find_entry(lock, "\0" .. entry.token)
    if earlier then
      update_entry(lock, earlier, -1)
    end
    add_marker(
      lock,
      "\0" .. entry.token,
      entry.deadline + math.max(leases.current_ms, leases.previous_ms),
      entry.deadline
    )
  end
end

--- Counts former holders that have stopped, and removes the placeholder once all have. Its heartbeat_ms is
--- their maximum number. The count outlasts it, for waiters that detect the loss later.
---@param lock Lock
---@param call LockCall
---@param count integer
local function add_confirmations(lock, call, count)
  local counter_token, deadline = "sluice:confirmed", call.now + 30000
  local counter, placeholder = find_entry(lock, counter_token), find_entry(lock, RECOVERY_TOKEN)
  local total = math.min(ALL_HOLDERS, count + (counter and counter.deadline > call.now and counter.number or 0))
  if placeholder and placeholder.state == "H" and total >= placeholder.heartbeat_ms then
    update_entry(lock, placeholder, -1)
    total = ALL_HOLDERS
  elseif placeholder then
    deadline = math.max(deadline, placeholder.deadline)
  end
  if counter then
    update_entry(lock, counter, -1)
  end
  if total > 0 then
    add_marker(lock, counter_token, deadline, total)
  end
end

--- Applies RECOVER for a token that has no entry: adds or extends the placeholder, unless the entry was not lost.
---@param lock Lock
---@param call LockCall
local function recover_lock(lock, call)
  local tombstone, placeholder = find_entry(lock, "\0" .. call.token), find_entry(lock, RECOVERY_TOKEN)
  -- The loss preceded recover_ms, or the entry would have expired first. No lease was renewed after the loss.
  local deadline = math.min(call.now, call.recover_ms) + (call.maxlease_ms or call.lease_ms)
  local was_broken = placeholder and placeholder.state == "X"
  if deadline <= call.now or was_broken or tombstone and tombstone.number >= call.recover_ms then
    return
  end
  -- Its number is the time of the waiter's last heartbeat. A holder with a lower fencing token has survived the loss.
  local number = math.max(0, math.min(call.now, call.recover_ms - (call.wait_ms or 0))) * 1000
  local max_holders = call.recover_ms > call.now and call.maxholders or ALL_HOLDERS
  if placeholder then
    update_entry(lock, placeholder, -1)
    deadline = math.max(deadline, placeholder.deadline)
    max_holders = math.min(max_holders, placeholder.heartbeat_ms)
  end
  lock.last_number = math.max(lock.last_number, number)
  -- stylua: ignore
  update_entry(lock, {
    token = RECOVERY_TOKEN, state = "H", weight = EXCLUSIVE, number = number, deadline = deadline,
    heartbeat_ms = max_holders, owner = "",
  }, 1)
  add_confirmations(lock, call, 0)
end

--- Counts a holder that has stopped: one that sent LOST, or one whose entry survived the loss and is now removed.
---@param lock Lock
---@param call LockCall
---@param holder Entry?
local function confirm_release(lock, call, holder)
  local placeholder = holder and find_entry(lock, RECOVERY_TOKEN)
  if call.lost or placeholder and holder.number < placeholder.number then
    local is_exclusive = call.lost == "EXCLUSIVE" or holder and holder.weight == EXCLUSIVE
    add_confirmations(lock, call, is_exclusive and ALL_HOLDERS or 1)
  end
end

return {
  load_leases = load_leases,
  save_leases = save_leases,
  get_recovery_bounds = get_recovery_bounds,
  drop_entry = drop_entry,
  recover_lock = recover_lock,
  confirm_release = confirm_release,
}
