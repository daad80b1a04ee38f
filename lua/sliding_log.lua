-- Code generated from lua/src/sliding_log.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
sliding_log: An exact count over the last period.

A unit admitted at t counts during [t, t + period). The log keeps one entry for each millisecond that admitted anything.

  redis-cli --eval sliding_log.lua sms:15551234 , TAKE 5 3600000

Keys
  subject: The state of one subject. Several keys get one independent decision each, in order, and a key may repeat.
      Among several, a key of an unexpected type or format answers `0 -1 0 0` and the others go on.

Operations
  TAKE <limit> <period_ms> [COST n] [WITHTIME] [WITHDEBT] [NOW ms]: Takes the cost, if it fits. Reply: decision. Not
      safe to resend. Items per call: at most 1000.
  PEEK <limit> <period_ms> [COST n] [WITHTIME] [WITHDEBT] [NOW ms]: Says whether TAKE would pass. The other fields
      describe the state as it is. Reply: decision. Writes nothing. Items per call: at most 1000.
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
  at_ms (0 to 9000000000000; EACH AT): The time of the take, from WITHTIME. Only what still counts of that take is
      returned. Without it, the latest units are.

Reply: decision
  allowed: 1 or 0. A refused request costs nothing.
  remaining: Whole units that could be taken right now, after this call.
  wait_ms: Refused: the minimum wait after which this request passes. Allowed: how long to delay it (0, except in a
      leaky bucket).
  reset_ms: The minimum wait after which `remaining` is back at capacity.

Cost
  One TIME per call. Per key, one read, two writes if it changes, and O(log n) reads to pass n expired entries. A refund
  rewrites at most 256 entries.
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

local LOG_FORMAT, ENTRY_LAYOUT, ENTRY_SIZE, TOTAL_MODULUS = 0x04FA, "<I6I5", 11, 2 ^ 40

-- A refund deep in the log cannot rewrite every entry before it. So the record may be followed by the position of entry
-- 1 in its block, and then for each block of entries by the units that were refunded in later blocks.
local BLOCK_SIZE, CORRECTION_LAYOUT, CORRECTION_SIZE = 256, "<I5", 5

-- Returns the units that were refunded after the block of the entry at `index`.
local function get_correction(log, index)
  local block = math.floor((index - 1 + string.byte(log.corrections)) / BLOCK_SIZE)
  local position = 2 + block * CORRECTION_SIZE
  return block >= 0 and position < #log.corrections and struct.unpack(CORRECTION_LAYOUT, log.corrections, position) or 0
end

-- Returns an entry's time, and the units in it and all later entries. Past the end those are infinity and 0.
local function read_entry(log, index)
  local entry = redis.call("LINDEX", log.key, string.format("%d", index))
  if not entry or #entry ~= ENTRY_SIZE then
    return math.huge, 0
  end
  local time_ms, total_before = struct.unpack(ENTRY_LAYOUT, entry)
  return time_ms,
    (log.total - total_before - (log.corrections == "" and 0 or get_correction(log, index))) % TOTAL_MODULUS
end

-- Finds the first entry that is later than `after_ms`, or that has at most `max_units` from it on. The search is
-- exponential, because that entry is nearly always among the oldest.
local function find_entry(log, after_ms, max_units)
  local low, high, step, found_ms, found_units = log.first_index, nil, 1, nil, nil
  while low ~= high do
    local index = high and math.floor((low + high) / 2) or low + step - 1
    local time_ms, units = read_entry(log, index)
    if time_ms > after_ms or units <= max_units then
      high = index
      found_ms = time_ms
      found_units = units
    else
      low = index + 1
      step = step * 2
    end
  end
  return high, found_ms, found_units
end

-- Adds units at `time_ms`, which is no earlier than the newest entry.
local function append_units(log, units, time_ms)
  if log.used == 0 or time_ms > log.newest_ms then
    local correction = log.corrections == "" and 0 or get_correction(log, redis.call("LLEN", log.key))
    log.appended = { struct.pack(ENTRY_LAYOUT, time_ms, (log.total - correction) % TOTAL_MODULUS) }
    log.oldest_ms, log.newest_ms = log.used == 0 and time_ms or log.oldest_ms, time_ms
  end
  log.used, log.total, log.is_changed = log.used + units, (log.total + units) % TOTAL_MODULUS, true
