-- Code generated from lua/src/wait_queue.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
wait_queue: Orders the processes that wait for one subject of a limiter, and pauses them all.

It stores only the longest-waiting request that any process has reported. A process whose own oldest request is newer
lets that one go first, so a large request is not starved by small ones.

  redis-cli --eval wait_queue.lua partner-api , CLAIM 8f3a61c2 250 4000

Keys
  queue: The waiters of one subject. CHECK takes several keys; there, a key of an unexpected type or format answers `0
      -1 0 0`.

Operations
  CHECK <token> [NOW ms]: Says who goes first. Reply: precedence. Writes nothing. Items per call: at most 1000.
  CLAIM <token> <age_ms> <retry_ms> [NOW ms]: Records the process's oldest request for 3 s, unless another process has
      an older one. Reply: precedence. Safe to resend. Items per call: at most 1.
  YIELD <token> [NOW ms]: Removes the process's request. Reply: precedence. Safe to resend. Items per call: at most 1.
  PAUSE <pause_ms> [NOW ms]: Pauses the subject. It never shortens a pause. Reply: precedence. Safe to resend. Items per
      call: at most 1.

Arguments
  token (1 to 64 bytes): Names the process.
  now_ms (0 to 9000000000000): Unix time that replaces the server's clock for this call: for tests, simulation, and
      servers that refuse TIME. Keys then live one real minute longer.
  age_ms (0 to 9000000000000): How long the process's oldest request has waited.
  retry_ms (0 to 9000000000000): How long until that request tries again.
  pause_ms (1 to 31622400000): How long nobody should send.

Reply: precedence
  pause_ms: How long the subject stays paused; 0 if it is not.
  other: 1 if another process has the oldest request. Else this and the next two fields are 0.
  age_ms: How long that request has waited.
  retry_ms: How long until it tries again.

Cost
  One TIME per call, one GET per key, and at most one write.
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
  local operation, index, item_count, err = argv[1] == "CHECK" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
  local call = { operation = operation, items = nil, token = nil, now_ms = nil }
  if operation == "CHECK" or operation == "YIELD" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
    index = 3
  elseif operation == "CLAIM" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
    call.age_ms, err = parse_value(argv[3], err, "age_ms", "integer", 0, 9000000000000)
    call.retry_ms, err = parse_value(argv[4], err, "retry_ms", "integer", 0, 9000000000000)
    index = 5
  elseif operation == "PAUSE" then
    call.pause_ms, err = parse_value(argv[2], err, "pause_ms", "integer", 1, 31622400000)
    index = 3
  else
    err = "the operation must be CHECK|CLAIM|YIELD|PAUSE, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
  end
  if not err and (item_count < 1 or item_count > (operation ~= "CHECK" and 1 or 1000)) then
    err = string.format("%s takes the keys (queue), for at most %d item(s), and got %d key(s)", operation, (operation ~= "CHECK" and 1 or 1000), #keys)
  end
  if argv[index] and not err then
    -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
    local function get_option(keyword)
      if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000 end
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

-- Returns the time of the call in Unix milliseconds, and the microseconds within that millisecond.
local function get_time(call)
  if call.now_ms then
    return call.now_ms, 0
  end
  local time = redis.call("TIME")
  local microseconds = time[2] + 0
  return time[1] * 1000 + (microseconds - microseconds % 1000) / 1000, microseconds % 1000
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

-- A format tag, the end of the pause, and the oldest request's arrival, next attempt and expiry. Its token follows.
local LAYOUT, SIZE, FORMAT = "<I2I6I6I6I6", 26, 0x21FA

-- Applies the call's operation to one key. Returns the reply's fields, or nothing for an unexpected format.
local function apply_operation(key, call, now_ms)
  local operation, record = call.operation, read_string(key, call)
  local format, paused_until_ms, arrived_at_ms, retry_at_ms, expires_at_ms, token = FORMAT, 0, 0, 0, 0, ""
  if record and #record >= SIZE then
    format, paused_until_ms, arrived_at_ms, retry_at_ms, expires_at_ms = struct.unpack(LAYOUT, record)
    token = string.sub(record, SIZE + 1)
  end
  if format ~= FORMAT or record and #record < SIZE then
    return nil
  end

  -- A request that expires over 3 s from now was recorded before the server's clock stepped back.
  local is_other = now_ms < expires_at_ms and expires_at_ms <= now_ms + 3000 and token ~= call.token
  local is_changed = true
  if operation == "CLAIM" and not (is_other and arrived_at_ms <= now_ms - call.age_ms) then
    is_other, token = false, call.token
    arrived_at_ms, retry_at_ms, expires_at_ms = math.max(0, now_ms - call.age_ms), now_ms + call.retry_ms, now_ms + 3000
  elseif operation == "YIELD" and token == call.token then
    expires_at_ms = 0
  elseif operation == "PAUSE" then
    paused_until_ms = math.max(paused_until_ms, now_ms + call.pause_ms)
  else
    is_changed = false
  end

  local needed_ms = math.max(paused_until_ms, expires_at_ms) - now_ms
  if is_changed and needed_ms > 0 then
    -- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
    local function format_ttl(call, lifetime_ms)
      return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
    end

    record = struct.pack(LAYOUT, FORMAT, paused_until_ms, arrived_at_ms, retry_at_ms, expires_at_ms) .. token
    redis.call("SET", key, record, "PX", format_ttl(call, needed_ms))
  elseif is_changed then
    redis.call("UNLINK", key)
  end
  local pause_ms = math.max(0, paused_until_ms - now_ms)
  if is_other then
    return pause_ms, 1, math.max(0, now_ms - arrived_at_ms), math.max(0, retry_at_ms - now_ms)
  end
  return pause_ms, 0, 0, 0
end

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local now_ms, reply = get_time(call), {}
for item = 1, #KEYS do
  local pause_ms, other, age_ms, retry_ms = apply_operation(KEYS[item], call, now_ms)
  if not pause_ms and #KEYS == 1 then
    -- The reply for a key that has an unexpected type or format.
    local function reply_bad_state(key)
      return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
    end

    return reply_bad_state(KEYS[1])
  end
  reply[item * 4 - 3] = pause_ms or 0
  reply[item * 4 - 2] = other or -1
  reply[item * 4 - 1] = age_ms or 0
  reply[item * 4] = retry_ms or 0
end
return reply
