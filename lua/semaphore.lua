-- Code generated from lua/src/semaphore.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
semaphore: A fair semaphore whose permits are leased, and taken one or several at a time.

Waiters are served first in, first out, so small requests never starve a large one. The size may change at any time.
Shrinking evicts no holder, and drops the waiters that ask for more than the new size.

  redis-cli --eval semaphore.lua exports , ACQUIRE 8f3a61c2 10000 8 PERMITS 2 WAIT 5000

Keys
  lock: One lock. Several keys are processed independently, in order, and a key may repeat. Among several, a key with an
      unexpected type or format gets -1 in the second field, and the others are still processed.

Operations
  ACQUIRE <token> <lease_ms> <size> [PERMITS n] [WAIT ms] [CHANNEL text] [INFO text] [WITHRECOVERY] [RECOVER ms]
      [MAXLEASE ms] [MAXHOLDERS n] [NOW ms]: Takes the lock if it is free and has no waiter. For a token that holds or
      waits already, it does what RENEW does. Reply: standing. Safe to resend. Items per call: at most 1000.
  RENEW <token> <lease_ms> [WITHRECOVERY] [NOW ms]: Extends a holder's lease, and never shortens it. Keeps a waiter's
      queue position. An admitted waiter holds the lock until its heartbeat expires, and claims its lease with this
      call. Reply: standing. Safe to resend. Items per call: at most 1000.
  RELEASE <token> [NOW ms]: Releases the lock or the queue position, and admits the next waiters. Reply: release. Safe
      to resend. Items per call: at most 1000.
  CANCEL <token> [LOST EXCLUSIVE|SHARED] [NOW ms]: RELEASE, and then rejects the token for 30 s. Use it when an ACQUIRE
      got no reply, and so may still arrive. Reply: release. Safe to resend. Items per call: at most 1000.
  BREAK [FENCE n] [NOW ms]: Evicts the holders, notifies them, and admits the next waiters. Reply: eviction. Not safe to
      resend. Items per call: at most 1.
  SHOW [NOW ms]: Lists holders and waiters. Reply: status. Writes nothing. Items per call: at most 1.
  RESIZE <new_size> [NOW ms]: Sets the size, whatever ACQUIRE says, until the semaphore has been idle for an hour.
      Reply: resized. Safe to resend. Items per call: at most 1.

Arguments
  token (1 to 64 bytes; EACH TOKEN): Identifies one attempt to hold the lock. Make it random, and new for each attempt.
  lease_ms (1 to 31622400000): How long the lock is held, from this call, unless it is renewed.
  size (1 to 1000000000): How many permits there are. The newest ACQUIRE decides, unless RESIZE has.
  permits (1 to 1000000000): How many to take, at most the size. Default 1.
  wait_ms (1 to 3600000): Joins the queue if the lock is not free. The queue position is kept for this long after each
      ACQUIRE or RENEW, so this is a heartbeat timeout and not a limit on the wait.
  channel (1 to 255 bytes): Where to publish `GRANTED <fence> <token>` when the waiter is admitted, `RETRY 0 <token>`
      when it should call again, and `ENDED <fence> <token>` after BREAK or CANCEL. A message can be lost. A channel
      with `{` gets SPUBLISH first, and PUBLISH if that reaches no subscriber.
  info (0 to 256 bytes): Describes the caller, for SHOW.
  withrecovery (no value): Appends three fields to each item's reply, which are 0 unless the token is queued: its
      heartbeat deadline, the longest lease ahead of it, and the most holders ahead of it. If a later RENEW finds no
      entry, send ACQUIRE with the same token and these values as RECOVER, MAXLEASE and MAXHOLDERS.
  recover_ms (0 to 9007199254740991): Unless the token's entry only expired, a placeholder holds the lock until its
      former holders' leases have expired, they have sent LOST, or BREAK removes it.
  maxlease_ms (0 to 9007199254740): With RECOVER. Default lease_ms.
  maxholders (0 to 1000000000): With RECOVER. By default only LOST EXCLUSIVE removes the placeholder.
  now_ms (0 to 9000000000000): Unix time that replaces the server's clock for this call: for tests, simulation, and
      servers that refuse TIME. Keys then live one real minute longer.
  lost (EXCLUSIVE|SHARED): Confirms that a holder has stopped after finding its unexpired lease missing. SHARED is for
      readers and permits.
  fence (0 to 9007199254740991): Keeps the holders with a higher fencing token.
  new_size (0 to 1000000000): The size from now on. 0 lets ACQUIRE decide again.