end

-- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the log and TTL to write, if any.
local function decide_log(rule, record, now_ms, cost, is_take, adjust, key)
  local newest_ms, used, total, span_ms, expires_at_ms = decode_record(LOG_FORMAT, record, rule, now_ms)
  if not newest_ms or record and #record > RECORD_SIZE and (#record - RECORD_SIZE) % CORRECTION_SIZE ~= 1 then
    return nil
  end
  local period_ms, time_ms = rule.period_ms, now_ms > newest_ms and now_ms or newest_ms
  local log = {
    key = key,
    used = used,
    total = total,
    newest_ms = newest_ms,
    oldest_ms = newest_ms - span_ms,
    first_index = 1,
    corrections = record and #record > RECORD_SIZE and string.sub(record, RECORD_SIZE + 1) or "",
    is_changed = false,
    appended = nil,
    record = false,
  }
  if newest_ms <= time_ms - period_ms or not expires_at_ms then
    log.used = 0
  elseif log.oldest_ms <= time_ms - period_ms then
    local index, oldest_ms, units = find_entry(log, time_ms - period_ms, 0)
    log.first_index, log.oldest_ms, log.used = index, math.min(oldest_ms, newest_ms), units
  end
  if log.used == 0 then
    log.first_index, log.corrections = false, ""
    if not expires_at_ms and used > 0 then -- the entries are dated in the future, and become one at the current time
      append_units(log, used, time_ms)
    end
  end

  if adjust then
    adjust(rule, time_ms, log)
  end
  local excess, wait_ms = log.used + cost - rule.limit, 0
  local allowed = cost == 0 or excess <= 0
  if not allowed then
    -- The request passes when the entry that holds the last excess unit expires.
    local last_ms = log.oldest_ms
    if excess >= log.used or not log.first_index then
      last_ms = log.newest_ms
    elseif excess > 1 or log.corrections ~= "" then
      last_ms = math.min(log.newest_ms, (read_entry(log, find_entry(log, math.huge, log.used - excess) - 1)))
    end
    wait_ms = math.max(1, last_ms + period_ms - now_ms)
  elseif is_take and cost > 0 then
    append_units(log, cost, time_ms)
  end
  local reset_ms = log.used > 0 and log.newest_ms + period_ms - now_ms or 0
  if not log.is_changed then
    return allowed, rule.limit - log.used, wait_ms, reset_ms
  end
  span_ms = log.newest_ms - log.oldest_ms
  local ttl
  log.record, ttl =
    encode_record(LOG_FORMAT, rule, now_ms, reset_ms, expires_at_ms, log.newest_ms, log.used, log.total, span_ms)
  return allowed, rule.limit - log.used, wait_ms, reset_ms, log, ttl
end

-- Returns the record of a log: false if the key is absent, and "" if it is not a list.
local function read_log(key)
  local record = redis.pcall("LINDEX", key, "0")
  if record and record.err then
    return string.find(record.err, "WRONGTYPE", 1, true) and "" or redis.call("LINDEX", key, "0")
  end
  return record
end

-- Makes the changes that decide_log noted. The first write is one that Redis refuses over maxmemory.
local function write_log(key, _call, log, ttl)
  if not log.record then
    redis.call("UNLINK", key)
    return
  elseif not log.first_index then
    if redis.call("RPUSH", key, log.record, log.appended[1]) > 2 then
      redis.call("LTRIM", key, "-2", "-1")
    end
  else
    local head, corrections = log.first_index == 1 and "0" or string.format("%d", log.first_index - 1), log.corrections
    if corrections ~= "" then -- those of blocks that have expired go with them
      local position = string.byte(corrections) + log.first_index - 1
      corrections = string.sub(corrections, 2 + math.floor(position / BLOCK_SIZE) * CORRECTION_SIZE)
      corrections = corrections == "" and "" or string.char(position % BLOCK_SIZE) .. corrections
    end
    redis.call("LSET", key, head, log.record .. corrections)
    if log.replaced then
      for index, entry in pairs(log.replaced) do
        redis.call("LSET", key, string.format("%d", index), entry)
      end
    end
    if head ~= "0" or log.last_index then
      redis.call("LTRIM", key, head, string.format("%d", log.last_index or -1))
    end
    if log.appended then
      redis.call("RPUSH", key, unpack(log.appended))
    end
  end
  if ttl then
    redis.call("PEXPIRE", key, ttl)
  end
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
  return decide_items(KEYS, call, read_log, write_log, nil, decide_log)
