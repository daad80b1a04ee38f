-- Code generated from lua/src/dedupe.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
dedupe: Lets one of many duplicates do a piece of work, and gives its outcome to the others.

CLAIM the work, RENEW while it runs, then COMPLETE it or, if it failed and may be retried, RELEASE it. The claim of a
worker that crashed expires with its lease. TICK guards a job that every host starts on a schedule. Each operation is
safe to resend with the same token. RENEW, COMPLETE and RELEASE work on a server that is over `maxmemory`.

  redis-cli --eval dedupe.lua order:17 , CLAIM 9f2c41d7 30000

Keys
  work: The record of one piece of work. Several keys get one reply each, in order, and a key may repeat.

Operations
  CLAIM <token> <lease_ms> [FINGERPRINT text] [NOW ms] [MOREKEYS n key...]: Claims the work, unless it is running or
      done. Reply: claim. Safe to resend. Items per call: at most 1000.
  RENEW <token> <lease_ms> [NOW ms] [MOREKEYS n key...]: Extends a claim that has not expired. Reply: ownership. Safe to
      resend. Items per call: at most 1000.
  COMPLETE <token> <keep_ms> [FINGERPRINT text] [RESULT text] [OVERSIZE] [NOW ms] [MOREKEYS n key...]: Records the work
      as done, also after the claim has expired, unless another token owns the work by then. Reply: ownership. Safe to
      resend. Items per call: at most 1000.
  RELEASE <token> [NOW ms] [MOREKEYS n key...]: Releases a claim or a tick, so that the next attempt wins. It answers 1
      if the work has no owner afterwards. Reply: ownership. Safe to resend. Items per call: at most 1000.
  TICK <token> <every_ms> [ALIGN ms] [FROM ms] [NOW ms]: Claims the current tick of the server's clock, until its end.
      Reply: tick. Safe to resend. Items per call: at most 1000.

Arguments
  token (1 to 255 bytes; EACH TOKEN): Identifies one attempt. Generate a random one for each.
  lease_ms (1 to 31622400000; EACH LEASE): How long the claim lasts unless it is renewed.
  fingerprint (0 to 255 bytes; EACH FINGERPRINT): A digest of the work's input, the same in CLAIM and COMPLETE. Default
      empty.
  now_ms (0 to 9000000000000): Unix time that replaces the server's clock for this call: for tests, simulation, and
      servers that refuse TIME. Keys then live one real minute longer.
  morekeys (1 to 1000 keys): Further items, whose keys are not declared: on a cluster, keys of other slots of this node.
      An item that the server refuses is answered like a key of another type.
  keep_ms (1 to 31622400000; EACH KEEP): How long the work is recorded as done.
  result (0 to 1048576 bytes; EACH RESULT): The value that duplicates receive. Default empty.
  oversize (no value): Records that the work had a result, and that it was too large to store.
  every_ms (1 to 31622400000; EACH EVERY): The length of a tick, up to 366 days.
  align_ms (0 to 31622400000; EACH ALIGN): Ticks start at this Unix time plus any multiple of their length. Default 0.
  from_ms (0 to 9000000000000; EACH FROM): For calendar ticks, instead of ALIGN: the only tick to take starts at this
      Unix time. If the call's time is outside that tick, nothing changes, and the reply is 0, the call's time, and 0.

Reply: claim
  state: `claimed`: do the work. `running`: another attempt is doing it. `done`: it has been done. `oversize`: done, and
      the result was not stored. `mismatch`: running or done, with another fingerprint.
  ttl_ms: How much longer that state lasts, unless a call changes it.
  result: The value that COMPLETE stored. Empty unless the state is `done`.

Reply: ownership
  owned: 1, or 0 if this token does not own the work, and nothing changed. Under MOREKEYS, -1 for an item that could not
      be processed.

Reply: tick
  won: 1 for the one token that is to run the job in this tick, else 0.
  tick_ms: The Unix time at which this tick started.
  next_ms: The time until a tick can next be won.

