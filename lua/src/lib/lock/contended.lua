-- A contended lock is one sorted set. All scores are 0, so members sort by their bytes. The first letter is the kind:
--
--   A  header                   the totals
--   D  deadline, token          every entry, by deadline
--   H  fencing token, token     the holders
--   L  lease durations          see recovery.lua
--   T  token, fields, owner     the entries themselves
--   W  sequence number, token   the waiters, in order of arrival
local struct = require("lib.struct").struct
local format_ttl = require("lib.time").format_ttl
local RETENTION_MS = require("lib.lock.constants").RETENTION_MS
local decode_string = require("lib.lock.uncontended").decode_string
local write_free_string = require("lib.lock.uncontended").write_free_string

-- tag (starts with "A"), last number, holders, their weight, waiters, size, pinned until; then the released tokens
local SET_HEADER, SET_HEADER_BYTES, SET_TAG = ">I3I7I4I4I4I4I6", 32, 0x41F14C
-- state, weight, number, deadline, heartbeat
local ENTRY_FIELDS, ENTRY_BYTES = ">I1I4I7I6I4", 22

---@class Lock
---@field key string
---@field last_number integer the latest fencing token or sequence number
---@field holder_count integer
---@field used integer the total weight of the holders
---@field waiter_count integer
---@field size integer
---@field pinned_until integer
---@field released string
---@field header? string as it is stored; nil if the key is not a sorted set
---@field min_deadline integer of the entries when the lock was loaded
---@field is_absent? boolean the key does not exist
---@field is_modified? boolean an entry was added or removed
---@field is_corrupt? boolean a member has an unexpected format

---@param member string?
---@return integer? deadline
local function decode_deadline(member)
  return member and #member > 7 and string.sub(member, 1, 1) == "D" and struct.unpack(">I6", member, 2) or nil
end

--- Loads either stored form. Returns nothing if the key has an unexpected type or format.
---@param key string
---@param value string|false as read_string returns it
---@param now integer
---@return Lock? lock without the holder of the string form
---@return Entry? string_holder
local function load_lock(key, value, now)
  if value ~= "" then
    local deadline, fence, weight, size, token, released, owner_index = decode_string(value)
    -- stylua: ignore
    local holder = deadline and deadline > now and {
      token = token, state = "H", weight = weight, number = fence, deadline = deadline, heartbeat_ms = 0,
      owner = string.sub(value, owner_index),
    } or nil
    -- stylua: ignore
    return deadline and {
      key = key, last_number = fence, holder_count = 0, used = 0, waiter_count = 0, size = holder and size or 0,
      pinned_until = 0, released = released, min_deadline = math.huge, is_absent = not value,
    }, holder
  end
  local members = redis.pcall("ZRANGE", key, "0", "1")
  local header = members and members[1] or ""
  if #header >= SET_HEADER_BYTES and #header <= SET_HEADER_BYTES + 255 then
    local tag, last_number, holder_count, used, waiter_count, size, pinned_until = struct.unpack(SET_HEADER, header)
    -- stylua: ignore
    return tag == SET_TAG and {
      key = key, last_number = last_number, holder_count = holder_count, used = used, waiter_count = waiter_count,
      size = size, pinned_until = pinned_until, released = string.sub(header, SET_HEADER_BYTES + 1), header = header,
      min_deadline = decode_deadline(members[2]) or math.huge,
    } or nil
  end
end