end

if call.operation == "REFUND" then
  -- Returns the time of the take that a refund or a late charge concerns, no later than `time_ms`. A take from before
  -- the server's clock stepped back has no valid time, and counts as very old.
  local function get_take_time(rule, time_ms)
    local at_ms = rule.at_ms or time_ms
    return at_ms > time_ms + 60000 and not rule.now_ms and 0 or math.min(at_ms, time_ms)
  end

  -- Returns the entries from index `first` to `last`, with `units` added to their running totals.
  local function shift_entries(log, first, last, units)
    local entries = redis.call("LRANGE", log.key, string.format("%d", first), string.format("%d", last))
    for position, entry in ipairs(entries) do
      if #entry == ENTRY_SIZE then
        local time_ms, total_before = struct.unpack(ENTRY_LAYOUT, entry)
        entries[position] = struct.pack(ENTRY_LAYOUT, time_ms, (total_before + units) % TOTAL_MODULUS)
      end
    end
    return entries
  end

  -- Removes units from an entry far from the newest: rewrites its block up to it, and corrects the blocks before.
  local function remove_deep_units(log, index, units)
    log.corrections = log.corrections == "" and "\0" or log.corrections
    local position = index - 1 + string.byte(log.corrections)
    local first, block = math.max(log.first_index, index - position % BLOCK_SIZE), math.floor(position / BLOCK_SIZE)
    log.replaced = {}
    for offset, entry in ipairs(shift_entries(log, first, index, units)) do
      log.replaced[first + offset - 1] = entry
    end
    local parts = { string.sub(log.corrections, 1, 1) }
    for earlier = 0, block do
      local correction = get_correction(log, index - (block - earlier) * BLOCK_SIZE) + (earlier < block and units or 0)
      parts[#parts + 1] = struct.pack(CORRECTION_LAYOUT, correction % TOTAL_MODULUS)
    end
    log.corrections = table.concat(parts) .. string.sub(log.corrections, 2 + (block + 1) * CORRECTION_SIZE)
  end

  -- Returns units of the entry at rule.at_ms, or without that the newest units. It rewrites BLOCK_SIZE entries at most.
  local function refund_log(rule, time_ms, log)
    local units, index, entry_units, later_ms, later_units = math.min(rule.cost or 1, log.used), nil, nil, nil, 0
    if rule.at_ms and log.first_index then
      local at_ms = get_take_time(rule, time_ms)
      local found_index, found_ms, found_units = find_entry(log, at_ms - 1, 0)
      later_ms, later_units = read_entry(log, found_index + 1)
      index = found_index
      entry_units = found_ms == at_ms and found_units - later_units or 0
      units = math.min(units, entry_units)
    end
    if units <= 0 or not log.first_index then
      return
    elseif later_units == 0 then
      log.last_index = find_entry(log, math.huge, units) - 1
      log.newest_ms = math.max(log.oldest_ms, math.min(log.newest_ms, (read_entry(log, log.last_index))))
    elseif redis.call("LLEN", log.key) - index <= BLOCK_SIZE then
      local is_emptied = units == entry_units and log.corrections == "" -- corrections depend on the entries' indexes
      if log.corrections ~= "" then -- they tell decide_log that an entry may be empty, so they must outlast this one
        local block_count = math.floor((index - 1 + string.byte(log.corrections)) / BLOCK_SIZE) + 1
        log.corrections = log.corrections
          .. string.rep("\0", math.max(0, 1 + block_count * CORRECTION_SIZE - #log.corrections))
      end
      log.appended, log.last_index = shift_entries(log, index + 1, -1, -units), is_emptied and index - 1 or index
      log.oldest_ms = is_emptied and index == log.first_index and math.min(later_ms, log.newest_ms) or log.oldest_ms
    else
      remove_deep_units(log, index, units)
    end
    log.total = log.replaced and log.total or (log.total - units) % TOTAL_MODULUS
    log.used, log.is_changed = log.used - units, true
  end

  return decide_items(KEYS, call, read_log, write_log, nil, decide_log, refund_log)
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

return reset_items(KEYS, call, read_log, LOG_FORMAT)