Reply: standing
  held: 1 if the token holds its permits, for at least lease_ms from this call. Else 0.
  fence: If held, the fencing token: a number above that of every earlier grant of this semaphore. Else 0.
  position: The token's queue position, from 1. 0 if it is not queued.
  retry_ms: As for `mutex`.
  size: The size in force, or 0 if the semaphore is not in use. A request for more is refused, and not queued.

Reply: release
  released: 1 if the token held the lock until this call, or until an earlier RELEASE that is still on record.
  certain: 0 if so many tokens have released since that an earlier release by this one would no longer be on record. The
      record ends when the key expires, 5 s or more after the last release.

Reply: eviction
  broken: How many holders lost the lock.
  more: 1 if holders are left. Call again with this reply's fence.
  fence: No holder with a higher fencing token was evicted.

Reply: status
  holder_count: The number of holders.
  waiter_count: The number of waiters.
  size: A semaphore's permits. Else 0.
  pinned: 1 if RESIZE set the size.
  now_ms: The time of the call.
  holders: The first 100, each as mode (WRITE, READ, PERMITS, or RECOVERY for the placeholder), permits, fence, start
      time, deadline, info.
  waiters: The first 100, likewise.

Reply: resized
  used: The permits that are held, which may be more than the size.

Cost
  Uncontended: one TIME and one MGET per call, and one or two writes per key. Contended: O(log n) in the number of
  holders and waiters. A call removes at most about 100 of them, and admits as many.
]=]