--- Adds an entry's members and updates the totals, or with a sign of -1 removes an entry exactly as it was added.
---@param lock Lock
---@param entry Entry
---@param sign 1|-1
local function update_entry(lock, entry, sign)
  local token, state = entry.token, entry.state
  if state == "H" then
    lock.holder_count = lock.holder_count + sign
    lock.used = lock.used + sign * entry.weight
  elseif state == "W" then
    lock.waiter_count = lock.waiter_count + sign
  end
  lock.is_modified = true
  local fields =
    struct.pack(ENTRY_FIELDS, string.byte(state), entry.weight, entry.number, entry.deadline, entry.heartbeat_ms)
  local by_token = "T" .. string.char(#token) .. token .. fields .. entry.owner
  local by_deadline = "D" .. string.sub(fields, 13, 18) .. token
  local by_number = state ~= "X" and state .. string.sub(fields, 6, 12) .. token or by_token
  if sign > 0 then
    redis.call("ZADD", lock.key, "0", by_token, "0", by_deadline, "0", by_number)
  else
    redis.call("ZREM", lock.key, by_token, by_deadline, by_number)
  end
end

--- Adds an entry that neither holds nor waits. ACQUIRE rejects its token until the deadline.
---@param lock Lock
---@param token string
---@param deadline integer
---@param number integer
local function add_marker(lock, token, deadline, number)
  -- stylua: ignore
  update_entry(lock, {
    token = token, state = "X", weight = 0, number = number, deadline = deadline, heartbeat_ms = 0, owner = "",
  }, 1)
end

---@param lock Lock
---@param token string
---@return Entry?
local function find_entry(lock, token)
  local prefix = "T" .. string.char(#token) .. token
  local member = redis.call("ZRANGEBYLEX", lock.key, "[" .. prefix, "(" .. prefix .. "\255", "LIMIT", "0", "1")[1]
  if not member then
    return nil
  elseif #member < #prefix + ENTRY_BYTES or not string.find(member, "^[HWX]", #prefix + 1) then
    lock.is_corrupt = true
    return nil
  end
  local state, weight, number, deadline, heartbeat_ms, owner_index = struct.unpack(ENTRY_FIELDS, member, #prefix + 1)
  -- stylua: ignore
  return {
    token = token, state = string.char(state), weight = weight, number = number, deadline = deadline,
    heartbeat_ms = heartbeat_ms, owner = string.sub(member, owner_index),
  }
end

--- Returns the first entries by deadline, the first holders, or the first waiters.
---@param lock Lock
---@param kind "D"|"H"|"W"
---@param count integer
---@return Entry[]
local function list_entries(lock, kind, count)
  local entries, range_end = {}, "(" .. string.char(string.byte(kind) + 1)
  local members = redis.call("ZRANGEBYLEX", lock.key, "[" .. kind, range_end, "LIMIT", "0", string.format("%d", count))
  for index, member in ipairs(members) do
    entries[index] = #member < 256 and find_entry(lock, string.sub(member, kind == "D" and 8 or 9)) or nil
    if not entries[index] then
      lock.is_corrupt = true
      break
    end
  end
  return entries
end

---@param lock Lock
---@return integer? deadline the latest of any entry
local function get_max_deadline(lock)
  return decode_deadline(redis.call("ZREVRANGEBYLEX", lock.key, "(E", "[D", "LIMIT", "0", "1")[1])
end

--- Stores the header and the TTL. A lock without entries returns to the string form.
---@param lock Lock
---@param call LockCall
local function save_lock(lock, call)
  -- stylua: ignore
  local header = struct.pack(
    SET_HEADER, SET_TAG, lock.last_number, lock.holder_count, lock.used, lock.waiter_count, lock.size, lock.pinned_until
  ) .. lock.released
  if not lock.is_modified then
    if header == lock.header or lock.is_absent and lock.pinned_until == 0 then
      return
    end
    redis.call("ZREM", lock.key, "") -- over maxmemory, a script may grow a key only after another write
  end
  -- The key is never absent here, even briefly: in a migrating slot it could not be written again.
  local max_deadline = get_max_deadline(lock)
  if not max_deadline and lock.pinned_until <= call.now and not lock.is_corrupt then
    return write_free_string(lock.key, call, lock.last_number, lock.released)
  end
  if header ~= lock.header then
    redis.call("ZADD", lock.key, "0", header)
    redis.call("ZREM", lock.key, lock.header or "")
  end
  local lifetime_ms = math.max(max_deadline or 0, lock.pinned_until, call.now) - call.now
  redis.call("PEXPIRE", lock.key, format_ttl(call, lifetime_ms + RETENTION_MS))
end

return {
  decode_deadline = decode_deadline,
  load_lock = load_lock,
  update_entry = update_entry,
  add_marker = add_marker,
  find_entry = find_entry,
  list_entries = list_entries,
  get_max_deadline = get_max_deadline,
  save_lock = save_lock,
}