Cost
  One TIME and at most two reads per call, and one write per changed key.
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
  local operation, index, item_count, err = argv[1] == "CLAIM" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
  local call = { operation = operation, items = nil, token = nil, lease_ms = nil, fingerprint = nil, now_ms = nil, morekeys = nil }
  if operation == "CLAIM" or operation == "RENEW" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 255)
    call.lease_ms, err = parse_value(argv[3], err, "lease_ms", "integer", 1, 31622400000)
    index = 4
  elseif operation == "COMPLETE" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 255)
    call.keep_ms, err = parse_value(argv[3], err, "keep_ms", "integer", 1, 31622400000)
    index = 4
  elseif operation == "RELEASE" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 255)
    index = 3
  elseif operation == "TICK" then
    call.token, err = parse_value(argv[2], err, "token", "text", 1, 255)
    call.every_ms, err = parse_value(argv[3], err, "every_ms", "integer", 1, 31622400000)
    index = 4
  else
    err = "the operation must be CLAIM|RENEW|COMPLETE|RELEASE|TICK, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
  end
  if not err and (item_count < 1 or item_count > 1000) then
    err = string.format("%s takes the keys (work), for at most %d item(s), and got %d key(s)", operation, 1000, #keys)
  end
  if argv[index] and not err then
    -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
    local function get_option(keyword)
      if keyword == "FINGERPRINT" and (operation == "CLAIM" or operation == "COMPLETE") then return "fingerprint", "text", 0, 255, true end
      if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000 end
      if keyword == "MOREKEYS" and operation ~= "TICK" then return "morekeys", "keys", 1, 1000 end
      if keyword == "RESULT" and operation == "COMPLETE" then return "result", "text", 0, 1048576, true end
      if keyword == "OVERSIZE" and operation == "COMPLETE" then return "oversize", "flag" end
      if keyword == "ALIGN" and operation == "TICK" then return "align_ms", "integer", 0, 31622400000, true end
      if keyword == "FROM" and operation == "TICK" then return "from_ms", "integer", 0, 9000000000000, true end
      if keyword == "TOKEN" then return "token", "text", 1, 255, true end
      if keyword == "LEASE" and (operation == "CLAIM" or operation == "RENEW") then return "lease_ms", "integer", 1, 31622400000, true end
      if keyword == "KEEP" and operation == "COMPLETE" then return "keep_ms", "integer", 1, 31622400000, true end
      if keyword == "EVERY" and operation == "TICK" then return "every_ms", "integer", 1, 31622400000, true end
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

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end

-- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
local function format_ttl(call, lifetime_ms)
  return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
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

-- A record is this header (format, expires_at_ms, token length, fingerprint length), token, fingerprint and result.
local HEADER_LAYOUT, HEADER_SIZE = ">I2I6I1I1", 10

-- Each state has a format. No UTF-8 text starts with one.
local RUNNING, DONE, OVERSIZE = 0xDD01, 0xDD02, 0xDD03

-- Writes each changed key once, with the record and the TTL of its last change.
local function write_records(keys, call, new_records, ttls, failed_keys)
  for item = #keys, 1, -1 do
    local key, ttl = keys[item], ttls[item]
    local record = new_records[key]
    if ttl and record ~= nil and not (failed_keys and failed_keys[key]) then
      new_records[key] = nil
      local outcome = record and redis.pcall("SET", key, record, "PX", ttl)
      if not record or outcome.err then
        local run_command = failed_keys and redis.pcall or redis.call
        if record and (call.operation == "COMPLETE" or call.operation == "RENEW") then
          run_command("PEXPIRE", key, ttl) -- over maxmemory, SET is refused only as a script's first write
        end
        outcome = record and run_command("SET", key, record, "PX", ttl) or run_command("DEL", key)
        if failed_keys and type(outcome) == "table" and outcome.err then
          failed_keys[key] = true
        end
      end
    end
  end
end

-- Applies `transition` to each item. All records are validated before the first write.
local function process_items(keys, call, transition, field_count)
  local now_ms, sub, unpack_header = get_time(call), string.sub, struct.unpack
  local reply, new_records, ttls, failed_keys, records = {}, {}, {}, call.morekeys and {}, nil
  if keys[2] and not call.morekeys then
    -- Returns the value of each key, in two commands at most.
    local function read_strings(keys)
      local values, absent_keys = redis.call("MGET", unpack(keys)), nil
      for index = 1, #keys do
        if not values[index] then
          absent_keys = absent_keys or {}
          absent_keys[#absent_keys + 1] = keys[index]
        end
      end
      -- MGET answers nil for a key of another type too, and SET would then destroy it.
      if absent_keys and redis.call("EXISTS", unpack(absent_keys)) > 0 then
        for index = 1, #keys do
          values[index] = values[index] or redis.call("EXISTS", keys[index]) == 1 and ""
        end
      end
      return values
    end

    records = read_strings(keys)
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

  -- Gives `call` the arguments of one item.
  local function select_item(call, item)
    for name, values in pairs(call.each) do
      call[name] = values[item]
    end
  end

  local header, ttl, last_state, last_lifetime_ms, last_sizes -- consecutive items mostly share a header
  for item = 1, #keys do
    if call.each then
      select_item(call, item)
    end
    local key, token = keys[item], call.token
    local record = new_records[key]
    if record == nil then
      record = records and records[item] or not records and read_string(key, call)
    end

    local state, ttl_ms, is_owner, fingerprint, result
    if record then
      local format, expires_at_ms, token_size, fingerprint_size =
        unpack_header(HEADER_LAYOUT, #record >= HEADER_SIZE and record or "not a header")
      local token_end = HEADER_SIZE + token_size
      local result_size = #record - token_end - fingerprint_size
      if
        not (format == DONE and result_size >= 0 or (format == RUNNING or format == OVERSIZE) and result_size == 0)
      then
        if not failed_keys then
          -- The reply for a key that has an unexpected type or format.
          local function reply_bad_state(key)
            return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
          end

          return reply_bad_state(key)
        end
        failed_keys[key] = true
      elseif expires_at_ms > now_ms then
        state = format == DONE and "done" or format == RUNNING and "running" or "oversize"
        ttl_ms = expires_at_ms - now_ms
        is_owner = (format == RUNNING or call.operation ~= "CLAIM") and sub(record, HEADER_SIZE + 1, token_end) == token
        fingerprint = fingerprint_size > 0 and sub(record, token_end + 1, token_end + fingerprint_size) or ""
        result = result_size > 0 and sub(record, -result_size) or ""
      end
    end

    local first, second, third, new_state, lifetime_ms, new_fingerprint, new_result =
      transition(call, state, ttl_ms, is_owner, fingerprint, result, now_ms)
    if field_count == 1 then
      reply[item] = first
    else
      reply[3 * item - 2], reply[3 * item - 1], reply[3 * item] = first, second, third
    end

    if new_state == "deleted" then
      new_records[key], ttls[item] = false, ""
    elseif new_state then
      new_fingerprint = new_fingerprint or ""
      local sizes = #token * 256 + #new_fingerprint
      if new_state ~= last_state or lifetime_ms ~= last_lifetime_ms or sizes ~= last_sizes or call.every_ms then
        local format = new_state == "running" and RUNNING or new_state == "done" and DONE or OVERSIZE
        header = struct.pack(HEADER_LAYOUT, format, now_ms + lifetime_ms, #token, #new_fingerprint)
        -- A tick's key outlives it by one more tick, so that a clock which steps back finds it still claimed.
        ttl = format_ttl(call, lifetime_ms + (call.every_ms or 0))
        last_state = new_state
        last_lifetime_ms = lifetime_ms
        last_sizes = sizes
      end
      new_records[key], ttls[item] = header .. token .. new_fingerprint .. (new_result or ""), ttl
    end
  end

  if header or call.operation == "RELEASE" then
    write_records(keys, call, new_records, ttls, failed_keys)
  end
  for item = 1, failed_keys and #keys or 0 do
    if failed_keys[keys[item]] and field_count == 1 then
      reply[item] = -1
    elseif failed_keys[keys[item]] then
      reply[3 * item - 2], reply[3 * item - 1], reply[3 * item] = 0, -1, 0
    end
  end
  return reply
end

if call.operation == "CLAIM" then
  local function claim_work(call, state, ttl_ms, is_owner, fingerprint, result)
    if state and fingerprint ~= (call.fingerprint or "") then
      return "mismatch", ttl_ms, ""
    elseif state and not (state == "running" and is_owner) then
      return state, ttl_ms, result
    end
    return "claimed", call.lease_ms, "", "running", call.lease_ms, call.fingerprint
  end

  return process_items(KEYS, call, claim_work, 3)
elseif call.operation == "COMPLETE" then
  local function complete_work(call, state, ttl_ms, is_owner, fingerprint, result)
    if state and not is_owner then
      return 0
    elseif state and state ~= "running" then
      -- A resend changes nothing. It still writes, because WAIT counts only its own connection's writes.
      return 1, nil, nil, state, ttl_ms, fingerprint, result
    elseif call.oversize then
      return 1, nil, nil, "oversize", call.keep_ms, fingerprint or call.fingerprint
    end
    return 1, nil, nil, "done", call.keep_ms, fingerprint or call.fingerprint, call.result
  end

  return process_items(KEYS, call, complete_work, 1)
elseif call.operation == "RENEW" then
  local function renew_claim(call, state, ttl_ms, is_owner, fingerprint)
    if state ~= "running" or not is_owner then
      return 0
    end
    return 1, nil, nil, "running", math.max(call.lease_ms, ttl_ms), fingerprint
  end

  return process_items(KEYS, call, renew_claim, 1)
elseif call.operation == "RELEASE" then
  local function release_claim(_, state, _, is_owner)
    if state == "running" and is_owner then
      return 1, nil, nil, "deleted"
    end
    return state and 0 or 1
  end

  return process_items(KEYS, call, release_claim, 1)
end

local lists = call.each or call
if (call.from_ms or lists.from_ms) and (call.align_ms or lists.align_ms) then
  return redis.error_reply("BADARG FROM and ALIGN exclude each other")
end
-- A tick is a claim that expires when the next tick starts.
local function claim_tick(call, state, ttl_ms, is_owner, _, _, now_ms)
  local tick_ms = call.from_ms or now_ms - (now_ms - (call.align_ms or 0)) % call.every_ms
  local next_ms = tick_ms + call.every_ms - now_ms
  if now_ms < tick_ms or next_ms <= 0 then
    return 0, now_ms, 0
  elseif state and not (is_owner and ttl_ms == next_ms) then
    return 0, tick_ms, ttl_ms
  end
  return 1, tick_ms, next_ms, "running", next_ms
end

return process_items(KEYS, call, claim_tick, 3)
