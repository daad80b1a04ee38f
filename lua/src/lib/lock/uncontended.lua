-- An uncontended lock is one string with at most one lease: a header, the token, the released tokens, and the owner.
-- RELEASE only zeroes the deadline. The header ends with the token's length, so the token then reads as the newest of
-- the released tokens.
local struct = require("lib.struct").struct
local get_time = require("lib.time").get_time
local format_ttl = require("lib.time").format_ttl
local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
local RETENTION_MS = require("lib.lock.constants").RETENTION_MS
local MAX_RELEASED_BYTES = require("lib.lock.released").MAX_RELEASED_BYTES

-- tag, deadline, fencing token, weight, size, length of the released tokens, length of the token
local STRING_HEADER, STRING_HEADER_BYTES, STRING_TAG = ">I2I6I7I4I4I1I1", 25, 0xF14C

--- Decodes the string form. An absent key is a free lock. Returns nothing for an unexpected format.
---@param value string|false
---@return integer? deadline 0 after a release
---@return integer fence, integer weight, integer size, string token, string released, integer owner_index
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

--- Applies ACQUIRE, RENEW or RELEASE to each key for which the string form suffices.
---@param keys string[]
---@param call LockCall
---@param weight integer what ACQUIRE requests
---@param standing_width 4|5 the number of fields in the reply to ACQUIRE and RENEW
---@return integer[] reply with zeros for the deferred items
---@return integer[]? deferred_items the indexes of the other keys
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
        local remove_released_token = require("lib.lock.released").remove_released_token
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
      local get_release_status = require("lib.lock.released").get_release_status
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

--- Stores a lock that has no entry.
---@param key string
---@param call LockCall
---@param fence integer
---@param released string
local function write_free_string(key, call, fence, released)
  local header = struct.pack(STRING_HEADER, STRING_TAG, 0, fence, 0, 0, #released, 0)
  redis.call("SET", key, header .. released, "PX", format_ttl(call, RETENTION_MS))
end

return { decode_string = decode_string, apply_uncontended = apply_uncontended, write_free_string = write_free_string }
