-- Code generated from lua/src/sliding_counter.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
sliding_counter: A close estimate of the count over the last period, in constant memory.

Windows are aligned to the epoch. Usage is the current window's count, plus the previous window's count times the share
of it that the last period covers, rounded down.

  redis-cli --eval sliding_counter.lua user:42 , TAKE 1000 3600000

Keys
  subject: The state of one subject. Several keys get one independent decision each, in order, and a key may repeat.
      Among several, a key of an unexpected type or format answers `0 -1 0 0` and the others go on.

Operations
  TAKE <limit> <period_ms> [COST n] [WITHTIME] [WITHDEBT] [NOW ms] [REPEAT n] [MOREKEYS n key...]: Takes the cost, if it
      fits. Reply: decision. Not safe to resend. Items per call: at most 1000.
  PEEK <limit> <period_ms> [COST n] [WITHTIME] [WITHDEBT] [NOW ms] [MOREKEYS n key...]: Says whether TAKE would pass.
      The other fields describe the state as it is. Reply: decision. Writes nothing. Items per call: at most 1000.
  REFUND <limit> <period_ms> [COST n] [AT ms] [WITHDEBT] [NOW ms]: Returns units, never above capacity. Give it the rule
      of the take. Reply: decision. Not safe to resend. Items per call: at most 1000.
  RESET [NOW ms]: Deletes the subject's state, and answers `1 0 0 0`. Reply: decision. Not safe to resend. Items per
      call: at most 1000.

Arguments
  limit (1 to 1000000000000; EACH LIMIT): Units per period. When it changes, the units already used carry over.
  period_ms (1 to 31622400000; EACH PERIOD): The period, up to 366 days.
  cost (0 to 1000000000000; EACH COST): The units to take or return, at most the capacity. Default 1.
  withtime (no value): Appends the time of the call, once, after the last reply.
  withdebt (no value): Lets `remaining` be negative where more than the capacity is used.
  now_ms (0 to 9000000000000; EACH NOW): Unix time that replaces the server's clock: for tests, simulation, and servers
      that refuse TIME. Keys then live one real minute longer.
  repeat (1 to 1000; EACH REPEAT): Decides the item up to this many times, with a reply each, and stops at the first
      refusal.
  morekeys (1 to 1000 keys): Further items, whose keys are not declared: on a cluster, keys of other slots of this node.
      An item that the server refuses is answered like a key of another type.
  at_ms (0 to 9000000000000; EACH AT): The time of the take, from WITHTIME. Only what still counts of that take is
      returned. Without it, the latest units are.

Reply: decision
  allowed: 1 or 0. A refused request costs nothing.
  remaining: Whole units that could be taken right now, after this call.
  wait_ms: Refused: the minimum wait after which this request passes. Allowed: how long to delay it (0, except in a
      leaky bucket).
  reset_ms: The minimum wait after which `remaining` is back at capacity.