-- Converts one argument. An earlier `err` is passed on, so that callers can check once after several.
local function parse_value(word, err, name, kind, min, max)
  if err or not word then
    return nil, err or name .. " needs a value"
  elseif kind == "text" then
    return word,
      (#word < min or #word > max) and string.format("%s must be %d to %d bytes long, not %d", name, min, max, #word)
  elseif kind == "choice" then
    local choice = string.upper(word)
    local is_valid = not string.find(choice, "|", 1, true)
      and string.find("|" .. min .. "|", "|" .. choice .. "|", 1, true)
    return choice, not is_valid and string.format("%s must be %s, not '%.40s'", name, min, word)
  end
  -- tonumber alone would accept nan, inf and 0x10. Coercion is faster, but gopher-lua reads a leading 0 as octal.
  local number = string.find(word, "^[1-9]%d*$") and word + 0 or string.find(word, "^%-?%d+$") and tonumber(word, 10)
  if number and number >= min and number <= max then
    return number + 0 -- -0 becomes 0
  end
  return nil, string.format("%s must be a whole number from %d to %d, not '%.40s'", name, min, max, word)
end

-- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
local function parse_arguments(keys, argv)
  local operation, index, item_count, err = argv[1] == "ACQUIRE" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
  local call = { operation = operation, items = nil, token = nil, lease_ms = nil, size = nil, permits = nil, wait_ms = nil }
  if operation == "ACQUIRE" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
    call.lease_ms, err = parse_value(argv[3], err, "lease_ms", "integer", 1, 31622400000)
    call.size, err = parse_value(argv[4], err, "size", "integer", 1, 1000000000)
    index = 5
  elseif operation == "RENEW" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
    call.lease_ms, err = parse_value(argv[3], err, "lease_ms", "integer", 1, 31622400000)
    index = 4
  elseif operation == "RELEASE" or operation == "CANCEL" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
    index = 3
  elseif operation == "RESIZE" then
    call.new_size, err = parse_value(argv[2], err, "new_size", "integer", 0, 1000000000)
    index = 3
  elseif operation ~= "BREAK" and operation ~= "SHOW" then
    err = "the operation must be ACQUIRE|RENEW|RELEASE|CANCEL|BREAK|SHOW|RESIZE, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
  end
  if not err and (item_count < 1 or item_count > ((operation == "BREAK" or operation == "SHOW" or operation == "RESIZE") and 1 or 1000)) then
    err = string.format("%s takes the keys (lock), for at most %d item(s), and got %d key(s)", operation, ((operation == "BREAK" or operation == "SHOW" or operation == "RESIZE") and 1 or 1000), #keys)
  end
  if argv[index] == "WITHRECOVERY" and (operation == "ACQUIRE" or operation == "RENEW") then call.withrecovery, index = true, index + 1 end
  if argv[index] and not err then
    -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
    local function get_option(keyword)
      if keyword == "PERMITS" and operation == "ACQUIRE" then return "permits", "integer", 1, 1000000000 end
      if keyword == "WAIT" and operation == "ACQUIRE" then return "wait_ms", "integer", 1, 3600000 end
      if keyword == "CHANNEL" and operation == "ACQUIRE" then return "channel", "text", 1, 255 end
      if keyword == "INFO" and operation == "ACQUIRE" then return "info", "text", 0, 256 end
      if keyword == "WITHRECOVERY" and (operation == "ACQUIRE" or operation == "RENEW") then return "withrecovery", "flag" end
      if keyword == "RECOVER" and operation == "ACQUIRE" then return "recover_ms", "integer", 0, 9007199254740991 end
      if keyword == "MAXLEASE" and operation == "ACQUIRE" then return "maxlease_ms", "integer", 0, 9007199254740 end
      if keyword == "MAXHOLDERS" and operation == "ACQUIRE" then return "maxholders", "integer", 0, 1000000000 end
      if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000 end
      if keyword == "LOST" and operation == "CANCEL" then return "lost", "choice", "EXCLUSIVE|SHARED", nil end
      if keyword == "FENCE" and operation == "BREAK" then return "fence", "integer", 0, 9007199254740991 end
      if keyword == "TOKEN" and operation ~= "BREAK" and operation ~= "SHOW" and operation ~= "RESIZE" then return "token", "text", 1, 64, true end
    end
    -- Parses keyword options into `call`, and returns the index of the first argument that is not one.
    local function parse_options(call, keys, argv, index, item_count, get_option)
      local err
      while argv[index] and not err do
        local keyword = string.upper(argv[index])
        local is_list = keyword == "EACH"
        if is_list then
          keyword = string.upper(argv[index + 1] or "")
        end
        local name, kind, min, max, is_per_item = get_option(keyword, call.operation)
        if is_list then
          local count, values = call.items or item_count, {}
          call.each, call.has_lists = call.each or {}, true
          err = not is_per_item and string.format("EACH does not apply to '%.40s'", keyword)
            or index + 1 + count > #argv and string.format("EACH %s needs %d values, one per item", keyword, count)
            or call.each[name] and "EACH " .. keyword .. " is given twice"
          for item = 1, count do
            values[item], err = parse_value(argv[index + 1 + item], err, name, kind, min, max)
          end
          call.each[name or ""] = values
          index = index + 2 + count
        elseif not name then
          break
        elseif call[name] ~= nil or call.has_lists and (name == "items" or kind == "keys") then
          err = keyword .. (call[name] ~= nil and " is given twice" or " must come before EACH")
        elseif kind == "flag" then
          call[name], index = true, index + 1
        else
          call[name], err = parse_value(argv[index + 1], nil, name, kind, min, max)
          index = index + 2
          for _ = 1, kind == "keys" and call[name] or 0 do
            item_count = item_count + 1
            keys[item_count], index = argv[index], index + 1
            err = (not keys[item_count] or item_count > max) and keyword .. " has too few or too many keys"
          end
        end
      end
      return index, err
    end

    index, err = parse_options(call, keys, argv, index, item_count, get_option)
    err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
  end
  call.items = call.items or #keys
  if err then
    local function reply_bad_argument(message)
      return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
    end

    return call, reply_bad_argument(err)
  end
  return call
end

local function reply_bad_argument(message)
  return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
end

-- Redis provides `struct`. miniredis does not, and gets this subset.
local struct = rawget(_G, "struct")
  or {
    pack = function(layout, ...)
      local numbers, fields = { ... }, {}
      for width in string.gmatch(layout, "%d") do
        local field = ""
        for byte = 0, width - 1 do
          field = field .. string.char(math.floor(numbers[#fields + 1] / 256 ^ byte) % 256)
        end
        fields[#fields + 1] = string.find(layout, ">") and string.reverse(field) or field
      end
      return table.concat(fields)
    end,
    unpack = function(layout, bytes, position)
      local numbers, index = {}, position or 1
      for width in string.gmatch(layout, "%d") do
        local number = 0
        for byte = 0, width - 1 do
          number = number
            + string.byte(bytes, index + byte) * 256 ^ (string.find(layout, ">") and width - 1 - byte or byte)
        end
        numbers[#numbers + 1], index = number, index + width
      end
      numbers[#numbers + 1] = index
      return unpack(numbers)
    end,
  }

-- Returns the time of the call in Unix milliseconds, and the microseconds within that millisecond.
local function get_time(call)
  if call.now_ms then
    return call.now_ms, 0
  end
  local time = redis.call("TIME")
  local microseconds = time[2] + 0
  return time[1] * 1000 + (microseconds - microseconds % 1000) / 1000, microseconds % 1000
end

-- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
local function format_ttl(call, lifetime_ms)
  return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
end

-- A lease's weight is its number of permits, or one of these two.
local SHARED, EXCLUSIVE = 0, 2000000000
-- How long a key outlives its last lease, so that a resent RELEASE gets the same reply.
local RETENTION_MS = 5000
-- tag, deadline, fencing token, weight, size, length of the released tokens, length of the token
local STRING_HEADER, STRING_HEADER_BYTES, STRING_TAG = ">I2I6I7I4I4I1I1", 25, 0xF14C

-- The list is truncated to the size of two UUIDs, because Lua hashes every byte of a string that it reads.
local MAX_RELEASED_BYTES = 74

-- Decodes the string form. An absent key is a free lock. Returns nothing for an unexpected format.
local function decode_string(value)
  if not value then
    return 0, 0, 0, 0, "", "", 1
  elseif #value >= STRING_HEADER_BYTES then
    local tag, deadline, fence, weight, size, released_bytes, token_bytes = struct.unpack(STRING_HEADER, value)
    local token_end = STRING_HEADER_BYTES + token_bytes
    local first, last =
      deadline == 0 and token_bytes > 0 and STRING_HEADER_BYTES or token_end + 1, token_end + released_bytes
    if tag == STRING_TAG and last <= #value then
      local token = deadline > 0 and string.sub(value, STRING_HEADER_BYTES + 1, token_end) or ""
      local released =
        string.sub(value, first, last - first < MAX_RELEASED_BYTES and last or first + MAX_RELEASED_BYTES - 1)
      return deadline, fence, weight, size, token, released, last + 1
    end
  end
end

-- Applies ACQUIRE, RENEW or RELEASE to each key for which the string form suffices.
local function apply_uncontended(keys, call, weight, standing_width)
  local now, microseconds = get_time(call)
  local operation, now_us, lease_ms, size = call.operation, now * 1000 + microseconds, call.lease_ms, call.size or 0
  local width = lease_ms and standing_width + (call.withrecovery and 3 or 0) or 2
  local owner, ttl
  if operation == "ACQUIRE" and not call.recover_ms then
    owner, ttl =
      string.char(#(call.channel or "")) .. (call.channel or "") .. (call.info or ""),
      format_ttl(call, lease_ms + RETENTION_MS)
  end

  local values, tokens = redis.call("MGET", unpack(keys)), call.each and call.each.token
  local reply, is_applied, deferred_items, has_written = { 0, 0 }, {}, nil, false
  for index = 3, #keys * width do
    reply[index] = 0
  end
  for item = 1, #keys do
    local key, value, token, offset =
      keys[item], values[item], tokens and tokens[item] or call.token, (item - 1) * width
    if is_applied[key] ~= nil then -- a repeated key is read again, or deferred after its earlier item
      value = is_applied[key] and redis.call("GET", key) or ""
    end
    local deadline, fence, _, stored_size, holder_token, released = decode_string(value)
    local is_taken = deadline and deadline > now
    local is_holder, is_done = is_taken and holder_token == token, true

    if owner and deadline and not is_taken then
      if string.find(released, token, 1, true) then
        local function find_released_token(released, token)
          local index = 1
          while index <= #released do
            local length = string.byte(released, index)
            if length == #token and string.sub(released, index + 1, index + length) == token then
              return index
            end
            index = index + length + 1
          end
        end

        -- A token that is reused must not be credited with its earlier release.
        local function remove_released_token(released, token)
          local index = find_released_token(released, token)
          return index and string.sub(released, 1, index - 1) .. string.sub(released, index + #token + 1) or released
        end

        released = remove_released_token(released, token)
      end
      fence = fence < now_us and now_us or fence + 1 -- it follows the clock, so it also increases after the key expires
      local header = struct.pack(STRING_HEADER, STRING_TAG, now + lease_ms, fence, weight, size, #released, #token)
      -- MGET returns nil for a key of another type too, which NX protects.
      is_done = redis.call("SET", key, header .. token .. released .. owner, "PX", ttl, value and "XX" or "NX")
      reply[offset + 1], reply[offset + 2] = 1, fence
      stored_size = size
    elseif is_holder and operation == "RELEASE" then
      -- Over maxmemory, SETRANGE is refused as a script's first write. Otherwise a short TTL is not worth a command.
      if not has_written or deadline - now > 3 * RETENTION_MS then
        has_written = redis.call("PEXPIRE", key, format_ttl(call, RETENTION_MS))
      end
      redis.call("SETRANGE", key, "2", "\0\0\0\0\0\0")
      reply[offset + 1], reply[offset + 2] = 1, 1
    elseif is_holder and (owner or operation == "RENEW") then
      deadline = math.max(deadline, now + lease_ms)
      redis.call("PEXPIRE", key, format_ttl(call, deadline - now + RETENTION_MS))
      redis.call("SETRANGE", key, "2", struct.pack(">I6", deadline))
      reply[offset + 1], reply[offset + 2] = 1, fence
    elseif owner and is_taken and weight == EXCLUSIVE and not call.wait_ms then
      reply[offset + 4] = deadline - now
    elseif value and deadline and operation == "RENEW" then
      stored_size = is_taken and stored_size or 0
    elseif value and deadline and operation == "RELEASE" then
      local function find_released_token(released, token)
        local index = 1
        while index <= #released do
          local length = string.byte(released, index)
          if length == #token and string.sub(released, index + 1, index + length) == token then
            return index
          end
          index = index + length + 1
        end
      end

      -- Returns the reply to a RELEASE by a token that holds no lease.
      local function get_release_status(released, token)
        if find_released_token(released, token) then
          return 1, 1
        end
        return 0, #released < MAX_RELEASED_BYTES and 1 or 0
      end

      reply[offset + 1], reply[offset + 2] = get_release_status(released, token)
    else
      is_done = false
    end

    is_applied[key] = is_done
    if not is_done then
      deferred_items = deferred_items or {}
      deferred_items[#deferred_items + 1] = item
    elseif standing_width == 5 and lease_ms then
      reply[offset + 5] = stored_size
    end
  end
  if deferred_items then
    call.now, call.now_us, call.weight = now, now_us, weight
  end
  return reply, deferred_items
end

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

-- The reply for a key that has an unexpected type or format.
local function reply_bad_state(key)
  return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
end

-- Returns a key's value: false if it is absent, and "" if it is not a string or is an undeclared key that was refused.
local function read_string(key, call)
  local value = redis.pcall("GET", key)
  if value and value.err then
    -- Any other error concerns the whole call, so it is raised.
    return (call.morekeys or string.find(value.err, "WRONGTYPE", 1, true)) and "" or redis.call("GET", key)
  end
  return value
end

-- tag (starts with "A"), last number, holders, their weight, waiters, size, pinned until; then the released tokens
local SET_HEADER, SET_HEADER_BYTES, SET_TAG = ">I3I7I4I4I4I4I6", 32, 0x41F14C
local function decode_deadline(member)
  return member and #member > 7 and string.sub(member, 1, 1) == "D" and struct.unpack(">I6", member, 2) or nil
end

-- Loads either stored form. Returns nothing if the key has an unexpected type or format.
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

-- state, weight, number, deadline, heartbeat
local ENTRY_FIELDS, ENTRY_BYTES = ">I1I4I7I6I4", 22

-- Adds an entry's members and updates the totals, or with a sign of -1 removes an entry exactly as it was added.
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

-- Stores a lock that has no entry.
local function write_free_string(key, call, fence, released)
  local header = struct.pack(STRING_HEADER, STRING_TAG, 0, fence, 0, 0, #released, 0)
  redis.call("SET", key, header .. released, "PX", format_ttl(call, RETENTION_MS))
end

local function get_max_deadline(lock)
  return decode_deadline(redis.call("ZREVRANGEBYLEX", lock.key, "(E", "[D", "LIMIT", "0", "1")[1])
end

-- Stores the header and the TTL. A lock without entries returns to the string form.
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

-- Returns the first entries by deadline, the first holders, or the first waiters.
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

-- Adds an entry that neither holds nor waits. ACQUIRE rejects its token until the deadline.
local function add_marker(lock, token, deadline, number)
  -- stylua: ignore
  update_entry(lock, {
    token = token, state = "X", weight = 0, number = number, deadline = deadline, heartbeat_ms = 0, owner = "",
  }, 1)
end

-- The fields of Leases, in order.
local LEASES_FIELDS, LEASES_BYTES = ">I6I6I6I7I6", 32
-- Returns the lock's Leases. It has none until a call with WITHRECOVERY, which passes `should_create`.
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

-- Removes an entry that has expired or can never be admitted. A waiter gets a tombstone, which proves to RECOVER that
-- no data was lost.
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

local function remove_expired(lock, call)
  for _ = 1, lock.min_deadline <= call.now and call.max_steps or 0 do
    local entry = list_entries(lock, "D", 1)[1]
    if not entry or entry.deadline > call.now then
      return
    end
    drop_entry(lock, entry)
  end
end

-- Records the lease_ms of the call that added or renewed `entry`.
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

-- As a number of holders: unknown. As a number of confirmations: from all of them.
local ALL_HOLDERS = 1000000000

-- Returns upper bounds for the tokens that can hold the lock before the waiter at `position` does.
local function get_recovery_bounds(lock, leases, position)
  local max_holders = lock.used < EXCLUSIVE and lock.holder_count + position - 1 or ALL_HOLDERS
  local holder = position == 1 and lock.holder_count == 1 and list_entries(lock, "H", 1)[1]
  if holder and holder.heartbeat_ms == 0 then
    local since_grant_ms = math.max(0, holder.deadline - math.floor(holder.number / 1000))
    return holder.number == leases.fence and leases.holder_ms or since_grant_ms, max_holders
  end
  return math.max(leases.current_ms, leases.previous_ms), max_holders
end

-- The token of the placeholder that holds a lock in place of holders whose entries were lost.
local RECOVERY_TOKEN = "sluice:recovery"

-- Counts former holders that have stopped, and removes the placeholder once all have. Its heartbeat_ms is
-- their maximum number. The count outlasts it, for waiters that detect the loss later.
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

-- Applies RECOVER for a token that has no entry: adds or extends the placeholder, unless the entry was not lost.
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

-- How long the size that RESIZE set outlasts the last lease.
local PINNED_MS = 3600000
-- Only this many waiters poll when a lease is due to expire. One live waiter among them is enough.
local MAX_EXPIRY_POLLERS = 32

-- A message is only a hint, so a failure to publish is ignored.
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

local function check_capacity(lock, weight)
  if weight == EXCLUSIVE then
    return lock.holder_count == 0, false
  elseif weight == SHARED then
    return lock.used < EXCLUSIVE, false
  end
  return lock.used + weight <= lock.size, weight > lock.size
end

-- Adds an entry as the last holder or waiter. Its number follows the clock, as in the string form.
local function append_entry(lock, call, entry, state)
  lock.last_number = math.max(lock.last_number + 1, call.now_us)
  entry.number, entry.state = lock.last_number, state
  update_entry(lock, entry, 1)
end

-- Grants the lock to the first waiters, while they fit. Each keeps its heartbeat deadline until it claims its lease,
-- so any number of dead waiters cost one timeout in total.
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

-- Returns the entry of call.token, unless it has expired.
local function find_caller(lock, call)
  local entry = find_entry(lock, call.token)
  if entry and entry.deadline <= call.now then
    return drop_entry(lock, entry)
  end
  return entry
end

-- Extends a holder's lease or a waiter's heartbeat.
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

local function find_released_token(released, token)
  local index = 1
  while index <= #released do
    local length = string.byte(released, index)
    if length == #token and string.sub(released, index + 1, index + length) == token then
      return index
    end
    index = index + length + 1
  end
end

-- A token that is reused must not be credited with its earlier release.
local function remove_released_token(released, token)
  local index = find_released_token(released, token)
  return index and string.sub(released, 1, index - 1) .. string.sub(released, index + #token + 1) or released
end

-- Grants a lease to a new token, or queues it.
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

local function get_expiry_delay(lock, call)
  local deadline = decode_deadline(redis.call("ZRANGEBYLEX", lock.key, "[D", "(E", "LIMIT", "0", "1")[1])
  lock.is_corrupt = lock.is_corrupt or not deadline and lock.holder_count + lock.waiter_count + lock.used > 0
  return math.max(0, (deadline or 0) - call.now)
end

-- ACQUIRE and RENEW.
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

-- Returns the reply to a RELEASE by a token that holds no lease.
local function get_release_status(released, token)
  if find_released_token(released, token) then
    return 1, 1
  end
  return 0, #released < MAX_RELEASED_BYTES and 1 or 0
end

-- Counts a holder that has stopped: one that sent LOST, or one whose entry survived the loss and is now removed.
local function confirm_release(lock, call, holder)
  local placeholder = holder and find_entry(lock, RECOVERY_TOKEN)
  if call.lost or placeholder and holder.number < placeholder.number then
    local is_exclusive = call.lost == "EXCLUSIVE" or holder and holder.weight == EXCLUSIVE
    add_confirmations(lock, call, is_exclusive and ALL_HOLDERS or 1)
  end
end

-- How long a cancelled or broken token is rejected, in case one of its ACQUIRE calls is still in flight.
local REJECTION_MS = 30000
-- RELEASE and CANCEL.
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

-- Applies the operation to one key, converting it to a sorted set if it is a string.
local function apply_operation(key, call)
  local lock, string_holder = load_lock(key, read_string(key, call), call.now)
  if not lock then
    return nil
  elseif call.operation == "SHOW" then
    local MAX_ROWS = 100

    local function format_rows(entries, total_count, now)
      local rows = {}
      for _, entry in ipairs(entries) do
        if entry.deadline > now then
          local mode = entry.weight == EXCLUSIVE and "WRITE" or entry.weight == SHARED and "READ" or "PERMITS"
          rows[#rows + 1] = {
            entry.token == RECOVERY_TOKEN and "RECOVERY" or mode,
            entry.weight % EXCLUSIVE,
            entry.state == "H" and entry.number or 0,
            (entry.number - entry.number % 1000) / 1000,
            entry.deadline,
            string.sub(entry.owner, (string.byte(entry.owner) or 0) + 2),
          }
        end
      end
      return rows, total_count - #entries + #rows
    end

    local function format_status(lock, string_holder, now)
      local holders = lock.header and list_entries(lock, "H", MAX_ROWS) or { string_holder }
      local holder_rows, holder_count = format_rows(holders, lock.header and lock.holder_count or #holders, now)
      local waiter_rows, waiter_count =
        format_rows(lock.header and list_entries(lock, "W", MAX_ROWS) or {}, lock.waiter_count, now)
      return { holder_count, waiter_count, lock.size, lock.pinned_until > now and 1 or 0, now, holder_rows, waiter_rows }
    end

    local status = format_status(lock, string_holder, call.now)
    return not lock.is_corrupt and status or nil
  elseif not lock.header and not lock.is_absent then
    -- Returns nil if the key's slot is proven not to be migrating from this node, and otherwise an error reply.
    local function check_slot_stable(key)
      local is_migrating
      -- Redis refuses an absent key of a migrating slot. The probe key shares the slot, unless the key has braces and no
      -- hash tag. It starts with the key, so an ACL pattern that ends in * allows both.
      if string.find(key, "^[^{]*{[^}]+}") or string.find(key, "^[^{}]+$") then
        local reply = redis.pcall("EXISTS", key .. "{" .. key .. "}")
        if reply == 0 then
          return nil
        end
        is_migrating = type(reply) == "table" and string.find(reply.err, "non local key", 1, true)
      end
      if not is_migrating then
        local nodes = redis.pcall("CLUSTER", "NODES")
        if type(nodes) == "string" then
          local slot = redis.pcall("CLUSTER", "KEYSLOT", key)
          is_migrating = string.find(nodes, (type(slot) == "number" and "[" .. slot or "") .. "->-", 1, true)
        elseif not string.find(nodes.err .. (redis.pcall("CLUSTER", "SLOTS").err or ""), "cluster support disabled") then
          return redis.error_reply(
            "NOPERM The script cannot check for a slot migration: allow the user +cluster|nodes and +cluster|keyslot"
          )
        end
      end
      return is_migrating and redis.error_reply("TRYAGAIN The slot of this key is being migrated") or nil
    end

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
    -- BREAK.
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

    apply = evict_holders
  elseif call.operation == "RESIZE" then
    -- RESIZE.
    local function resize_semaphore(lock, call)
      lock.pinned_until = 0
      if call.new_size > 0 then
        lock.size = call.new_size
        lock.pinned_until = math.max(call.now, get_max_deadline(lock) or 0) + PINNED_MS
      end
      admit_waiters(lock, call)
      return { lock.used % EXCLUSIVE }
    end

    apply = resize_semaphore
  end
  local fields, recovery = apply(lock, call)
  save_lock(lock, call)
  return not lock.is_corrupt and fields or nil, recovery
end

-- Completes the reply of apply_uncontended with the items that it deferred.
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

return apply_contended(KEYS, call, reply, deferred_items)