Cost
  One TIME per call, one GET per key, and one write per changed key.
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
  local operation, index, item_count, err = argv[1] == "TAKE" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
  local call = { operation = operation, items = nil, limit = nil, period_ms = nil, cost = nil, withtime = nil, withdebt = nil }
  if operation == "TAKE" or operation == "PEEK" or operation == "REFUND" then
    call.limit, err = parse_value(argv[2], err, "limit", "integer", 1, 1000000000000)
    call.period_ms, err = parse_value(argv[3], err, "period_ms", "integer", 1, 31622400000)
    index = 4
  elseif operation ~= "RESET" then
    err = "the operation must be TAKE|PEEK|REFUND|RESET, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
  end
  if not err and (item_count < 1 or item_count > 1000) then
    err = string.format("%s takes the keys (subject), for at most %d item(s), and got %d key(s)", operation, 1000, #keys)
  end
  if argv[index] == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then call.withtime, index = true, index + 1 end
  if argv[index] == "WITHDEBT" and operation ~= "RESET" then call.withdebt, index = true, index + 1 end
  if argv[index] and not err then
    -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
    local function get_option(keyword)
      if keyword == "COST" and operation ~= "RESET" then return "cost", "integer", 0, 1000000000000, true end
      if keyword == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then return "withtime", "flag" end
      if keyword == "WITHDEBT" and operation ~= "RESET" then return "withdebt", "flag" end
      if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000, true end
      if keyword == "REPEAT" and operation == "TAKE" then return "repeat", "integer", 1, 1000, true end
      if keyword == "MOREKEYS" and (operation == "TAKE" or operation == "PEEK") then return "morekeys", "keys", 1, 1000 end
      if keyword == "AT" and operation == "REFUND" then return "at_ms", "integer", 0, 9000000000000, true end
      if keyword == "LIMIT" and operation ~= "RESET" then return "limit", "integer", 1, 1000000000000, true end
      if keyword == "PERIOD" and operation ~= "RESET" then return "period_ms", "integer", 1, 31622400000, true end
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

local RECORD_SIZE = 27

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

-- Returns the fields of a record, or nothing if it has another format. An absent record is all zeros. The 27 bytes are
-- a format tag, the time of the write, the used units, two fields of the algorithm, and the key's minimum lifetime.
local function decode_record(format, record, rule, now_ms)
  if not record then
    return 0, 0, 0, 0, 0
  elseif #record >= 27 then
    local tag, updated_at_ms, used, first, second, lifetime_ms = struct.unpack("<I2I6I5I5I5I4", record)
    if tag == format and updated_at_ms > now_ms + 60000 and not rule.now_ms then
      return now_ms, used, first, second, nil -- the server's clock has stepped back by over a minute
    elseif tag == format then
      return updated_at_ms, used, first, second, updated_at_ms + lifetime_ms
    end
  end
end

-- Returns the record for a state that is needed for `needed_ms` more, and a TTL if the key's own does not suit that.
local function encode_record(format, rule, now_ms, needed_ms, expires_at_ms, updated_at_ms, used, first, second)
  if needed_ms == 0 then
    return false
  end
  -- A key lives one period longer than needed, so that most writes can leave its expiry alone.
  local spare_ms, ttl = (expires_at_ms or 0) - now_ms - needed_ms, nil
  if spare_ms < 0 or spare_ms > rule.period_ms or rule.now_ms then
    -- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
    local function format_ttl(call, lifetime_ms)
      return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
    end

    ttl = format_ttl(rule, needed_ms + rule.period_ms)
    expires_at_ms = rule.now_ms and updated_at_ms or now_ms + needed_ms + rule.period_ms
  end
  local lifetime_ms = expires_at_ms - updated_at_ms
  lifetime_ms = lifetime_ms < 0 and 0 or lifetime_ms < 2 ^ 32 and lifetime_ms or 2 ^ 32 - 1
  return struct.pack("<I2I6I5I5I5I4", format, updated_at_ms, used, first, second, lifetime_ms), ttl
end

-- Returns the quotient and remainder of (a × b + c) ÷ divisor, for integers from 0 to 2^48. They are exact although
-- the product may exceed a double's 53 bits. Only a quotient above 2^53 is approximate.
local function multiply_divide(a, b, c, divisor)
  local quotient, dividend = 0, a * b + c
  if dividend >= 2 ^ 52 then
    dividend = 0
    for digit = 11, 0, -1 do -- long multiplication by the hexadecimal digits of b
      local partial = dividend * 16 + a * (math.floor(b / 16 ^ digit) % 16)
      dividend = partial % divisor
      quotient = quotient * 16 + (partial - dividend) / divisor
    end
    dividend = dividend + c
  end
  local remainder = dividend % divisor
  return quotient + (dividend - remainder) / divisor, remainder
end

local COUNTER_FORMAT = 0x05FA

-- Returns the time from the start of the current window until the estimate is at most `max_used`.
local function get_decay_ms(used, previous, max_used, period_ms)
  if used > max_used then
    return 2 * period_ms - multiply_divide(max_used, period_ms, period_ms - 1, used)
  elseif used + previous > max_used then
    return period_ms - multiply_divide(max_used - used, period_ms, period_ms - 1, previous)
  end
  return 0
end

-- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
local function decide_counter(rule, record, now_ms, cost, is_take, adjust)
  local updated_at_ms, used, previous, _, expires_at_ms = decode_record(COUNTER_FORMAT, record, rule, now_ms)
  if not updated_at_ms or record and #record > RECORD_SIZE then
    return nil
  end
  local period_ms, time_ms = rule.period_ms, now_ms > updated_at_ms and now_ms or updated_at_ms
  local elapsed_ms = time_ms % period_ms
  local starts_at_ms = time_ms - elapsed_ms
  if updated_at_ms < starts_at_ms then
    previous = updated_at_ms >= starts_at_ms - period_ms and used or 0
    used = 0
  end

  local count_before = used + previous
  if adjust then
    used, previous = adjust(rule, time_ms, used, previous, starts_at_ms)
  end
  local remaining = rule.limit - used - multiply_divide(previous, period_ms - elapsed_ms, 0, period_ms)
  local allowed, wait_ms = cost == 0 or cost <= remaining, 0
  if not allowed then
    local max_used = math.max(0, rule.limit - cost) -- an overdraw may cost more than the limit
    wait_ms = math.max(1, starts_at_ms + get_decay_ms(used, previous, max_used, period_ms) - now_ms)
  elseif is_take then
    used = used + cost
    remaining = remaining - cost
  end
  local reset_ms = remaining < rule.limit and starts_at_ms + get_decay_ms(used, previous, 0, period_ms) - now_ms or 0
  if used + previous == count_before and expires_at_ms then
    return allowed, remaining, wait_ms, reset_ms
  end
  local new_record, ttl =
    encode_record(COUNTER_FORMAT, rule, now_ms, reset_ms, expires_at_ms, time_ms, used, previous, elapsed_ms)
  return allowed, remaining, wait_ms, reset_ms, new_record, ttl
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

-- Stores a record. Returns true if the server refused an undeclared key.
local function write_record(key, call, record, ttl)
  local redis_call = call.morekeys and redis.pcall or redis.call
  if ttl then
    return redis_call("SET", key, record, "PX", ttl).err ~= nil
  elseif record then
    return redis_call("SETRANGE", key, "0", record) ~= #record
  end
  return type(redis_call("UNLINK", key)) == "table"
end

-- TAKE, PEEK and REFUND: validates every item, then reads, decides and writes each in turn.
local function decide_items(keys, call, read, write, check, decide, refund, partial)
  -- Returns the time of the call in Unix milliseconds, and the microseconds within that millisecond.
  local function get_time(call)
    if call.now_ms then
      return call.now_ms, 0
    end
    local time = redis.call("TIME")
    local microseconds = time[2] + 0
    return time[1] * 1000 + (microseconds - microseconds % 1000) / 1000, microseconds % 1000
  end

  local each, is_take, is_peek = call.each, call.operation == "TAKE", call.operation == "PEEK"
  local now_ms = partial and partial.now_ms or each and each.now_ms and 0 or get_time(call)
  local attempt_count, capacities = 0, each and {}
  for item = 1, each and #keys or 1 do
    if each then
      -- Gives `call` the arguments of one item.
      local function select_item(call, item)
        for name, values in pairs(call.each) do
          call[name] = values[item]
        end
      end

      select_item(call, item)
    end
    local capacity, err = call.limit, nil
    if check then
      capacity, err = check(call, call.now_ms or now_ms)
    end
    attempt_count = attempt_count + (call["repeat"] or 1) * (each and 1 or #keys)
    err = err or attempt_count > 10000 and "REPEAT asks for over 10000 decisions in all"
    if err or (call.cost or 1) > capacity then
      local function reply_bad_argument(message)
        return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
      end

      return reply_bad_argument(err or string.format("cost %d is above the capacity of %d", call.cost, capacity))
    end
    call.capacity = capacity
    if each then
      capacities[item] = capacity
    end
  end

  local reply, length = partial and partial.reply or { 0, 0, 0, 0, nil }, partial and 4 * partial.item_count or 0
  local cost, attempts = refund and 0 or call.cost or 1, call["repeat"] or 1
  for item = length / 4 + 1, #keys do
    if each then
      for name, values in pairs(each) do
        call[name] = values[item]
      end
      now_ms, cost, attempts = call.now_ms or now_ms, refund and 0 or call.cost or 1, call["repeat"] or 1
      call.capacity = capacities[item]
    end
    local key, start = keys[item], length
    local record, is_changed, ttl = read(key, call), false, nil
    local allowed
    repeat
      local remaining, wait_ms, reset_ms, new_record, new_ttl
      allowed, remaining, wait_ms, reset_ms, new_record, new_ttl =
        decide(call, record, now_ms, cost, is_take, refund, key)
      reply[length + 1] = allowed and 1 or 0
      reply[length + 2] = remaining and (remaining > 0 or call.withdebt) and remaining or 0
      reply[length + 3] = wait_ms
      reply[length + 4] = reset_ms
      length = length + 4
      if new_record ~= nil then
        record, ttl, is_changed = new_record, new_ttl or ttl, not is_peek
      end
    until not allowed or length == start + 4 * attempts
    if allowed == nil or is_changed and write(key, call, record, ttl) then
      if #keys == 1 then
        -- The reply for a key that has an unexpected type or format.
        local function reply_bad_state(key)
          return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
        end

        return reply_bad_state(key)
      end
      for index = start + 1, length do
        reply[index] = index == start + 2 and -1 or index <= start + 4 and 0 or nil
      end
      length = start + 4
    end
  end
  reply[length + 1] = call.withtime and now_ms or nil
  return reply
end

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
if call.operation == "TAKE" or call.operation == "PEEK" then
  return decide_items(KEYS, call, read_string, write_record, nil, decide_counter)
end

if call.operation == "REFUND" then
  -- Returns the time of the take that a refund or a late charge concerns, no later than `time_ms`. A take from before
  -- the server's clock stepped back has no valid time, and counts as very old.
  local function get_take_time(rule, time_ms)
    local at_ms = rule.at_ms or time_ms
    return at_ms > time_ms + 60000 and not rule.now_ms and 0 or math.min(at_ms, time_ms)
  end

  -- Returns units to the window that they were taken in.
  local function refund_counter(rule, time_ms, used, previous, starts_at_ms)
    local at_ms, units = get_take_time(rule, time_ms), rule.cost or 1
    if at_ms >= starts_at_ms then
      return math.max(0, used - units), previous
    end
    return used, at_ms >= starts_at_ms - rule.period_ms and math.max(0, previous - units) or previous
  end

  return decide_items(KEYS, call, read_string, write_record, nil, decide_counter, refund_counter)
end

-- RESET
local function reset_items(keys, call, read, format)
  local reply = {}
  for item, key in ipairs(keys) do
    local is_valid = decode_record(format, read(key, call), call, 0) ~= nil
    if is_valid then
      redis.call("UNLINK", key)
    elseif #keys == 1 then
      -- The reply for a key that has an unexpected type or format.
      local function reply_bad_state(key)
        return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
      end

      return reply_bad_state(key)
    end
    for field, value in ipairs({ is_valid and 1 or 0, is_valid and 0 or -1, 0, 0 }) do
      reply[item * 4 - 4 + field] = value
    end
  end
  return reply
end

return reset_items(KEYS, call, read_string, COUNTER_FORMAT)
