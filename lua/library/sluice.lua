#!lua name=sluice
-- Code generated from lua/src. DO NOT EDIT. Sluice, under the MIT licence.
-- The function sluice_<script> is <script>.lua, whose header describes it. sluice_<script>_<operation> is one of its
-- operations, with the flags that suit it.

-- Lua's standard library is unavailable while a function library loads, so a module runs when it is first required.
local loaders, modules, scripts = {}, {}, {}

local function require(name)
  local module = modules[name]
  if not module then
    module = loaders[name]()
    modules[name] = module
  end
  return module
end

local function register(name, script, operation, flags)
  redis.register_function({
    function_name = name,
    flags = flags,
    callback = function(keys, argv)
      if operation then
        table.insert(argv, 1, operation)
      end
      return script(keys, argv)
    end,
  })
end

loaders["lib.time"] = function()
  --- Returns the time of the call in Unix milliseconds, and the microseconds within that millisecond.
  local function get_time(call)
    if call.now_ms then
      return call.now_ms, 0
    end
    local time = redis.call("TIME")
    local microseconds = time[2] + 0
    return time[1] * 1000 + (microseconds - microseconds % 1000) / 1000, microseconds % 1000
  end

  --- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
  local function format_ttl(call, lifetime_ms)
    return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
  end

  return { get_time = get_time, format_ttl = format_ttl }
end

loaders["lib.struct"] = function()
  -- Packs unsigned integers. A layout is "<" (little-endian) or ">" (big-endian), then "I<bytes>" for each field.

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

  return { struct = struct }
end

loaders["lib.values"] = function()
  -- Reads keys that should be strings. A value is false for an absent key, and "" (which no format accepts) for a key of
  -- another type.

  --- Returns a key's value: false if it is absent, and "" if it is not a string or is an undeclared key that was refused.
  local function read_string(key, call)
    local value = redis.pcall("GET", key)
    if value and value.err then
      -- Any other error concerns the whole call, so it is raised.
      return (call.morekeys or string.find(value.err, "WRONGTYPE", 1, true)) and "" or redis.call("GET", key)
    end
    return value
  end

  --- Returns the value of each key, in two commands at most.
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

  return { read_string = read_string, read_strings = read_strings }
end

loaders["lib.arguments"] = function()
  -- The parts of argument parsing that are the same in every script. The rest is generated from its header.


  --- Converts one argument. An earlier `err` is passed on, so that callers can check once after several.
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

  --- Parses keyword options into `call`, and returns the index of the first argument that is not one.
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

  --- Gives `call` the arguments of one item.
  local function select_item(call, item)
    for name, values in pairs(call.each) do
      call[name] = values[item]
    end
  end

  return { parse_value = parse_value, parse_options = parse_options, select_item = select_item }
end

loaders["lib.errors"] = function()
  -- The two error replies of a script. Neither follows a write.

  local function reply_bad_argument(message)
    return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
  end

  --- The reply for a key that has an unexpected type or format.
  local function reply_bad_state(key)
    return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
  end

  return { reply_bad_argument = reply_bad_argument, reply_bad_state = reply_bad_state }
end

loaders["lib.dedupe.records"] = function()
  -- Reads and writes the records of one call.
  local format_ttl = require("lib.time").format_ttl
  local get_time = require("lib.time").get_time
  local struct = require("lib.struct").struct


  --- Decides one item from its record, whose values are nil if it is absent or has expired. Returns three reply fields
  --- and then, to change the record, its new state (or "deleted"), lifetime_ms, fingerprint and result.
  ---  result: string?, now_ms: integer): ...

  -- A record is this header (format, expires_at_ms, token length, fingerprint length), token, fingerprint and result.
  local HEADER_LAYOUT, HEADER_SIZE = ">I2I6I1I1", 10

  -- Each state has a format. No UTF-8 text starts with one.
  local RUNNING, DONE, OVERSIZE = 0xDD01, 0xDD02, 0xDD03

  --- Writes each changed key once, with the record and the TTL of its last change.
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

  --- Applies `transition` to each item. All records are validated before the first write.
  local function process_items(keys, call, transition, field_count)
    local now_ms, sub, unpack_header = get_time(call), string.sub, struct.unpack
    local reply, new_records, ttls, failed_keys, records = {}, {}, {}, call.morekeys and {}, nil
    if keys[2] and not call.morekeys then
      local read_strings = require("lib.values").read_strings
      records = read_strings(keys)
    end
    local read_string = require("lib.values").read_string
    local select_item = require("lib.arguments").select_item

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
            local reply_bad_state = require("lib.errors").reply_bad_state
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

  return { process_items = process_items }
end

loaders["lib.dedupe.operations"] = function()
  -- The state transitions of one piece of work. Each is a Transition (see records.lua).

  local function claim_work(call, state, ttl_ms, is_owner, fingerprint, result)
    if state and fingerprint ~= (call.fingerprint or "") then
      return "mismatch", ttl_ms, ""
    elseif state and not (state == "running" and is_owner) then
      return state, ttl_ms, result
    end
    return "claimed", call.lease_ms, "", "running", call.lease_ms, call.fingerprint
  end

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

  local function renew_claim(call, state, ttl_ms, is_owner, fingerprint)
    if state ~= "running" or not is_owner then
      return 0
    end
    return 1, nil, nil, "running", math.max(call.lease_ms, ttl_ms), fingerprint
  end

  local function release_claim(_, state, _, is_owner)
    if state == "running" and is_owner then
      return 1, nil, nil, "deleted"
    end
    return state and 0 or 1
  end

  --- A tick is a claim that expires when the next tick starts.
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

  return {
    claim_work = claim_work,
    complete_work = complete_work,
    renew_claim = renew_claim,
    release_claim = release_claim,
    claim_tick = claim_tick,
  }
end

loaders["dedupe.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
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
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.dedupe(KEYS, ARGV)
  local parse_arguments = require("dedupe.arguments").parse_arguments

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end

  local process_items = require("lib.dedupe.records").process_items

  if call.operation == "CLAIM" then
    local claim_work = require("lib.dedupe.operations").claim_work
    return process_items(KEYS, call, claim_work, 3)
  elseif call.operation == "COMPLETE" then
    local complete_work = require("lib.dedupe.operations").complete_work
    return process_items(KEYS, call, complete_work, 1)
  elseif call.operation == "RENEW" then
    local renew_claim = require("lib.dedupe.operations").renew_claim
    return process_items(KEYS, call, renew_claim, 1)
  elseif call.operation == "RELEASE" then
    local release_claim = require("lib.dedupe.operations").release_claim
    return process_items(KEYS, call, release_claim, 1)
  end

  local lists = call.each or call
  if (call.from_ms or lists.from_ms) and (call.align_ms or lists.align_ms) then
    return redis.error_reply("BADARG FROM and ALIGN exclude each other")
  end
  local claim_tick = require("lib.dedupe.operations").claim_tick
  return process_items(KEYS, call, claim_tick, 3)
end

register("sluice_dedupe_claim", scripts.dedupe, "CLAIM", {})
register("sluice_dedupe_renew", scripts.dedupe, "RENEW", { "allow-oom" })
register("sluice_dedupe_complete", scripts.dedupe, "COMPLETE", { "allow-oom" })
register("sluice_dedupe_release", scripts.dedupe, "RELEASE", { "allow-oom" })
register("sluice_dedupe_tick", scripts.dedupe, "TICK", {})
register("sluice_dedupe", scripts.dedupe, nil, { "allow-oom" })

loaders["lib.limit.record"] = function()
  -- The stored form of one subject's state, which all algorithms share.


  --- Decides a request of `cost` units, and writes nothing. `adjust` first changes the usage, as a refund does. It
  --- returns no values for a record of another format. The new record is nil if unchanged, and false to delete it.
  --- key: string): allowed: boolean?, remaining: integer, wait_ms: integer, reset_ms: integer, record: any, ttl: string?

  local struct = require("lib.struct").struct

  local RECORD_SIZE = 27

  --- Returns the fields of a record, or nothing if it has another format. An absent record is all zeros. The 27 bytes are
  --- a format tag, the time of the write, the used units, two fields of the algorithm, and the key's minimum lifetime.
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

  --- Returns the record for a state that is needed for `needed_ms` more, and a TTL if the key's own does not suit that.
  local function encode_record(format, rule, now_ms, needed_ms, expires_at_ms, updated_at_ms, used, first, second)
    if needed_ms == 0 then
      return false
    end
    -- A key lives one period longer than needed, so that most writes can leave its expiry alone.
    local spare_ms, ttl = (expires_at_ms or 0) - now_ms - needed_ms, nil
    if spare_ms < 0 or spare_ms > rule.period_ms or rule.now_ms then
      local format_ttl = require("lib.time").format_ttl
      ttl = format_ttl(rule, needed_ms + rule.period_ms)
      expires_at_ms = rule.now_ms and updated_at_ms or now_ms + needed_ms + rule.period_ms
    end
    local lifetime_ms = expires_at_ms - updated_at_ms
    lifetime_ms = lifetime_ms < 0 and 0 or lifetime_ms < 2 ^ 32 and lifetime_ms or 2 ^ 32 - 1
    return struct.pack("<I2I6I5I5I5I4", format, updated_at_ms, used, first, second, lifetime_ms), ttl
  end

  --- Stores a record. Returns true if the server refused an undeclared key.
  local function write_record(key, call, record, ttl)
    local redis_call = call.morekeys and redis.pcall or redis.call
    if ttl then
      return redis_call("SET", key, record, "PX", ttl).err ~= nil
    elseif record then
      return redis_call("SETRANGE", key, "0", record) ~= #record
    end
    return type(redis_call("UNLINK", key)) == "table"
  end

  --- Returns the time of the take that a refund or a late charge concerns, no later than `time_ms`. A take from before
  --- the server's clock stepped back has no valid time, and counts as very old.
  local function get_take_time(rule, time_ms)
    local at_ms = rule.at_ms or time_ms
    return at_ms > time_ms + 60000 and not rule.now_ms and 0 or math.min(at_ms, time_ms)
  end

  --- Adds to a count of units, up to the most that a record can store.
  local function add_units(used, units)
    return math.min(used + units, 2 ^ 40 - 1)
  end

  return {
    RECORD_SIZE = RECORD_SIZE,
    decode_record = decode_record,
    encode_record = encode_record,
    write_record = write_record,
    get_take_time = get_take_time,
    add_units = add_units,
  }
end

loaders["lib.limit.fixed_window"] = function()
  -- The fixed window. Its record has the time since the window's first request, and the time until the window ends.

  local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
  local add_units = require("lib.limit.record").add_units
  local decode_record = require("lib.limit.record").decode_record
  local encode_record = require("lib.limit.record").encode_record
  local get_take_time = require("lib.limit.record").get_take_time

  local WINDOW_FORMAT = 0x03FA

  --- Returns the capacity, and an error if the rule is invalid.
  local function check_window(rule, now_ms)
    if not rule.from_ms and not rule.until_ms then
      return rule.limit
    elseif not rule.from_ms or not rule.until_ms or rule.align_ms then
      return rule.limit, "FROM and UNTIL go together, and without ALIGN"
    elseif rule.until_ms - rule.from_ms > 366 * 86400000 then
      return rule.limit, "UNTIL is over 366 days after FROM"
    elseif now_ms < rule.from_ms or now_ms >= rule.until_ms then
      return rule.limit, string.format("FROM and UNTIL do not enclose the time, which is %d", now_ms)
    end
    return rule.limit
  end

  --- Returns the end of a window whose first request comes at `time_ms`.
  local function get_window_end(rule, time_ms)
    if rule.until_ms then
      return math.max(time_ms + 1, rule.until_ms)
    end
    return time_ms + rule.period_ms - (time_ms - (rule.align_ms or time_ms)) % rule.period_ms
  end

  --- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
  local function decide_window(rule, record, now_ms, cost, is_take, adjust)
    local updated_at_ms, used, open_ms, left_ms, expires_at_ms = decode_record(WINDOW_FORMAT, record, rule, now_ms)
    if not updated_at_ms or record and #record > RECORD_SIZE then
      return nil
    end
    local time_ms = now_ms > updated_at_ms and now_ms or updated_at_ms
    local opened_at_ms, ends_at_ms = updated_at_ms - open_ms, updated_at_ms + left_ms
    local previous_end_ms = ends_at_ms
    if time_ms >= ends_at_ms or not expires_at_ms then
      used = time_ms < ends_at_ms and used or 0
      opened_at_ms = time_ms
      ends_at_ms = get_window_end(rule, time_ms)
    end

    local used_before = used
    if adjust then
      used, opened_at_ms, ends_at_ms = adjust(rule, time_ms, used, opened_at_ms, ends_at_ms, previous_end_ms)
    end
    local allowed = cost == 0 or used + cost <= rule.limit
    if allowed and is_take then
      used = used + cost
    end
    local wait_ms, reset_ms = allowed and 0 or ends_at_ms - now_ms, used > 0 and ends_at_ms - now_ms or 0
    if used == used_before and expires_at_ms then
      return allowed, rule.limit - used, wait_ms, reset_ms
    end
    open_ms = time_ms - opened_at_ms
    left_ms = ends_at_ms - time_ms
    local new_record, ttl =
      encode_record(WINDOW_FORMAT, rule, now_ms, reset_ms, expires_at_ms, time_ms, used, open_ms, left_ms)
    return allowed, rule.limit - used, wait_ms, reset_ms, new_record, ttl
  end

  --- Returns units that were taken in the current window.
  local function refund_window(rule, time_ms, used, opened_at_ms, ends_at_ms)
    local is_current = get_take_time(rule, time_ms) >= opened_at_ms
    return is_current and math.max(0, used - (rule.cost or 1)) or used, opened_at_ms, ends_at_ms
  end

  --- Charges units even past the limit, unless the window that they were used in has ended.
  local function charge_window(rule, time_ms, used, opened_at_ms, ends_at_ms, previous_end_ms)
    local at_ms, is_placed = get_take_time(rule, time_ms), rule.from_ms or rule.align_ms
    local starts_at_ms = rule.from_ms or is_placed and ends_at_ms - rule.period_ms or time_ms - rule.period_ms + 1
    if at_ms < math.min(starts_at_ms, opened_at_ms) or used == 0 and at_ms < previous_end_ms then
      return used, opened_at_ms, ends_at_ms
    elseif used == 0 then
      return rule.cost, at_ms, is_placed and ends_at_ms or at_ms + rule.period_ms
    end
    return add_units(used, rule.cost), opened_at_ms, ends_at_ms
  end

  return {
    WINDOW_FORMAT = WINDOW_FORMAT,
    get_window_end = get_window_end,
    check_window = check_window,
    decide_window = decide_window,
    refund_window = refund_window,
    charge_window = charge_window,
  }
end

loaders["lib.limit.items"] = function()
  -- Runs one algorithm over the keys of a call.

  local decode_record = require("lib.limit.record").decode_record

  --- TAKE, PEEK and REFUND: validates every item, then reads, decides and writes each in turn.
  local function decide_items(keys, call, read, write, check, decide, refund, partial)
    local get_time = require("lib.time").get_time
    local each, is_take, is_peek = call.each, call.operation == "TAKE", call.operation == "PEEK"
    local now_ms = partial and partial.now_ms or each and each.now_ms and 0 or get_time(call)
    local attempt_count, capacities = 0, each and {}
    for item = 1, each and #keys or 1 do
      if each then
        local select_item = require("lib.arguments").select_item
        select_item(call, item)
      end
      local capacity, err = call.limit, nil
      if check then
        capacity, err = check(call, call.now_ms or now_ms)
      end
      attempt_count = attempt_count + (call["repeat"] or 1) * (each and 1 or #keys)
      err = err or attempt_count > 10000 and "REPEAT asks for over 10000 decisions in all"
      if err or (call.cost or 1) > capacity then
        local reply_bad_argument = require("lib.errors").reply_bad_argument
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
          local reply_bad_state = require("lib.errors").reply_bad_state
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

  --- RESET
  local function reset_items(keys, call, read, format)
    local reply = {}
    for item, key in ipairs(keys) do
      local is_valid = decode_record(format, read(key, call), call, 0) ~= nil
      if is_valid then
        redis.call("UNLINK", key)
      elseif #keys == 1 then
        local reply_bad_state = require("lib.errors").reply_bad_state
        return reply_bad_state(key)
      end
      for field, value in ipairs({ is_valid and 1 or 0, is_valid and 0 or -1, 0, 0 }) do
        reply[item * 4 - 4 + field] = value
      end
    end
    return reply
  end

  return { decide_items = decide_items, reset_items = reset_items }
end

loaders["fixed_window.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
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
        if keyword == "ALIGN" and operation ~= "RESET" then return "align_ms", "integer", -9000000000000, 9000000000000, true end
        if keyword == "FROM" and operation ~= "RESET" then return "from_ms", "integer", 0, 9000000000000, true end
        if keyword == "UNTIL" and operation ~= "RESET" then return "until_ms", "integer", 1, 9000000000000, true end
        if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000, true end
        if keyword == "REPEAT" and operation == "TAKE" then return "repeat", "integer", 1, 1000, true end
        if keyword == "MOREKEYS" and (operation == "TAKE" or operation == "PEEK") then return "morekeys", "keys", 1, 1000 end
        if keyword == "AT" and operation == "REFUND" then return "at_ms", "integer", 0, 9000000000000, true end
        if keyword == "LIMIT" and operation ~= "RESET" then return "limit", "integer", 1, 1000000000000, true end
        if keyword == "PERIOD" and operation ~= "RESET" then return "period_ms", "integer", 1, 31622400000, true end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.fixed_window(KEYS, ARGV)
  local parse_arguments = require("fixed_window.arguments").parse_arguments
  local get_window_end = require("lib.limit.fixed_window").get_window_end
  local WINDOW_FORMAT = require("lib.limit.fixed_window").WINDOW_FORMAT
  local struct = require("lib.struct").struct
  local encode_record = require("lib.limit.record").encode_record
  local write_record = require("lib.limit.record").write_record
  local get_time = require("lib.time").get_time

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end

  -- The usual TAKE: one rule for all keys. The first key in an unusual state, and the keys after it, go to decide_items
  -- below, which also has every other operation and option.
  local limit, cost, partial = call.limit, call.cost or 1, nil
  local is_usual = call.operation == "TAKE" and not (call.each or call.from_ms or call.until_ms or call["repeat"])
  if is_usual and cost > 0 and cost <= limit then
    local now_ms, reply, length, pcall_redis = get_time(call), { 0, 0, 0, 0, nil }, 0, redis.pcall
    for item = 1, #KEYS do
      local key = KEYS[item]
      local record = pcall_redis("GET", key)
      -- The window had its first request `open_ms` before the last write, and ends `left_ms` after it.
      local format, updated_at_ms, used, open_ms, left_ms, lifetime_ms = WINDOW_FORMAT, 0, 0, 0, 0, 0
      if record and #record == 27 then
        format, updated_at_ms, used, open_ms, left_ms, lifetime_ms = struct.unpack("<I2I6I5I5I5I4", record)
      elseif record then
        break
      end
      if format ~= WINDOW_FORMAT or used > limit or updated_at_ms > now_ms then
        break
      end

      open_ms = open_ms + (now_ms - updated_at_ms)
      left_ms = left_ms - (now_ms - updated_at_ms)
      if left_ms <= 0 then
        used, open_ms, left_ms = 0, 0, get_window_end(call, now_ms) - now_ms
      end
      local allowed = used + cost <= limit
      if allowed then
        used = used + cost
        local new_record, ttl =
          encode_record(WINDOW_FORMAT, call, now_ms, left_ms, updated_at_ms + lifetime_ms, now_ms, used, open_ms, left_ms)
        if write_record(key, call, new_record, ttl) then
          break
        end
      end
      reply[length + 1] = allowed and 1 or 0
      reply[length + 2] = limit - used
      reply[length + 3] = allowed and 0 or left_ms
      reply[length + 4] = left_ms
      length = length + 4
    end
    if length == 4 * #KEYS then
      reply[length + 1] = call.withtime and now_ms or nil
      return reply
    end
    partial = { reply = reply, item_count = length / 4, now_ms = now_ms }
  end

  local read_string = require("lib.values").read_string
  local check_window = require("lib.limit.fixed_window").check_window
  local decide_window = require("lib.limit.fixed_window").decide_window
  local decide_items = require("lib.limit.items").decide_items

  if call.operation == "TAKE" or call.operation == "PEEK" then
    return decide_items(KEYS, call, read_string, write_record, check_window, decide_window, nil, partial)
  end

  if call.operation == "REFUND" then
    local refund_window = require("lib.limit.fixed_window").refund_window
    return decide_items(KEYS, call, read_string, write_record, check_window, decide_window, refund_window)
  end

  local reset_items = require("lib.limit.items").reset_items
  return reset_items(KEYS, call, read_string, WINDOW_FORMAT)
end

register("sluice_fixed_window_take", scripts.fixed_window, "TAKE", {})
register("sluice_fixed_window_peek", scripts.fixed_window, "PEEK", { "no-writes" })
register("sluice_fixed_window_refund", scripts.fixed_window, "REFUND", { "allow-oom" })
register("sluice_fixed_window_reset", scripts.fixed_window, "RESET", { "allow-oom" })
register("sluice_fixed_window", scripts.fixed_window, nil, {})

loaders["lib.limit.divide"] = function()
  --- Returns the quotient and remainder of (a × b + c) ÷ divisor, for integers from 0 to 2^48. They are exact although
  --- the product may exceed a double's 53 bits. Only a quotient above 2^53 is approximate.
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

  return { multiply_divide = multiply_divide }
end

loaders["lib.limit.history"] = function()
  -- What a token bucket's record is followed by, while refunds need more than its current state.

  local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
  local struct = require("lib.struct").struct

  -- The highest limit before the last change of limit, the time of that change, and until when it matters. Then the
  -- lowest `used` and its `progress` since the marks of open reservations were updated, and until when those matter.
  local HISTORY_LAYOUT, HISTORY_SIZE = "<I5I6I6I5I5I6", 33

  --- Brings the history behind a record up to date. Returns it ("" if it is not needed, nil if it is malformed), and
  --- how long it must be kept.
  local function update_history(record, time_ms, used, progress, old_limit, old_refill_ms)
    local peak_limit, changed_at_ms, peak_until_ms, min_used, min_progress, marks_until_ms = 0, 0, 0, 0, 0, 0
    if record and #record > RECORD_SIZE then
      if #record < RECORD_SIZE + HISTORY_SIZE then
        return nil
      end
      peak_limit, changed_at_ms, peak_until_ms, min_used, min_progress, marks_until_ms =
        struct.unpack(HISTORY_LAYOUT, record, RECORD_SIZE + 1)
    end
    if old_refill_ms then
      peak_limit = math.max(old_limit, peak_until_ms > time_ms and peak_limit or 0)
      changed_at_ms = time_ms
      peak_until_ms = math.max(peak_until_ms, time_ms + old_refill_ms)
    end
    if used < min_used or used == min_used and progress > min_progress then
      min_used = used
      min_progress = progress
    end
    local marks = min_used > 0 and marks_until_ms > time_ms and string.sub(record, RECORD_SIZE + HISTORY_SIZE + 1) or ""
    if marks == "" and peak_until_ms <= time_ms then
      return "", 0
    end
    local fields =
      struct.pack(HISTORY_LAYOUT, peak_limit, changed_at_ms, peak_until_ms, min_used, min_progress, marks_until_ms)
    return fields .. marks, peak_until_ms - time_ms
  end

  return { HISTORY_LAYOUT = HISTORY_LAYOUT, HISTORY_SIZE = HISTORY_SIZE, update_history = update_history }
end

loaders["lib.limit.bucket"] = function()
  -- The token bucket and the leaky bucket. The tokens that one lacks are the units queued in the other, where a request's
  -- turn comes when all before it have drained.

  local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
  local add_units = require("lib.limit.record").add_units
  local decode_record = require("lib.limit.record").decode_record
  local encode_record = require("lib.limit.record").encode_record
  local get_take_time = require("lib.limit.record").get_take_time
  local multiply_divide = require("lib.limit.divide").multiply_divide
  local read_string = require("lib.values").read_string
  local reply_bad_state = require("lib.errors").reply_bad_state
  local struct = require("lib.struct").struct

  local TOKEN_BUCKET_FORMAT, LEAKY_BUCKET_FORMAT = 0x01FA, 0x02FA

  --- Returns the capacity, and an error if the rule is invalid.
  local function check_bucket(rule)
    local limit = rule.limit
    local capacity = rule.is_leaky and (rule.queue or limit) + 1 or rule.burst or limit
    if capacity > limit and multiply_divide(capacity, rule.period_ms, limit - 1, limit) > 36525 * 86400000 then
      return capacity, string.format("a capacity of %d would take over 100 years to refill", capacity)
    end
    return capacity
  end

  --- Refills a bucket for `elapsed_ms`. It lacks `used` tokens, and `progress` ÷ period_ms of the next one is back.
  local function refill_tokens(used, progress, elapsed_ms, limit, period_ms)
    local refilled_tokens, new_progress = multiply_divide(elapsed_ms, limit, progress, period_ms)
    if refilled_tokens >= used then
      return 0, 0
    end
    return used - refilled_tokens, new_progress
  end

  --- Returns the time until `tokens` more are back: (tokens × period_ms - progress) ÷ limit, rounded up.
  local function get_refill_ms(tokens, progress, limit, period_ms)
    return (multiply_divide(tokens - 1, period_ms, period_ms - progress + limit - 1, limit))
  end

  --- Returns the wait for `tokens` under either kind of refill, plus `lag_ms`. It is at most 200 years.
  local function get_wait_ms(rule, limit, tokens, progress, lag_ms)
    if tokens <= 0 then
      return 0
    end
    local wait_ms = rule.refill == "INTERVAL" and math.ceil(tokens / limit) * rule.period_ms - progress
      or get_refill_ms(tokens, progress, limit, rule.period_ms)
    return wait_ms + lag_ms < 6324480000000 and wait_ms + lag_ms or 6324480000000
  end

  --- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
  --- The limit is stored because time passes at the rate that held then. Under INTERVAL, `progress` is the time since the
  --- last refill.
  local function decide_bucket(rule, record, now_ms, cost, is_take, adjust)
    local is_leaky, capacity, limit = rule.is_leaky, rule.capacity, rule.limit
    local format = is_leaky and LEAKY_BUCKET_FORMAT or TOKEN_BUCKET_FORMAT
    local updated_at_ms, used, progress, stored_limit, expires_at_ms = decode_record(format, record, rule, now_ms)
    if not updated_at_ms then
      return nil
    end
    local time_ms = now_ms > updated_at_ms and now_ms or updated_at_ms
    local lag_ms = time_ms - now_ms
    if rule.refill == "INTERVAL" then
      local refill_count, elapsed_ms = multiply_divide(time_ms - updated_at_ms, 1, progress, rule.period_ms)
      used = math.max(0, used - refill_count * stored_limit)
      progress = used > 0 and elapsed_ms or 0
    else
      used, progress = refill_tokens(used, progress, time_ms - updated_at_ms, stored_limit, rule.period_ms)
    end

    -- A refund is made under the rule of its take, which may have been replaced, so it keeps the stored limit.
    local new_limit = adjust and not is_take and used > 0 and stored_limit > 0 and stored_limit or limit
    local is_changed, history, history_ms = used > 0 and new_limit ~= stored_limit or not expires_at_ms, "", 0
    if record and (#record > RECORD_SIZE or is_changed and not is_leaky) then
      local update_history = require("lib.limit.history").update_history
      local old_refill_ms = new_limit ~= stored_limit and get_wait_ms(rule, math.max(1, stored_limit), used, progress, 0)
      history, history_ms = update_history(expires_at_ms and record, time_ms, used, progress, stored_limit, old_refill_ms)
      if not history then
        return nil
      end
      expires_at_ms = nil -- the record's size may change, so it is written whole
    end
    if adjust then
      used, progress, history = adjust(rule, time_ms, used, progress, history, updated_at_ms, new_limit)
      is_changed = true
    end

    local wait_ms = is_leaky and not adjust and get_wait_ms(rule, limit, used, progress, lag_ms) or 0
    local late_ms = is_leaky and rule.within_ms and wait_ms - rule.within_ms or 0
    local allowed = late_ms <= 0 and (cost == 0 or used + cost <= capacity)
    if not allowed then
      wait_ms = math.max(late_ms, get_wait_ms(rule, limit, used + cost - capacity, progress, lag_ms))
    elseif is_take and cost > 0 then
      used = used + cost
      is_changed = true
    end
    local reset_ms = get_wait_ms(rule, limit, used, progress, lag_ms)
    if not is_changed then
      return allowed, capacity - used, wait_ms, reset_ms
    end
    local needed_ms = new_limit == limit and reset_ms or get_wait_ms(rule, new_limit, used, progress, lag_ms)
    needed_ms = history_ms > needed_ms and history_ms or needed_ms
    local new_record, ttl =
      encode_record(format, rule, now_ms, needed_ms, expires_at_ms, time_ms, used, progress, new_limit)
    return allowed,
      capacity - used,
      wait_ms,
      reset_ms,
      history ~= "" and new_record and new_record .. history or new_record,
      ttl
  end

  --- Returns `tokens` and `fraction` ÷ period_ms of one more to the bucket.
  local function return_tokens(rule, used, progress, tokens, fraction)
    local carry = fraction > 0 and progress + fraction >= rule.period_ms and 1 or 0
    if used <= tokens + carry then
      return 0, 0
    end
    return used - tokens - carry, progress + fraction - carry * rule.period_ms
  end

  --- Returns the tokens that were refilled between two times at `limit`, and a fraction as `progress` has it.
  local function count_refilled(rule, limit, from_ms, to_ms, last_refill_ms)
    local period_ms = rule.period_ms
    if from_ms >= to_ms then
      return 0, 0
    elseif rule.refill == "INTERVAL" then
      return limit * (math.floor((to_ms - last_refill_ms) / period_ms) - math.floor(
        (from_ms - last_refill_ms) / period_ms
      )),
        0
    end
    return multiply_divide(to_ms - from_ms, limit, 0, period_ms)
  end

  --- The exact refund is at most the lowest `used` since the take. The record has no history of `used` between the take
  --- and the last write, so the refund is a lower bound: the units taken, less all that was refilled in that time.
  local function refund_bucket(rule, time_ms, used, progress, history, updated_at_ms, stored_limit)
    local at_ms, units, limit = get_take_time(rule, time_ms), rule.cost or 1, math.max(rule.limit, stored_limit)
    if history ~= "" then
      local peak_limit, changed_at_ms = struct.unpack("<I5I6", history)
      limit = at_ms <= changed_at_ms and math.max(limit, peak_limit) or limit
    end
    local refilled, fraction = count_refilled(rule, limit, at_ms, updated_at_ms, time_ms - progress)
    local proven = (rule.taken or units) - refilled
    if proven > units or proven > 0 and fraction == 0 then
      used, progress = return_tokens(rule, used, progress, math.min(units, proven), 0)
    elseif proven > 0 then
      used, progress = return_tokens(rule, used, progress, proven - 1, rule.period_ms - fraction)
    end
    return used, progress, history
  end

  --- Charges units even past the capacity, less what has been refilled since they were used.
  local function charge_bucket(rule, time_ms, used, progress, history)
    local refilled = count_refilled(rule, rule.limit, get_take_time(rule, time_ms), time_ms, time_ms - progress)
    return add_units(used, math.max(0, rule.cost - refilled)), progress, history
  end

  --- INSPECT: a bucket stores its limit, so it can be described without its rule.
  local function inspect_bucket(key, call, now_ms)
    local record = read_string(key, call)
    local _, _, _, limit =
      decode_record(call.is_leaky and LEAKY_BUCKET_FORMAT or TOKEN_BUCKET_FORMAT, record, call, now_ms)
    call.limit, call.capacity = math.max(1, limit or 1), 0
    local allowed, remaining, _, reset_ms = decide_bucket(call, record, now_ms, 0, false)
    return allowed and { 0 - remaining, remaining < 0 and limit or 0, reset_ms } or reply_bad_state(key)
  end

  return {
    TOKEN_BUCKET_FORMAT = TOKEN_BUCKET_FORMAT,
    LEAKY_BUCKET_FORMAT = LEAKY_BUCKET_FORMAT,
    refill_tokens = refill_tokens,
    get_refill_ms = get_refill_ms,
    check_bucket = check_bucket,
    decide_bucket = decide_bucket,
    return_tokens = return_tokens,
    refund_bucket = refund_bucket,
    charge_bucket = charge_bucket,
    inspect_bucket = inspect_bucket,
  }
end

loaders["leaky_bucket.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "TAKE" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
    local call = { operation = operation, items = nil, limit = nil, period_ms = nil, cost = nil, withtime = nil, withdebt = nil }
    if operation == "TAKE" or operation == "PEEK" then
      call.limit, err = parse_value(argv[2], err, "limit", "integer", 1, 1000000000000)
      call.period_ms, err = parse_value(argv[3], err, "period_ms", "integer", 1, 31622400000)
      index = 4
    elseif operation == "CANCEL" then
      call.limit, err = parse_value(argv[2], err, "limit", "integer", 1, 1000000000000)
      call.period_ms, err = parse_value(argv[3], err, "period_ms", "integer", 1, 31622400000)
      call.drained_ms, err = parse_value(argv[4], err, "drained_ms", "integer", 0, 9000000000000)
      index = 5
    elseif operation == "INSPECT" then
      call.period_ms, err = parse_value(argv[2], err, "period_ms", "integer", 1, 31622400000)
      index = 3
    elseif operation ~= "RESET" then
      err = "the operation must be TAKE|PEEK|RESET|CANCEL|INSPECT, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (item_count < 1 or item_count > ((operation == "CANCEL" or operation == "INSPECT") and 1 or 1000)) then
      err = string.format("%s takes the keys (subject), for at most %d item(s), and got %d key(s)", operation, ((operation == "CANCEL" or operation == "INSPECT") and 1 or 1000), #keys)
    end
    if argv[index] == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then call.withtime, index = true, index + 1 end
    if argv[index] == "WITHDEBT" and (operation == "TAKE" or operation == "PEEK") then call.withdebt, index = true, index + 1 end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword)
        if keyword == "COST" and operation ~= "RESET" and operation ~= "INSPECT" then return "cost", "integer", 0, 1000000000000, true end
        if keyword == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then return "withtime", "flag" end
        if keyword == "WITHDEBT" and (operation == "TAKE" or operation == "PEEK") then return "withdebt", "flag" end
        if keyword == "QUEUE" and operation ~= "RESET" and operation ~= "INSPECT" then return "queue", "integer", 0, 1000000000000, true end
        if keyword == "WITHIN" and (operation == "TAKE" or operation == "PEEK") then return "within_ms", "integer", 0, 9000000000000, true end
        if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000, true end
        if keyword == "REPEAT" and operation == "TAKE" then return "repeat", "integer", 1, 1000, true end
        if keyword == "MOREKEYS" and (operation == "TAKE" or operation == "PEEK") then return "morekeys", "keys", 1, 1000 end
        if keyword == "LIMIT" and operation ~= "RESET" and operation ~= "INSPECT" then return "limit", "integer", 1, 1000000000000, true end
        if keyword == "PERIOD" and operation ~= "RESET" then return "period_ms", "integer", 1, 31622400000, true end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.leaky_bucket(KEYS, ARGV)
  local parse_arguments = require("leaky_bucket.arguments").parse_arguments
  local check_bucket = require("lib.limit.bucket").check_bucket
  local decide_bucket = require("lib.limit.bucket").decide_bucket
  local read_string = require("lib.values").read_string
  local write_record = require("lib.limit.record").write_record
  local decide_items = require("lib.limit.items").decide_items

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  call.is_leaky = true
  if call.operation == "TAKE" or call.operation == "PEEK" then
    return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket)
  end

  local get_time = require("lib.time").get_time

  if call.operation == "CANCEL" then
    local return_tokens = require("lib.limit.bucket").return_tokens
    local now_ms, record = get_time(call), read_string(KEYS[1], call)
    call.capacity = check_bucket(call)
    local is_valid, remaining, _, reset_ms = decide_bucket(call, record, now_ms, 0, false)
    if is_valid and now_ms + reset_ms ~= call.drained_ms then
      return { 0, math.max(0, remaining), 0, reset_ms }
    end
    local function remove_request(rule, _time_ms, used, progress, history)
      used, progress = return_tokens(rule, used, progress, rule.cost or 1, 0)
      return used, progress, history
    end
    return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket, remove_request)
  end

  if call.operation == "INSPECT" then
    local inspect_bucket = require("lib.limit.bucket").inspect_bucket
    return inspect_bucket(KEYS[1], call, get_time(call))
  end

  local LEAKY_BUCKET_FORMAT = require("lib.limit.bucket").LEAKY_BUCKET_FORMAT
  local reset_items = require("lib.limit.items").reset_items
  return reset_items(KEYS, call, read_string, LEAKY_BUCKET_FORMAT)
end

register("sluice_leaky_bucket_take", scripts.leaky_bucket, "TAKE", {})
register("sluice_leaky_bucket_peek", scripts.leaky_bucket, "PEEK", { "no-writes" })
register("sluice_leaky_bucket_reset", scripts.leaky_bucket, "RESET", { "allow-oom" })
register("sluice_leaky_bucket_cancel", scripts.leaky_bucket, "CANCEL", { "allow-oom" })
register("sluice_leaky_bucket_inspect", scripts.leaky_bucket, "INSPECT", { "no-writes" })
register("sluice_leaky_bucket", scripts.leaky_bucket, nil, {})

loaders["lib.limit.marks"] = function()
  -- Exact refunds for a token bucket's reservations.
  --
  -- The exact refund is the lesser of the unused units and the reservation's level: the lowest `used` since its take, as
  -- earlier refunds have corrected it. A later reservation's level is never lower. So the bucket's history ends with a
  -- stack of marks, oldest first, each with a time, its level's increment over the mark before, and a count of open
  -- reservations. A reservation belongs to the newest mark that is no later than its take. Refilling lowers the stack
  -- from the top, and a refund from its own mark downward.
  --
  -- Levels count 1 ÷ scale of a unit. The scale is period_ms, which makes them exact, unless that would overflow.

  local HISTORY_LAYOUT = require("lib.limit.history").HISTORY_LAYOUT
  local HISTORY_SIZE = require("lib.limit.history").HISTORY_SIZE
  local add_units = require("lib.limit.record").add_units
  local return_tokens = require("lib.limit.bucket").return_tokens
  local struct = require("lib.struct").struct

  -- The top mark's level, the scale, and the longest KEEP of any reservation precede the marks.
  local STACK_LAYOUT, STACK_SIZE, MARK_LAYOUT, MARK_SIZE, MAX_MARKS = "<I7I5I5", 17, "<I6I7I4", 17, 1024


  local function convert_to_level(rule, scale, used, progress)
    local fraction = rule.refill == "INTERVAL" and 0 or scale > 1 and progress or progress > 0 and 1 or 0
    return math.max(0, math.min(used * scale - fraction, 2 ^ 52))
  end

  --- Lowers the level of the mark at `index`, and of all later ones, by up to `amount`. Returns by how much.
  local function lower_marks(stack, index, amount, closed_count)
    local marks, removed, open_count = stack.marks, 0, -closed_count
    local earlier, later = "", string.sub(marks, index * MARK_SIZE + 1)
    for offset = (index - 1) * MARK_SIZE, 0, -MARK_SIZE do
      local time_ms, increment, count = struct.unpack(MARK_LAYOUT, marks, offset + 1)
      local rest = increment - (amount - removed)
      open_count = open_count + count
      removed = rest > 0 and amount or removed + increment
      if rest > 0 then -- this mark stays above the one before, and takes the reservations of those that did not
        earlier = string.sub(marks, 1, offset)
        if open_count > 0 then
          earlier = earlier .. struct.pack(MARK_LAYOUT, time_ms, rest, open_count)
        elseif later ~= "" then
          time_ms, increment, count = struct.unpack(MARK_LAYOUT, later)
          later = struct.pack(MARK_LAYOUT, time_ms, increment + rest, count) .. string.sub(later, MARK_SIZE + 1)
        else
          stack.level = stack.level - rest
        end
        break
      end
    end
    stack.marks, stack.level = earlier .. later, stack.level - removed
    return removed
  end

  --- Reads the stack, and lowers it to the lowest `used` since it was written.
  local function decode_stack(rule, history)
    local size = #history - HISTORY_SIZE - STACK_SIZE
    if size <= 0 or size % MARK_SIZE ~= 0 then
      local is_exact = rule.refill ~= "INTERVAL" and rule.capacity * rule.period_ms <= 2 ^ 50
      return { marks = "", level = 0, scale = is_exact and rule.period_ms or 1, keep_ms = 0, until_ms = 0 }
    end
    local _, _, _, min_used, min_progress, until_ms = struct.unpack(HISTORY_LAYOUT, history)
    local level, scale, keep_ms = struct.unpack(STACK_LAYOUT, history, HISTORY_SIZE + 1)
    local stack = {
      marks = string.sub(history, -size),
      level = level,
      scale = math.max(1, scale),
      keep_ms = keep_ms,
      until_ms = until_ms,
    }
    local excess = level - convert_to_level(rule, stack.scale, min_used, min_progress)
    if excess > 0 then
      lower_marks(stack, size / MARK_SIZE, excess, 0)
    end
    return stack
  end

  local function encode_stack(stack, history, time_ms, used, progress)
    local peak_limit, changed_at_ms, peak_until_ms = 0, 0, 0
    if history ~= "" then
      peak_limit, changed_at_ms, peak_until_ms = struct.unpack(HISTORY_LAYOUT, history)
    end
    if stack.marks == "" and peak_until_ms <= time_ms then
      return ""
    end
    return struct.pack(HISTORY_LAYOUT, peak_limit, changed_at_ms, peak_until_ms, used, progress, stack.until_ms)
      .. (stack.marks == "" and "" or struct.pack(STACK_LAYOUT, math.max(0, stack.level), stack.scale, stack.keep_ms))
      .. stack.marks
  end

  --- Marks a reservation of rule.cost units, which is about to be taken, and sets rule.mark_time_ms.
  local function add_mark(rule, time_ms, used, progress, history)
    local stack = decode_stack(rule, history)
    rule.mark_time_ms, stack.keep_ms = time_ms, math.max(stack.keep_ms, rule.keep_ms)
    if stack.marks ~= "" and struct.unpack(MARK_LAYOUT, stack.marks) + stack.keep_ms <= time_ms then
      lower_marks(stack, 1, 0, 2 ^ 32) -- its reservations can no longer be settled
    end
    local marks, count = stack.marks, 1
    local increment = math.max(0, convert_to_level(rule, stack.scale, used + rule.cost, progress) - stack.level)
    local mark_time_ms, top_increment, top_count = -1, 0, 0
    if marks ~= "" then
      mark_time_ms, top_increment, top_count = struct.unpack(MARK_LAYOUT, marks, #marks - MARK_SIZE + 1)
    end
    if mark_time_ms == time_ms or #marks >= MAX_MARKS * MARK_SIZE then
      -- On a full stack the reservation shares an earlier mark, whose level is a lower bound for its own.
      increment = mark_time_ms == time_ms and increment or 0
      marks = string.sub(marks, 1, -MARK_SIZE - 1)
      count = top_count + 1
    else
      mark_time_ms = time_ms
      top_increment = 0
    end
    stack.marks = marks .. struct.pack(MARK_LAYOUT, mark_time_ms, top_increment + increment, count)
    stack.level, stack.until_ms = stack.level + increment, math.max(stack.until_ms, time_ms + rule.keep_ms)
    return used, progress, encode_stack(stack, history, time_ms, used + rule.cost, progress)
  end

  --- Ends a reservation of rule.taken units at rule.mark_time_ms, whose real cost was rule.settled.
  local function settle_mark(rule, time_ms, used, progress, history)
    local stack, unused = decode_stack(rule, history), rule.taken - rule.settled
    local low, high = 0, rule.mark_time_ms <= time_ms and #stack.marks / MARK_SIZE or 0
    while low < high do
      local middle = math.ceil((low + high) / 2)
      if struct.unpack(MARK_LAYOUT, stack.marks, (middle - 1) * MARK_SIZE + 1) <= rule.mark_time_ms then
        low = middle
      else
        high = middle - 1
      end
    end
    local removed = lower_marks(stack, low, math.max(0, math.min(unused * stack.scale, 2 ^ 52)), 1)
    local fraction = removed % stack.scale
    used, progress = return_tokens(rule, used, progress, (removed - fraction) / stack.scale, fraction)
    return add_units(used, math.max(0, -unused)), progress, encode_stack(stack, history, time_ms, used, progress)
  end

  return { add_mark = add_mark, settle_mark = settle_mark }
end

loaders["lib.limit.sliding_counter"] = function()
  -- The sliding counter. Its record has the current window's count as `used`, the previous window's count, and the time
  -- since the current window began.

  local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
  local add_units = require("lib.limit.record").add_units
  local decode_record = require("lib.limit.record").decode_record
  local encode_record = require("lib.limit.record").encode_record
  local get_take_time = require("lib.limit.record").get_take_time
  local multiply_divide = require("lib.limit.divide").multiply_divide

  local COUNTER_FORMAT = 0x05FA

  --- Returns the time from the start of the current window until the estimate is at most `max_used`.
  local function get_decay_ms(used, previous, max_used, period_ms)
    if used > max_used then
      return 2 * period_ms - multiply_divide(max_used, period_ms, period_ms - 1, used)
    elseif used + previous > max_used then
      return period_ms - multiply_divide(max_used - used, period_ms, period_ms - 1, previous)
    end
    return 0
  end

  --- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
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

  --- Returns units to the window that they were taken in.
  local function refund_counter(rule, time_ms, used, previous, starts_at_ms)
    local at_ms, units = get_take_time(rule, time_ms), rule.cost or 1
    if at_ms >= starts_at_ms then
      return math.max(0, used - units), previous
    end
    return used, at_ms >= starts_at_ms - rule.period_ms and math.max(0, previous - units) or previous
  end

  --- Charges units to the window that they were used in, even past the limit.
  local function charge_counter(rule, time_ms, used, previous, starts_at_ms)
    local at_ms = get_take_time(rule, time_ms)
    if at_ms >= starts_at_ms then
      return add_units(used, rule.cost), previous
    end
    return used, at_ms >= starts_at_ms - rule.period_ms and add_units(previous, rule.cost) or previous
  end

  return {
    COUNTER_FORMAT = COUNTER_FORMAT,
    decide_counter = decide_counter,
    refund_counter = refund_counter,
    charge_counter = charge_counter,
  }
end

loaders["lib.limit.sliding_log"] = function()
  -- The sliding log: a list whose element 0 is the record, followed by one entry per millisecond that admitted anything.
  -- The record has the newest entry's time, the running total of units, and the time between the oldest and newest entry.
  --
  -- An entry is a time, and the running total before it. So the units from any entry on are one subtraction away, and
  -- more units in the same millisecond need no new entry.

  local RECORD_SIZE = require("lib.limit.record").RECORD_SIZE
  local decode_record = require("lib.limit.record").decode_record
  local encode_record = require("lib.limit.record").encode_record
  local struct = require("lib.struct").struct

  local LOG_FORMAT, ENTRY_LAYOUT, ENTRY_SIZE, TOTAL_MODULUS = 0x04FA, "<I6I5", 11, 2 ^ 40

  -- A refund deep in the log cannot rewrite every entry before it. So the record may be followed by the position of entry
  -- 1 in its block, and then for each block of entries by the units that were refunded in later blocks.
  local BLOCK_SIZE, CORRECTION_LAYOUT, CORRECTION_SIZE = 256, "<I5", 5

  --- A log, and the changes that write_log makes to it.

  --- Returns the record of a log: false if the key is absent, and "" if it is not a list.
  local function read_log(key)
    local record = redis.pcall("LINDEX", key, "0")
    if record and record.err then
      return string.find(record.err, "WRONGTYPE", 1, true) and "" or redis.call("LINDEX", key, "0")
    end
    return record
  end

  --- Returns the units that were refunded after the block of the entry at `index`.
  local function get_correction(log, index)
    local block = math.floor((index - 1 + string.byte(log.corrections)) / BLOCK_SIZE)
    local position = 2 + block * CORRECTION_SIZE
    return block >= 0 and position < #log.corrections and struct.unpack(CORRECTION_LAYOUT, log.corrections, position) or 0
  end

  --- Returns an entry's time, and the units in it and all later entries. Past the end those are infinity and 0.
  local function read_entry(log, index)
    local entry = redis.call("LINDEX", log.key, string.format("%d", index))
    if not entry or #entry ~= ENTRY_SIZE then
      return math.huge, 0
    end
    local time_ms, total_before = struct.unpack(ENTRY_LAYOUT, entry)
    return time_ms,
      (log.total - total_before - (log.corrections == "" and 0 or get_correction(log, index))) % TOTAL_MODULUS
  end

  --- Finds the first entry that is later than `after_ms`, or that has at most `max_units` from it on. The search is
  --- exponential, because that entry is nearly always among the oldest.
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

  --- Adds units at `time_ms`, which is no earlier than the newest entry.
  local function append_units(log, units, time_ms)
    if log.used == 0 or time_ms > log.newest_ms then
      local correction = log.corrections == "" and 0 or get_correction(log, redis.call("LLEN", log.key))
      log.appended = { struct.pack(ENTRY_LAYOUT, time_ms, (log.total - correction) % TOTAL_MODULUS) }
      log.oldest_ms, log.newest_ms = log.used == 0 and time_ms or log.oldest_ms, time_ms
    end
    log.used, log.total, log.is_changed = log.used + units, (log.total + units) % TOTAL_MODULUS, true
  end

  --- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the log and TTL to write, if any.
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

  --- Makes the changes that decide_log noted. The first write is one that Redis refuses over maxmemory.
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

  return {
    LOG_FORMAT = LOG_FORMAT,
    ENTRY_LAYOUT = ENTRY_LAYOUT,
    ENTRY_SIZE = ENTRY_SIZE,
    TOTAL_MODULUS = TOTAL_MODULUS,
    BLOCK_SIZE = BLOCK_SIZE,
    CORRECTION_LAYOUT = CORRECTION_LAYOUT,
    CORRECTION_SIZE = CORRECTION_SIZE,
    read_log = read_log,
    get_correction = get_correction,
    read_entry = read_entry,
    find_entry = find_entry,
    append_units = append_units,
    decide_log = decide_log,
    write_log = write_log,
  }
end

loaders["lib.limit.log_adjust"] = function()
  -- Refunds and late charges on a sliding log.

  local BLOCK_SIZE = require("lib.limit.sliding_log").BLOCK_SIZE
  local CORRECTION_LAYOUT = require("lib.limit.sliding_log").CORRECTION_LAYOUT
  local CORRECTION_SIZE = require("lib.limit.sliding_log").CORRECTION_SIZE
  local ENTRY_LAYOUT = require("lib.limit.sliding_log").ENTRY_LAYOUT
  local ENTRY_SIZE = require("lib.limit.sliding_log").ENTRY_SIZE
  local TOTAL_MODULUS = require("lib.limit.sliding_log").TOTAL_MODULUS
  local add_units = require("lib.limit.record").add_units
  local append_units = require("lib.limit.sliding_log").append_units
  local find_entry = require("lib.limit.sliding_log").find_entry
  local get_correction = require("lib.limit.sliding_log").get_correction
  local get_take_time = require("lib.limit.record").get_take_time
  local read_entry = require("lib.limit.sliding_log").read_entry
  local struct = require("lib.struct").struct

  --- Returns the entries from index `first` to `last`, with `units` added to their running totals.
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

  --- Removes units from an entry far from the newest: rewrites its block up to it, and corrects the blocks before.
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

  --- Returns units of the entry at rule.at_ms, or without that the newest units. It rewrites BLOCK_SIZE entries at most.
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

  --- Charges units even past the limit, unless they have expired. They count from their time, or from the newest entry's.
  local function charge_log(rule, time_ms, log)
    local at_ms, units = get_take_time(rule, time_ms), add_units(log.used, rule.cost) - log.used
    if units > 0 and at_ms > time_ms - rule.period_ms then
      append_units(log, units, log.used > 0 and math.max(at_ms, log.newest_ms) or at_ms)
    end
  end

  return { refund_log = refund_log, charge_log = charge_log }
end

loaders["lib.limit.ban"] = function()
  -- An escalating ban. A violation is a refusal by the preceding rule, or a failure that the caller reports with CHARGE.

  local format_ttl = require("lib.time").format_ttl
  local struct = require("lib.struct").struct

  -- A format tag, the time of the write, the end of the last ban, and the number of bans. Then follows the time of each
  -- violation since that ban, oldest first.
  local BAN_LAYOUT, BAN_SIZE, BAN_FORMAT, VIOLATION_LAYOUT, VIOLATION_SIZE = "<I2I6I6I1", 15, 0x20FA, "<I6", 6

  local function check_ban(rule)
    rule.duration_ms = rule.duration_ms or rule.period_ms
    return 1000000000000,
      rule.limit > 1000 and "the limit of BAN is at most 1000"
        or rule.maxduration_ms and rule.maxduration_ms < rule.duration_ms and "MAXDURATION must be at least DURATION"
        or nil
  end

  --- Refuses while the subject is banned. `adjust` returns how many violations to count; none count during a ban.
  local function decide_ban(rule, record, now_ms, _cost, _is_take, adjust)
    local format, updated_at_ms, banned_until_ms, ban_count = BAN_FORMAT, 0, 0, 0
    if record and (#record < BAN_SIZE or (#record - BAN_SIZE) % VIOLATION_SIZE ~= 0) then
      return nil
    elseif record then
      format, updated_at_ms, banned_until_ms, ban_count = struct.unpack(BAN_LAYOUT, record)
    end
    if format ~= BAN_FORMAT then
      return nil
    end
    local violations = record and string.sub(record, BAN_SIZE + 1) or ""
    local has_clock_stepped_back = updated_at_ms > now_ms + 60000 and not rule.now_ms
    if has_clock_stepped_back then
      banned_until_ms = math.max(0, banned_until_ms - updated_at_ms + now_ms)
      violations = ""
    end

    local max_duration_ms = rule.maxduration_ms or rule.duration_ms
    local history_ms = math.max(max_duration_ms, rule.period_ms)
    local new_count = adjust and banned_until_ms <= now_ms and adjust(rule) or 0
    if new_count > 0 then
      local start = 1
      while start <= #violations and struct.unpack(VIOLATION_LAYOUT, violations, start) <= now_ms - rule.period_ms do
        start = start + VIOLATION_SIZE
      end
      violations = string.sub(violations, start)
      if #violations / VIOLATION_SIZE + new_count < rule.limit then
        violations = violations .. string.rep(struct.pack(VIOLATION_LAYOUT, now_ms), new_count)
      else
        ban_count = now_ms < banned_until_ms + history_ms and math.min(ban_count + 1, 64) or 1
        banned_until_ms = now_ms + math.min(rule.duration_ms * 2 ^ (ban_count - 1), max_duration_ms)
        violations = ""
      end
    end

    local wait_ms, new_record, ttl = math.max(0, banned_until_ms - now_ms), nil, nil
    if new_count > 0 or has_clock_stepped_back then
      new_record = struct.pack(BAN_LAYOUT, BAN_FORMAT, now_ms, banned_until_ms, ban_count) .. violations
      ttl = format_ttl(rule, math.max(rule.period_ms, ban_count > 0 and banned_until_ms + history_ms - now_ms or 0))
    end
    return wait_ms == 0, wait_ms == 0 and rule.capacity or 0, wait_ms, wait_ms, new_record, ttl
  end

  local function charge_ban(rule)
    return rule.cost
  end

  return { check_ban = check_ban, decide_ban = decide_ban, charge_ban = charge_ban }
end

loaders["lib.limit.in_flight"] = function()
  -- The in-flight limit: a sorted set with one member per request, whose score is the time at which its lease expires.

  local format_ttl = require("lib.time").format_ttl

  -- Every member starts with this, which tells the set from any other.
  local SLOT_TAG = "\250\8"


  --- Returns the member that expires first and its score, in a table that is empty if the key is absent. Returns "" if
  --- the key has another type or format.
  local function read_slots(key)
    local first = redis.pcall("ZRANGE", key, "0", "0", "WITHSCORES")
    if first.err then
      return string.find(first.err, "WRONGTYPE", 1, true) and "" or redis.call("ZRANGE", key, "0", "0", "WITHSCORES")
    end
    return first[1] and string.sub(first[1], 1, #SLOT_TAG) ~= SLOT_TAG and "" or first
  end

  --- Decides one request. Nobody knows when a slot will be released, so a refusal names a wait of at most a second.
  local function decide_slots(rule, first, now_ms, cost, is_take, adjust, key)
    if first == "" then
      return nil
    end
    local used = first and first[1] and redis.call("ZCOUNT", key, string.format("(%d", now_ms), "+inf") or 0
    local allowed, change = cost == 0 or used < rule.limit, nil
    if adjust then
      local expires_at_ms = used > 0 and tonumber(redis.call("ZSCORE", key, SLOT_TAG .. rule.holder) or "0")
      allowed = expires_at_ms and expires_at_ms > now_ms
      if allowed then
        change = { member = SLOT_TAG .. rule.holder, now_ms = now_ms }
        used = adjust(rule, change, used)
      end
    elseif allowed and is_take and cost > 0 then
      local has_expired_slots = first[1] ~= nil and tonumber(first[2]) <= now_ms
      change = {
        member = SLOT_TAG .. rule.holder,
        expires_at_ms = now_ms + rule.period_ms,
        has_expired_slots = has_expired_slots,
        now_ms = now_ms,
      }
      used = used + 1
    end
    local wait_ms = (allowed or adjust) and 0 or math.min(1000, rule.period_ms)
    return allowed,
      rule.limit - used,
      wait_ms,
      used > 0 and rule.period_ms or 0,
      change,
      change and format_ttl(rule, 2 * rule.period_ms)
  end

  local function release_slot(_rule, _change, used)
    return used - 1
  end

  local function renew_slot(rule, change, used)
    change.expires_at_ms, change.is_renewal = change.now_ms + rule.period_ms, true
    return used
  end

  local function write_slots(key, _call, change, ttl)
    if not change.expires_at_ms then
      redis.call("ZREM", key, change.member)
      return
    end
    if change.is_renewal then
      redis.call("PEXPIRE", key, ttl) -- first, so that the ZADD passes over maxmemory too
    end
    redis.call("ZADD", key, string.format("%d", change.expires_at_ms), change.member)
    if change.has_expired_slots then
      redis.call("ZREMRANGEBYSCORE", key, "-inf", string.format("%d", change.now_ms))
    end
    if not change.is_renewal then
      redis.call("PEXPIRE", key, ttl)
    end
  end

  return {
    read_slots = read_slots,
    decide_slots = decide_slots,
    release_slot = release_slot,
    renew_slot = renew_slot,
    write_slots = write_slots,
  }
end

loaders["lib.limit.rules"] = function()
  -- Validates the RULE clauses of multi_limit, and binds each to the functions of its algorithm.

  local read_string = require("lib.values").read_string
  local select_item = require("lib.arguments").select_item
  local write_record = require("lib.limit.record").write_record



  --- Returns the functions of a rule's algorithm. Those that only adjust usage are defined if `is_adjusting` is set.
  local function load_algorithm(name, is_adjusting)
    if name == "TOKEN_BUCKET" or name == "LEAKY_BUCKET" then
      local check_bucket = require("lib.limit.bucket").check_bucket
      local decide_bucket = require("lib.limit.bucket").decide_bucket
      local methods = { read = read_string, write = write_record, decide = decide_bucket, check = check_bucket }
      if is_adjusting then
        local charge_bucket = require("lib.limit.bucket").charge_bucket
        local refund_bucket = require("lib.limit.bucket").refund_bucket
        methods.charge = charge_bucket
        if name == "TOKEN_BUCKET" then
          local add_mark = require("lib.limit.marks").add_mark
          local settle_mark = require("lib.limit.marks").settle_mark
          methods.refund, methods.reserve, methods.settle = refund_bucket, add_mark, settle_mark
        end
      end
      return methods
    elseif name == "FIXED_WINDOW" then
      local check_window = require("lib.limit.fixed_window").check_window
      local decide_window = require("lib.limit.fixed_window").decide_window
      local methods = { read = read_string, write = write_record, decide = decide_window, check = check_window }
      if is_adjusting then
        local charge_window = require("lib.limit.fixed_window").charge_window
        local refund_window = require("lib.limit.fixed_window").refund_window
        methods.charge, methods.refund = charge_window, refund_window
      end
      return methods
    elseif name == "SLIDING_COUNTER" then
      local decide_counter = require("lib.limit.sliding_counter").decide_counter
      local charge_counter = require("lib.limit.sliding_counter").charge_counter
      local refund_counter = require("lib.limit.sliding_counter").refund_counter
      return {
        read = read_string,
        write = write_record,
        decide = decide_counter,
        charge = charge_counter,
        refund = refund_counter,
      }
    elseif name == "SLIDING_LOG" then
      local decide_log = require("lib.limit.sliding_log").decide_log
      local read_log = require("lib.limit.sliding_log").read_log
      local write_log = require("lib.limit.sliding_log").write_log
      local methods = { read = read_log, write = write_log, decide = decide_log }
      if is_adjusting then
        local charge_log = require("lib.limit.log_adjust").charge_log
        local refund_log = require("lib.limit.log_adjust").refund_log
        methods.charge, methods.refund = charge_log, refund_log
      end
      return methods
    elseif name == "BAN" then
      local charge_ban = require("lib.limit.ban").charge_ban
      local check_ban = require("lib.limit.ban").check_ban
      local decide_ban = require("lib.limit.ban").decide_ban
      return { read = read_string, write = write_record, decide = decide_ban, check = check_ban, charge = charge_ban }
    end
    local decide_slots = require("lib.limit.in_flight").decide_slots
    local read_slots = require("lib.limit.in_flight").read_slots
    local release_slot = require("lib.limit.in_flight").release_slot
    local renew_slot = require("lib.limit.in_flight").renew_slot
    local write_slots = require("lib.limit.in_flight").write_slots
    return { read = read_slots, write = write_slots, decide = decide_slots, release = release_slot, renew = renew_slot }
  end

  --- Gives a rule the arguments and capacity of one set. Returns an error if they are invalid.
  local function prepare_rule(rule, call, item, now_ms)
    if rule.each then
      select_item(rule, item)
    end
    local name, operation, capacity, err = rule.algorithm, call.operation, rule.limit, nil
    if rule.methods.check then
      capacity, err = rule.methods.check(rule, now_ms)
    end
    rule.capacity, rule.cost = capacity, rule.cost or 1
    if (rule.burst or rule.refill) and name ~= "TOKEN_BUCKET" then
      return "BURST and REFILL are for TOKEN_BUCKET"
    elseif (rule.queue or rule.within_ms) and name ~= "LEAKY_BUCKET" then
      return "QUEUE and WITHIN are for LEAKY_BUCKET"
    elseif (rule.align_ms or rule.from_ms or rule.until_ms) and name ~= "FIXED_WINDOW" then
      return "ALIGN, FROM and UNTIL are for FIXED_WINDOW"
    elseif (rule.duration_ms or rule.maxduration_ms) and name ~= "BAN" then
      return "DURATION and MAXDURATION are for BAN"
    elseif name == "BAN" and operation == "SETTLE" then
      return "SETTLE takes no BAN"
    elseif name == "IN_FLIGHT" then
      local has_holder = call.holder or call.each and call.each.holder or operation == "PEEK" or operation == "SETUSED"
      return operation == "SETUSED" and rule.cost > 0 and "SETUSED can only set IN_FLIGHT to 0"
        or rule.limit > 1000000 and "the limit of IN_FLIGHT is at most 1000000"
        or operation ~= "SETTLE" and operation ~= "CHARGE" and rule.cost > 1 and "the cost of IN_FLIGHT is 0 or 1"
        or not has_holder and operation ~= "CHARGE" and "IN_FLIGHT needs HOLDER"
    elseif operation == "RELEASE" or operation == "RENEW" then
      return operation .. " is for IN_FLIGHT"
    end
    local must_fit = operation == "TAKE" and not call.overdraw or operation == "PEEK" or operation == "RESERVE"
    return err
      or must_fit and rule.cost > capacity and string.format("cost %d is above the capacity of %d", rule.cost, capacity)
  end

  --- Binds the call's rules to their algorithms. Returns an error if a rule or key of any set is invalid.
  local function prepare_rules(keys, width, call, now_ms)
    local is_adjusting, previous = call.operation ~= "TAKE" and call.operation ~= "PEEK" or call.overdraw, nil
    local ban_count = 0
    for index, rule in ipairs(call.rule) do
      ban_count = rule.algorithm == "BAN" and ban_count + 1 or ban_count
      if index - ban_count > 16 or ban_count > 16 then
        return call.operation .. " needs 1 to 16 RULE clauses, besides up to 16 with BAN"
      end
      rule.methods = previous and previous.algorithm == rule.algorithm and previous.methods
        or load_algorithm(rule.algorithm, is_adjusting)
      rule.now_ms, rule.is_leaky = call.now_ms, rule.algorithm == "LEAKY_BUCKET" or nil
      for item = 1, rule.each and call.items or 1 do
        local err = prepare_rule(rule, call, item, now_ms)
        if err then
          return "rule " .. index .. ": " .. err
        end
      end
      previous = rule
    end
    for index = 1, #keys do
      for other = index - (index - 1) % width, index - 1 do
        if keys[other] == keys[index] then
          return "a key stands twice in one set"
        end
      end
    end
  end

  return { prepare_rules = prepare_rules }
end

loaders["lib.limit.sets"] = function()
  -- Decides the sets of a multi_limit call. The rules of a set are all decided first, and only then written.

  local reply_bad_state = require("lib.errors").reply_bad_state
  local select_item = require("lib.arguments").select_item


  --- Decides a set whose records have been read. Returns nil and a key's number if that key has an unexpected format.
  --- allowed: boolean?, refused_by: integer, wait_ms: integer

  --- Decides one rule, and keeps the result in it. Returns whether it passes (nil for a bad record), and its wait.
  local function decide_rule(rule, now_ms, cost, is_take, adjust)
    local allowed, remaining, wait_ms, reset_ms, new_record, ttl =
      rule.methods.decide(rule, rule.record, now_ms, cost, is_take, adjust, rule.key)
    rule.remaining, rule.wait_ms, rule.reset_ms, rule.new_record, rule.ttl =
      remaining, allowed and 0 or wait_ms, reset_ms, new_record, ttl
    return allowed, wait_ms
  end

  --- TAKE and PEEK, and the decision of RESERVE.
  local function take_set(rules, call, now_ms, reservation_key)
    local is_take, refused_by, wait_ms, delay_ms = call.operation ~= "PEEK", 0, 0, 0
    for index = 1, #rules do
      local rule = rules[index]
      local reserve = reservation_key and rule.cost > 0 and rule.methods.reserve
      local allowed, rule_wait_ms = decide_rule(rule, now_ms, rule.cost, is_take, reserve)
      if allowed == nil then
        return nil, index
      elseif allowed then
        delay_ms = rule_wait_ms > delay_ms and rule_wait_ms or delay_ms
      elseif refused_by == 0 or rule_wait_ms > wait_ms then
        refused_by = index
        wait_ms = rule_wait_ms
      end
    end
    if refused_by == 0 then
      return true, 0, delay_ms
    end
    for index = 1, is_take and #rules or 0 do
      local rule = rules[index]
      if rule.wait_ms == 0 or reservation_key then -- nothing is taken after all
        decide_rule(rule, now_ms, rule.cost, false)
      end
      if rule.algorithm == "BAN" and index > 1 and rules[index - 1].wait_ms > 0 then -- the refusal is a violation
        decide_rule(rule, now_ms, 0, false, rule.methods.charge)
        if rule.wait_ms > wait_ms then
          refused_by = index
          wait_ms = rule.wait_ms
        end
      end
    end
    return false, refused_by, wait_ms
  end

  --- Runs an operation on each set of `width` keys.
  local function decide_sets(keys, width, call, now_ms, operate)
    local rules, reply, length = call.rule, { 0, 0, 0, 0, 0, nil, nil, nil }, 0
    local detail, withdebt, is_peek = call.detail, call.withdebt, call.operation == "PEEK"
    for item = 1, #keys / width do
      if call.each then
        select_item(call, item)
      end
      for index = 1, #rules do
        local rule, key = rules[index], keys[(item - 1) * width + index]
        if rule.each then
          select_item(rule, item)
          rule.capacity = rule.methods.check and rule.methods.check(rule, now_ms) or rule.limit
        end
        rule.key, rule.record, rule.holder = key, rule.methods.read(key, call), call.holder
      end
      local allowed, refused_by, wait_ms = operate(rules, call, now_ms, width > #rules and keys[item * width])
      if allowed == nil and #keys == width then
        return reply_bad_state(keys[refused_by])
      end

      local start, min_remaining, max_reset_ms = length, allowed == nil and -1 or math.huge, 0
      for index = start + 1, start + 5 do -- in order, so that the table stays an array
        reply[index] = 0
      end
      length = start + 5
      for index = 1, #rules do
        local rule, remaining, rule_wait_ms, reset_ms = rules[index], 0, 0, 0
        if allowed ~= nil then
          if rule.new_record ~= nil and not is_peek then
            rule.methods.write(rule.key, call, rule.new_record, rule.ttl)
          end
          remaining, rule_wait_ms, reset_ms =
            (rule.remaining > 0 or withdebt) and rule.remaining or 0, rule.wait_ms, rule.reset_ms
          min_remaining = remaining < min_remaining and remaining or min_remaining
          max_reset_ms = reset_ms > max_reset_ms and reset_ms or max_reset_ms
        end
        if detail then
          reply[length + 1] = remaining
          reply[length + 2] = rule_wait_ms
          reply[length + 3] = reset_ms
          length = length + 3
        end
      end
      reply[start + 1], reply[start + 2], reply[start + 3] = allowed and 1 or 0, min_remaining, wait_ms or 0
      reply[start + 4], reply[start + 5] = max_reset_ms, refused_by
      if allowed == false and wait_ms == 0 and min_remaining < 0 then
        reply[start + 2] = 0 -- or it would read as the reply for a bad key
      end
    end
    reply[length + 1] = call.withtime and now_ms or nil
    return reply
  end

  --- Reads each rule's state without changing it. Returns the number of a rule whose record is bad, if any.
  local function inspect_rules(rules, now_ms)
    for index = 1, #rules do
      if decide_rule(rules[index], now_ms, 0, false) == nil then
        return index
      end
      rules[index].wait_ms, rules[index].new_record = 0, nil
    end
  end

  return {
    decide_rule = decide_rule,
    take_set = take_set,
    decide_sets = decide_sets,
    inspect_rules = inspect_rules,
  }
end

loaders["lib.limit.reservation"] = function()
  -- A charge that is corrected afterwards. Its key holds a tag, a digest of the keys that were charged, the time of the
  -- take, how long it can be settled, and each rule's cost.

  local decide_rule = require("lib.limit.sets").decide_rule
  local format_ttl = require("lib.time").format_ttl
  local inspect_rules = require("lib.limit.sets").inspect_rules
  local read_string = require("lib.values").read_string
  local struct = require("lib.struct").struct
  local take_set = require("lib.limit.sets").take_set

  -- Under the tag of format version 1, token buckets have no mark for the reservation.
  local RESERVATION_TAG, UNMARKED_TAG, DIGEST_END = "\250\7", "\250\6", 18
  local TIMES_LAYOUT, COSTS_START = "<I6I5", 30
  -- A cost and the time of its mark, which is later than the take's if the clock had stepped back; or only a cost.
  local MARKED_COST_LAYOUT, MARKED_COST_SIZE, COST_LAYOUT, COST_SIZE = "<I5I6", 11, "<I5", 5

  --- Returns the digest of a set's keys, and its reservation: false unless that is open, and nil if its key is bad.
  local function read_reservation(rules, call, now_ms, key)
    local names, rule_count = key, 0
    for index = #rules, 1, -1 do
      if rules[index].algorithm ~= "BAN" then -- a ban has nothing to settle
        names = rules[index].key .. "\0" .. names
        rule_count = rule_count + 1
      end
    end
    local digest, reservation = string.sub(redis.sha1hex(names), 1, DIGEST_END - #RESERVATION_TAG), read_string(key, call)
    if not reservation then
      return digest, false
    end
    local cost_size = (#reservation - COSTS_START + 1) / rule_count
    local tag = cost_size == MARKED_COST_SIZE and RESERVATION_TAG or cost_size == COST_SIZE and UNMARKED_TAG
    if not tag or string.sub(reservation, 1, DIGEST_END) ~= tag .. digest then
      return digest, nil
    end
    local taken_at_ms, keep_ms = struct.unpack(TIMES_LAYOUT, reservation, DIGEST_END + 1)
    return digest, now_ms < taken_at_ms + keep_ms and reservation, taken_at_ms
  end

  --- RESERVE
  local function reserve_set(rules, call, now_ms, key)
    local keep_ms, digest, reservation = call.keep_ms or 86400000, read_reservation(rules, call, now_ms, key)
    if reservation ~= false then
      local bad_index = inspect_rules(rules, now_ms) or not reservation and #rules + 1
      return not bad_index or nil, bad_index or 0, 0
    end
    for index = 1, #rules do
      rules[index].keep_ms = keep_ms
    end
    local allowed, refused_by, wait_ms = take_set(rules, call, now_ms, key)
    if allowed then
      reservation = RESERVATION_TAG .. digest .. struct.pack(TIMES_LAYOUT, now_ms, keep_ms)
      for index = 1, #rules do
        local rule = rules[index]
        if rule.algorithm ~= "BAN" then
          reservation = reservation .. struct.pack(MARKED_COST_LAYOUT, rule.cost, rule.mark_time_ms or 0)
        end
      end
      redis.call("SET", key, reservation, "PX", format_ttl(call, keep_ms))
    end
    return allowed, refused_by, wait_ms
  end

  --- SETTLE
  local function settle_set(rules, call, now_ms, key)
    local _, reservation, taken_at_ms = read_reservation(rules, call, now_ms, key)
    if not reservation then
      local bad_index = inspect_rules(rules, now_ms) or reservation == nil and #rules + 1
      if bad_index then
        return nil, bad_index
      end
      return false, 0, 0
    end
    local is_marked = string.sub(reservation, 1, #RESERVATION_TAG) == RESERVATION_TAG
    for index = 1, #rules do
      local rule, position = rules[index], COSTS_START + (is_marked and MARKED_COST_SIZE or COST_SIZE) * (index - 1)
      local taken, mark_time_ms = struct.unpack(is_marked and MARKED_COST_LAYOUT or COST_LAYOUT, reservation, position)
      local methods, settled = rule.methods, rule.cost
      local adjust = methods.release
        or taken > 0 and is_marked and methods.settle
        or settled > taken and methods.charge
        or settled < taken and methods.refund
      rule.taken, rule.mark_time_ms, rule.settled = taken, mark_time_ms, settled
      rule.cost, rule.at_ms = math.abs(settled - taken), settled < taken and taken_at_ms or nil
      local allowed = decide_rule(rule, now_ms, 0, false, adjust)
      rule.cost, rule.wait_ms = settled, 0
      if allowed == nil then
        return nil, index
      end
    end
    redis.call("UNLINK", key) -- before the rules are written, so that those writes pass over maxmemory too
    return true, 0, 0
  end

  return { reserve_set = reserve_set, settle_set = settle_set }
end

loaders["lib.limit.charges"] = function()
  -- The operations of multi_limit that change usage without asking whether it fits.

  local decide_rule = require("lib.limit.sets").decide_rule
  local inspect_rules = require("lib.limit.sets").inspect_rules
  local take_set = require("lib.limit.sets").take_set

  --- CHARGE and SETUSED
  local function charge_set(rules, call, now_ms)
    local bad_index = inspect_rules(rules, now_ms)
    if bad_index then
      return nil, bad_index
    end
    for _, rule in ipairs(rules) do
      local cost = rule.cost
      rule.cost, rule.at_ms =
        call.clamp and math.max(0, math.min(cost, rule.remaining)) or cost,
        call.age_ms and math.max(0, now_ms - call.age_ms)
      rule.record = call.operation == "CHARGE" and rule.record
      decide_rule(rule, now_ms, 0, true, rule.methods.charge)
      rule.cost, rule.wait_ms = cost, 0
      if call.operation == "SETUSED" and cost == 0 then
        redis.call("UNLINK", rule.key)
      end
    end
    return true, 0, 0
  end

  --- TAKE with OVERDRAW
  local function overdraw_set(rules, call, now_ms)
    local allowed, refused_by, wait_ms = take_set(rules, call, now_ms)
    if allowed ~= false then
      return allowed, refused_by, wait_ms
    end
    wait_ms = 0
    for index, rule in ipairs(rules) do
      if rule.wait_ms > 0 and rule.methods.charge then
        decide_rule(rule, now_ms, 0, true, rule.methods.charge)
        if rule.new_record ~= nil then
          rule.methods.write(rule.key, call, rule.new_record, rule.ttl)
        end
        rule.record = rule.methods.read(rule.key, call)
        decide_rule(rule, now_ms, math.min(rule.cost, rule.capacity), false)
      end
      if rule.wait_ms > wait_ms then
        refused_by = index
        wait_ms = rule.wait_ms
      end
    end
    return false, refused_by, wait_ms
  end

  --- RELEASE and RENEW
  local function update_slots(rules, call, now_ms)
    local is_held = true
    for index, rule in ipairs(rules) do
      local allowed =
        decide_rule(rule, now_ms, 0, false, call.operation == "RENEW" and rule.methods.renew or rule.methods.release)
      if allowed == nil then
        return nil, index
      end
      is_held = is_held and allowed
    end
    return is_held, 0, 0
  end

  return { charge_set = charge_set, overdraw_set = overdraw_set, update_slots = update_slots }
end

loaders["multi_limit.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "TAKE" and argv[1] or string.upper(argv[1] or ""), 2, 1, nil
    local call = { operation = operation, items = nil, rule = nil, detail = nil, withdebt = nil, now_ms = nil, withtime = nil }
    if operation ~= "TAKE" and operation ~= "PEEK" and operation ~= "RESERVE" and operation ~= "SETTLE" and operation ~= "CHARGE" and operation ~= "SETUSED" and operation ~= "RENEW" and operation ~= "RELEASE" then
      err = "the operation must be TAKE|PEEK|RESERVE|SETTLE|CHARGE|SETUSED|RENEW|RELEASE, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (#keys < 1) then
      err = string.format("%s takes the keys (state..., reservation), for at most %d item(s), and got %d key(s)", operation, 1000, #keys)
    end
    if argv[index] == "DETAIL" then call.detail, index = true, index + 1 end
    if argv[index] == "WITHDEBT" then call.withdebt, index = true, index + 1 end
    if argv[index] == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then call.withtime, index = true, index + 1 end
    if argv[index] == "OVERDRAW" and operation == "TAKE" then call.overdraw, index = true, index + 1 end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword, context)
        if keyword == "COST" and context == "RULE" then return "cost", "integer", 0, 1000000000000, true end
        if keyword == "BURST" and context == "RULE" then return "burst", "integer", 1, 1000000000000, true end
        if keyword == "REFILL" and context == "RULE" then return "refill", "choice", "CONTINUOUS|INTERVAL", nil end
        if keyword == "QUEUE" and context == "RULE" then return "queue", "integer", 0, 1000000000000, true end
        if keyword == "WITHIN" and context == "RULE" then return "within_ms", "integer", 0, 9000000000000, true end
        if keyword == "ALIGN" and context == "RULE" then return "align_ms", "integer", -9000000000000, 9000000000000, true end
        if keyword == "FROM" and context == "RULE" then return "from_ms", "integer", 0, 9000000000000, true end
        if keyword == "UNTIL" and context == "RULE" then return "until_ms", "integer", 1, 9000000000000, true end
        if keyword == "DURATION" and context == "RULE" then return "duration_ms", "integer", 1, 31622400000 end
        if keyword == "MAXDURATION" and context == "RULE" then return "maxduration_ms", "integer", 1, 31622400000 end
        if keyword == "ITEMS" and context ~= "RULE" then return "items", "integer", 1, 1000 end
        if keyword == "DETAIL" and context ~= "RULE" then return "detail", "flag" end
        if keyword == "WITHDEBT" and context ~= "RULE" then return "withdebt", "flag" end
        if keyword == "NOW" and context ~= "RULE" then return "now_ms", "integer", 0, 9000000000000 end
        if keyword == "WITHTIME" and (context == "TAKE" or context == "PEEK") then return "withtime", "flag" end
        if keyword == "HOLDER" and context ~= "PEEK" and context ~= "CHARGE" and context ~= "SETUSED" and context ~= "RULE" then return "holder", "text", 1, 60, true end
        if keyword == "OVERDRAW" and context == "TAKE" then return "overdraw", "flag" end
        if keyword == "KEEP" and context == "RESERVE" then return "keep_ms", "integer", 1, 31622400000 end
        if keyword == "AGE" and context == "CHARGE" then return "age_ms", "integer", 0, 9000000000000, true end
        if keyword == "CLAMP" and context == "CHARGE" then return "clamp", "flag" end
        if keyword == "LIMIT" and context == "RULE" then return "limit", "integer", 1, 1000000000000, true end
        if keyword == "PERIOD" and context == "RULE" then return "period_ms", "integer", 1, 31622400000, true end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      while not err and string.upper(argv[index] or "") == "RULE" do
        local clause = { operation = "RULE", algorithm = nil, limit = nil, period_ms = nil, cost = nil, burst = nil, refill = nil }
        call.rule = call.rule or {}
        call.rule[#call.rule + 1] = clause
        clause.algorithm, err = parse_value(argv[index + 1], err, "algorithm", "choice", "TOKEN_BUCKET|LEAKY_BUCKET|FIXED_WINDOW|SLIDING_LOG|SLIDING_COUNTER|IN_FLIGHT|BAN", nil)
        clause.limit, err = parse_value(argv[index + 2], err, "limit", "integer", 1, 1000000000000)
        clause.period_ms, err = parse_value(argv[index + 3], err, "period_ms", "integer", 1, 31622400000)
        index = index + 4
        if argv[index] and not err then
          index, err = parse_options(clause, keys, argv, index, call.items or item_count, get_option)
          call.has_lists = call.has_lists or clause.has_lists
        end
        if argv[index] and not err then
          index, err = parse_options(call, keys, argv, index, item_count, get_option)
        end
      end
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or 1
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.multi_limit(KEYS, ARGV)
  local parse_arguments = require("multi_limit.arguments").parse_arguments
  -- Several algorithms need these. Imported here, the shipped script contains each of them once.
  -- luacheck: push ignore 211
  local decode_record = require("lib.limit.record").decode_record
  local encode_record = require("lib.limit.record").encode_record
  local get_take_time = require("lib.limit.record").get_take_time
  local add_units = require("lib.limit.record").add_units
  local multiply_divide = require("lib.limit.divide").multiply_divide
  -- luacheck: pop
  local prepare_rules = require("lib.limit.rules").prepare_rules
  local take_set = require("lib.limit.sets").take_set
  local decide_sets = require("lib.limit.sets").decide_sets
  local get_time = require("lib.time").get_time
  local reply_bad_argument = require("lib.errors").reply_bad_argument

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  local operation, now_ms = call.operation, get_time(call)
  local has_reservation = operation == "RESERVE" or operation == "SETTLE"
  local width = (call.rule and #call.rule or 0) + (has_reservation and 1 or 0)
  if not call.rule then
    err = operation .. " needs 1 to 16 RULE clauses"
  elseif #KEYS % width ~= 0 or #KEYS > 1000 then
    local expected_keys = has_reservation and "one key per rule, and then the reservation's" or "one key per rule"
    err = operation .. " takes " .. expected_keys .. ", up to 1000 keys in all"
  elseif (call.has_lists or call.items > 1) and call.items * width ~= #KEYS then
    err = "ITEMS must be the number of sets of keys"
  end
  err = err or prepare_rules(KEYS, width, call, now_ms)
  if err then
    return reply_bad_argument(err)
  end

  if operation == "TAKE" and not call.overdraw or operation == "PEEK" then
    return decide_sets(KEYS, width, call, now_ms, take_set)
  end

  -- luacheck: push ignore 211
  local inspect_rules = require("lib.limit.sets").inspect_rules
  -- luacheck: pop

  if has_reservation then
    local reserve_set = require("lib.limit.reservation").reserve_set
    local settle_set = require("lib.limit.reservation").settle_set
    return decide_sets(KEYS, width, call, now_ms, operation == "RESERVE" and reserve_set or settle_set)
  end

  if operation == "TAKE" then
    local overdraw_set = require("lib.limit.charges").overdraw_set
    return decide_sets(KEYS, width, call, now_ms, overdraw_set)
  end

  local charge_set = require("lib.limit.charges").charge_set
  local update_slots = require("lib.limit.charges").update_slots
  return decide_sets(
    KEYS,
    width,
    call,
    now_ms,
    (operation == "CHARGE" or operation == "SETUSED") and charge_set or update_slots
  )
end

register("sluice_multi_limit_take", scripts.multi_limit, "TAKE", {})
register("sluice_multi_limit_peek", scripts.multi_limit, "PEEK", { "no-writes" })
register("sluice_multi_limit_reserve", scripts.multi_limit, "RESERVE", {})
register("sluice_multi_limit_settle", scripts.multi_limit, "SETTLE", { "allow-oom" })
register("sluice_multi_limit_charge", scripts.multi_limit, "CHARGE", {})
register("sluice_multi_limit_setused", scripts.multi_limit, "SETUSED", {})
register("sluice_multi_limit_renew", scripts.multi_limit, "RENEW", { "allow-oom" })
register("sluice_multi_limit_release", scripts.multi_limit, "RELEASE", { "allow-oom" })
register("sluice_multi_limit", scripts.multi_limit, nil, { "allow-oom" })

loaders["lib.lock.constants"] = function()
  -- What both stored forms of a lock have in common.



  -- A lease's weight is its number of permits, or one of these two.
  local SHARED, EXCLUSIVE = 0, 2000000000
  -- How long a key outlives its last lease, so that a resent RELEASE gets the same reply.
  local RETENTION_MS = 5000
  -- The token of the placeholder that holds a lock in place of holders whose entries were lost.
  local RECOVERY_TOKEN = "sluice:recovery"

  return { SHARED = SHARED, EXCLUSIVE = EXCLUSIVE, RETENTION_MS = RETENTION_MS, RECOVERY_TOKEN = RECOVERY_TOKEN }
end

loaders["lib.lock.released"] = function()
  -- The tokens that released a lock most recently: newest first, each after a byte with its length.

  -- The list is truncated to the size of two UUIDs, because Lua hashes every byte of a string that it reads.
  local MAX_RELEASED_BYTES = 74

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

  --- A token that is reused must not be credited with its earlier release.
  local function remove_released_token(released, token)
    local index = find_released_token(released, token)
    return index and string.sub(released, 1, index - 1) .. string.sub(released, index + #token + 1) or released
  end

  --- Returns the reply to a RELEASE by a token that holds no lease.
  local function get_release_status(released, token)
    if find_released_token(released, token) then
      return 1, 1
    end
    return 0, #released < MAX_RELEASED_BYTES and 1 or 0
  end

  return {
    MAX_RELEASED_BYTES = MAX_RELEASED_BYTES,
    remove_released_token = remove_released_token,
    get_release_status = get_release_status,
  }
end

loaders["lib.lock.uncontended"] = function()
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
  local function write_free_string(key, call, fence, released)
    local header = struct.pack(STRING_HEADER, STRING_TAG, 0, fence, 0, 0, #released, 0)
    redis.call("SET", key, header .. released, "PX", format_ttl(call, RETENTION_MS))
  end

  return { decode_string = decode_string, apply_uncontended = apply_uncontended, write_free_string = write_free_string }
end

loaders["lib.lock.contended"] = function()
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


  local function decode_deadline(member)
    return member and #member > 7 and string.sub(member, 1, 1) == "D" and struct.unpack(">I6", member, 2) or nil
  end

  --- Loads either stored form. Returns nothing if the key has an unexpected type or format.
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
  local function add_marker(lock, token, deadline, number)
    -- stylua: ignore
    update_entry(lock, {
      token = token, state = "X", weight = 0, number = number, deadline = deadline, heartbeat_ms = 0, owner = "",
    }, 1)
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

  --- Returns the first entries by deadline, the first holders, or the first waiters.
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

  local function get_max_deadline(lock)
    return decode_deadline(redis.call("ZREVRANGEBYLEX", lock.key, "(E", "[D", "LIMIT", "0", "1")[1])
  end

  --- Stores the header and the TTL. A lock without entries returns to the string form.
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
end

loaders["lib.lock.recovery"] = function()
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


  --- Returns the lock's Leases. It has none until a call with WITHRECOVERY, which passes `should_create`.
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
end

loaders["lib.lock.queue"] = function()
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

  --- Adds an entry as the last holder or waiter. Its number follows the clock, as in the string form.
  local function append_entry(lock, call, entry, state)
    lock.last_number = math.max(lock.last_number + 1, call.now_us)
    entry.number, entry.state = lock.last_number, state
    update_entry(lock, entry, 1)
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

  --- Grants the lock to the first waiters, while they fit. Each keeps its heartbeat deadline until it claims its lease,
  --- so any number of dead waiters cost one timeout in total.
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
  local function find_caller(lock, call)
    local entry = find_entry(lock, call.token)
    if entry and entry.deadline <= call.now then
      return drop_entry(lock, entry)
    end
    return entry
  end

  --- Extends a holder's lease or a waiter's heartbeat.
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

  --- ACQUIRE and RENEW.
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
end

loaders["lib.lock.report"] = function()
  -- The reply to SHOW, which writes nothing.
  local SHARED = require("lib.lock.constants").SHARED
  local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
  local RECOVERY_TOKEN = require("lib.lock.constants").RECOVERY_TOKEN
  local list_entries = require("lib.lock.contended").list_entries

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

  return { format_status = format_status }
end

loaders["lib.migration"] = function()
  -- While a cluster slot migrates, a script on its source node may access only keys that exist. One that deletes a key in
  -- order to write it again is aborted in between, and the data is lost. Such a script must call check_slot_stable first.

  --- Returns nil if the key's slot is proven not to be migrating from this node, and otherwise an error reply.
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

  return { check_slot_stable = check_slot_stable }
end

loaders["lib.lock.operations"] = function()
  local reply_bad_state = require("lib.errors").reply_bad_state
  local read_string = require("lib.values").read_string
  local load_lock = require("lib.lock.contended").load_lock
  local update_entry = require("lib.lock.contended").update_entry
  local save_lock = require("lib.lock.contended").save_lock
  local remove_expired = require("lib.lock.queue").remove_expired
  local acquire_or_renew = require("lib.lock.queue").acquire_or_renew
  local release_or_cancel = require("lib.lock.queue").release_or_cancel

  --- Applies the operation to one key, converting it to a sorted set if it is a string.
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
end

loaders["mutex.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "ACQUIRE" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
    local call = { operation = operation, items = nil, token = nil, lease_ms = nil, wait_ms = nil, channel = nil, info = nil }
    if operation == "ACQUIRE" or operation == "RENEW" then
      call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
      call.lease_ms, err = parse_value(argv[3], err, "lease_ms", "integer", 1, 31622400000)
      index = 4
    elseif operation == "RELEASE" or operation == "CANCEL" then
      call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
      index = 3
    elseif operation ~= "BREAK" and operation ~= "SHOW" then
      err = "the operation must be ACQUIRE|RENEW|RELEASE|CANCEL|BREAK|SHOW, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (item_count < 1 or item_count > ((operation == "BREAK" or operation == "SHOW") and 1 or 1000)) then
      err = string.format("%s takes the keys (lock), for at most %d item(s), and got %d key(s)", operation, ((operation == "BREAK" or operation == "SHOW") and 1 or 1000), #keys)
    end
    if argv[index] == "WITHRECOVERY" and (operation == "ACQUIRE" or operation == "RENEW") then call.withrecovery, index = true, index + 1 end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword)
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
        if keyword == "TOKEN" and operation ~= "BREAK" and operation ~= "SHOW" then return "token", "text", 1, 64, true end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.mutex(KEYS, ARGV)
  local parse_arguments = require("mutex.arguments").parse_arguments
  local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
  local apply_uncontended = require("lib.lock.uncontended").apply_uncontended

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  local reply, deferred_items = apply_uncontended(KEYS, call, EXCLUSIVE, 4)
  if not deferred_items then
    return reply
  end

  local apply_contended = require("lib.lock.operations").apply_contended
  return apply_contended(KEYS, call, reply, deferred_items)
end

register("sluice_mutex_acquire", scripts.mutex, "ACQUIRE", {})
register("sluice_mutex_renew", scripts.mutex, "RENEW", { "allow-oom" })
register("sluice_mutex_release", scripts.mutex, "RELEASE", { "allow-oom" })
register("sluice_mutex_cancel", scripts.mutex, "CANCEL", { "allow-oom" })
register("sluice_mutex_break", scripts.mutex, "BREAK", { "allow-oom" })
register("sluice_mutex_show", scripts.mutex, "SHOW", { "no-writes" })
register("sluice_mutex", scripts.mutex, nil, { "allow-oom" })

loaders["lib.policy.store"] = function()
  -- The hash that holds a limiter's policy. Besides the entries it has these fields:
  --   #head  "1 <version> <HSCAN cursor>": the format, the number of changes so far, and where delete_expired continues
  --   #<n>   "<version>-<time in microseconds> <field>": a ring buffer of the last changes, with n = version % LOG_SIZE
  -- One key cannot be evicted, migrated or restored in part.

  local LOG_SIZE = 4096


  local function open_store(key)
    if redis.call("EXISTS", key) == 0 then
      return { key = key, version = 0, scan_cursor = "0" }
    end
    local head = redis.call("TYPE", key).ok == "hash" and redis.call("HGET", key, "#head")
    local version, scan_cursor = string.match(head or "", "^1 (%d+) (%d+)$")
    return version and { key = key, version = tonumber(version, 10), scan_cursor = scan_cursor }
  end

  local function is_entry_field(field)
    return string.sub(field, 1, 1) ~= "#"
  end

  local function format_log_field(version)
    return string.format("#%d", version % LOG_SIZE)
  end

  local function format_entry(value, expires_at_ms)
    return string.format("%d ", expires_at_ms) .. value
  end

  local function parse_entry(stored, now_ms)
    local digits, value = string.match(stored or "", "^(%d+) (.*)$")
    local expires_at_ms = tonumber(digits or "0", 10)
    return (expires_at_ms == 0 or now_ms < expires_at_ms) and value or nil, expires_at_ms
  end

  local function read_entry(store, field)
    return parse_entry(redis.call("HGET", store.key, field), store.now_ms)
  end

  local function append_log(store, field)
    store.version = store.version + 1
    local cursor = string.format("%d-%d%03d ", store.version, store.now_ms, store.microseconds)
    redis.call("HSET", store.key, format_log_field(store.version), cursor .. field)
  end

  --- Examines about `field_count` fields, continuing where the previous call stopped.
  local function delete_expired(store, field_count)
    local page = redis.call("HSCAN", store.key, store.scan_cursor, "COUNT", string.format("%d", field_count))
    store.scan_cursor = page[1]
    for index = 1, #page[2], 2 do
      local field = page[2][index]
      if is_entry_field(field) and not parse_entry(page[2][index + 1], store.now_ms) then
        redis.call("HDEL", store.key, field)
        append_log(store, field)
      end
    end
  end

  --- Ends every call that has used append_log.
  local function commit_changes(store)
    redis.call("HSET", store.key, "#head", string.format("1 %d %s", store.version, store.scan_cursor))
    redis.pcall("PUBLISH", store.key, "") -- the ACL may deny it, and clients poll anyway
  end

  return {
    LOG_SIZE = LOG_SIZE,
    open_store = open_store,
    is_entry_field = is_entry_field,
    format_log_field = format_log_field,
    format_entry = format_entry,
    read_entry = read_entry,
    append_log = append_log,
    delete_expired = delete_expired,
    commit_changes = commit_changes,
  }
end

loaders["policy.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "SET" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
    local call = { operation = operation, items = nil, entry = nil, now_ms = nil }
    if operation == "GRANT" or operation == "DRAW" or operation == "RETURN" then
      call.field, err = parse_value(argv[2], err, "field", "text", 6, 3200)
      call.units, err = parse_value(argv[3], err, "units", "integer", 0, 1000000000000)
      index = 4
    elseif operation == "BALANCE" then
      call.field, err = parse_value(argv[2], err, "field", "text", 6, 3200)
      index = 3
    elseif operation == "SCAN" or operation == "CHANGES" then
      call.cursor, err = parse_value(argv[2], err, "cursor", "text", 1, 64)
      index = 3
    elseif operation ~= "SET" then
      err = "the operation must be SET|GRANT|DRAW|RETURN|BALANCE|SCAN|CHANGES, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (item_count < 1 or item_count > (true and 1 or 1)) then
      err = string.format("%s takes the keys (policy), for at most %d item(s), and got %d key(s)", operation, (true and 1 or 1), #keys)
    end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword, context)
        if keyword == "VALUE" and context == "ENTRY" then return "value", "text", 1, 1536 end
        if keyword == "FOR" and (context == "GRANT" or context == "ENTRY") then return "for_ms", "integer", 1, 3155760000000 end
        if keyword == "UNTIL" and context == "ENTRY" then return "until_ms", "integer", 1, 9000000000000 end
        if keyword == "NX" and context == "ENTRY" then return "nx", "flag" end
        if keyword == "NOW" and context ~= "SCAN" and context ~= "ENTRY" then return "now_ms", "integer", 0, 9000000000000 end
        if keyword == "PARTIAL" and context == "DRAW" then return "partial", "flag" end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      while not err and string.upper(argv[index] or "") == "ENTRY" and operation == "SET" do
        local clause = { operation = "ENTRY", field = nil, value = nil, for_ms = nil, until_ms = nil, nx = nil }
        call.entry = call.entry or {}
        call.entry[#call.entry + 1] = clause
        clause.field, err = parse_value(argv[index + 1], err, "field", "text", 6, 3200)
        index = index + 2
        if argv[index] and not err then
          index, err = parse_options(clause, keys, argv, index, call.items or item_count, get_option)
          call.has_lists = call.has_lists or clause.has_lists
        end
        if argv[index] and not err then
          index, err = parse_options(call, keys, argv, index, item_count, get_option)
        end
      end
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.policy(KEYS, ARGV)
  local parse_arguments = require("policy.arguments").parse_arguments
  local reply_bad_argument = require("lib.errors").reply_bad_argument
  local reply_bad_state = require("lib.errors").reply_bad_state
  local get_time = require("lib.time").get_time
  local LOG_SIZE = require("lib.policy.store").LOG_SIZE
  local format_log_field = require("lib.policy.store").format_log_field
  local is_entry_field = require("lib.policy.store").is_entry_field
  local open_store = require("lib.policy.store").open_store

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  local store = open_store(KEYS[1])
  if not store then
    return reply_bad_state(KEYS[1])
  end
  store.now_ms, store.microseconds = get_time(call)

  if call.operation == "CHANGES" then
    local function read_log(version)
      local record = redis.call("HGET", store.key, format_log_field(version))
      local cursor, field = string.match(record or "", "^(%S+) (.*)$")
      return cursor or "0", field
    end

    local entry_count = store.version > 0 and redis.call("HLEN", store.key) - math.min(store.version, LOG_SIZE) - 1 or 0
    local version, entries = tonumber(string.match(call.cursor, "^(%d+)%-") or "0"), {}
    -- A cursor includes the time of its write, so a version number that was reused after a failover does not match.
    local is_known = version > 0 and read_log(version) == call.cursor or call.cursor == "0" and store.version <= LOG_SIZE
    if not is_known then
      return { (read_log(store.version)), "reload", entries, entry_count, store.now_ms }
    end
    local cursor, last_version = call.cursor, math.min(store.version, version + 1000)
    for next_version = version + 1, last_version do
      local next_cursor, field = read_log(next_version)
      if not field then
        return reply_bad_state(store.key)
      end
      cursor = next_cursor
      entries[#entries + 1] = field
      entries[#entries + 1] = redis.call("HGET", store.key, field) or ""
    end
    return { cursor, last_version < store.version and "more" or "current", entries, entry_count, store.now_ms }
  end

  if call.operation == "SCAN" then
    if not string.find(call.cursor, "^%d+$") or #call.cursor > 19 then
      return reply_bad_argument("cursor must be 0 or the cursor of the previous page")
    end
    local page, entries = redis.call("HSCAN", store.key, call.cursor, "COUNT", "1000"), {}
    for index = 1, #page[2], 2 do
      if is_entry_field(page[2][index]) then
        entries[#entries + 1] = page[2][index]
        entries[#entries + 1] = page[2][index + 1]
      end
    end
    return { page[1], entries }
  end

  local read_entry = require("lib.policy.store").read_entry
  local format_entry = require("lib.policy.store").format_entry
  local append_log = require("lib.policy.store").append_log
  local commit_changes = require("lib.policy.store").commit_changes
  local MAX_BALANCE = 1000000000000

  if call.operation ~= "SET" then
    if string.sub(call.field, 1, 6) ~= "grant:" then
      return reply_bad_argument(call.operation .. " needs a field that starts with grant:")
    end
    local value, expires_at_ms = read_entry(store, call.field)
    if value and not string.find(value, "^%d+$") then
      return reply_bad_state(store.key)
    end
    local balance, change = tonumber(value or "0", 10), 0
    if call.operation == "DRAW" and (call.partial or call.units <= balance) then
      change = 0 - math.min(call.units, balance)
    elseif call.operation == "RETURN" and value then
      change = math.min(call.units, MAX_BALANCE - balance)
    elseif call.operation == "GRANT" then
      if balance + call.units > MAX_BALANCE then
        return reply_bad_argument(string.format("the balance of %d units would exceed %d", balance, MAX_BALANCE))
      end
      local is_permanent = not call.for_ms or balance > 0 and expires_at_ms == 0
      expires_at_ms = is_permanent and 0 or math.max(store.now_ms + call.for_ms, balance > 0 and expires_at_ms or 0)
      change = call.units
    end
    if change ~= 0 then
      redis.call("HSET", store.key, call.field, format_entry(string.format("%d", balance + change), expires_at_ms))
      -- Clients only track whether a grant has units, and logging every draw would overrun the log.
      if call.operation == "GRANT" or balance == 0 or balance + change == 0 then
        append_log(store, call.field)
        commit_changes(store)
      end
    end
    return { math.abs(change) == (call.units or 0) and 1 or 0, math.abs(change), balance + change }
  end

  local entries = call.entry or {}
  if #entries < 1 or #entries > 500 then
    return reply_bad_argument("SET needs 1 to 500 ENTRY clauses")
  end
  local has_value = {} -- by field, for the entries before the current one
  for _, entry in ipairs(entries) do
    local kind = string.match(entry.field, "^(%l+):.")
    local plan_field = kind == "assign" and entry.value and "plan:" .. entry.value
    if not kind or not string.find(" plan assign override grant default reset ", " " .. kind .. " ", 1, true) then
      return reply_bad_argument("'" .. string.sub(entry.field, 1, 40) .. "' is not the name of an entry")
    elseif entry.for_ms and entry.until_ms then
      return reply_bad_argument("FOR and UNTIL exclude each other")
    elseif
      kind == "grant"
      and entry.value
      and not (string.find(entry.value, "^%d+$") and tonumber(entry.value, 10) <= MAX_BALANCE)
    then
      return reply_bad_argument(string.format("a grant's VALUE must be a whole number from 0 to %d", MAX_BALANCE))
    elseif
      plan_field and not (has_value[plan_field] or has_value[plan_field] == nil and read_entry(store, plan_field))
    then
      return reply_bad_argument("no plan is named '" .. string.sub(entry.value, 1, 40) .. "'")
    end
    has_value[entry.field] = entry.value ~= nil
  end

  local changed_count, previous_version = 0, store.version
  for _, entry in ipairs(entries) do
    local old_value, old_expires_at_ms = read_entry(store, entry.field)
    local expires_at_ms = entry.until_ms or entry.for_ms and store.now_ms + entry.for_ms or 0
    local is_changed = (entry.value ~= old_value or old_value and expires_at_ms ~= old_expires_at_ms)
      and not (entry.nx and old_value)
    if is_changed and entry.value then
      redis.call("HSET", store.key, entry.field, format_entry(entry.value, expires_at_ms))
    elseif is_changed then
      redis.call("HDEL", store.key, entry.field)
    end
    changed_count = changed_count + (is_changed and 1 or 0)
    -- A `reset:` entry has no value. It tells clients that cache decisions to drop those of a subject.
    if is_changed or string.sub(entry.field, 1, 6) == "reset:" and store.version > 0 then
      append_log(store, entry.field)
    end
  end
  if store.version > previous_version then
    local delete_expired = require("lib.policy.store").delete_expired
    delete_expired(store, 10 + 2 * #entries)
    commit_changes(store)
  end
  return { changed_count }
end

register("sluice_policy_set", scripts.policy, "SET", {})
register("sluice_policy_grant", scripts.policy, "GRANT", {})
register("sluice_policy_draw", scripts.policy, "DRAW", {})
register("sluice_policy_return", scripts.policy, "RETURN", { "allow-oom" })
register("sluice_policy_balance", scripts.policy, "BALANCE", { "no-writes" })
register("sluice_policy_scan", scripts.policy, "SCAN", { "no-writes" })
register("sluice_policy_changes", scripts.policy, "CHANGES", { "no-writes" })
register("sluice_policy", scripts.policy, nil, {})

loaders["refusals.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "ADD" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
    local call = { operation = operation, items = nil, subject = nil }
    if operation ~= "ADD" and operation ~= "TOP" then
      err = "the operation must be ADD|TOP, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (item_count < 1 or item_count > (true and 1 or 1)) then
      err = string.format("%s takes the keys (counts), for at most %d item(s), and got %d key(s)", operation, (true and 1 or 1), #keys)
    end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword, context)
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      while not err and string.upper(argv[index] or "") == "SUBJECT" and operation == "ADD" do
        local clause = { operation = "SUBJECT", name = nil, count = nil }
        call.subject = call.subject or {}
        call.subject[#call.subject + 1] = clause
        clause.name, err = parse_value(argv[index + 1], err, "name", "text", 1, 3200)
        clause.count, err = parse_value(argv[index + 2], err, "count", "integer", 1, 1000000000000)
        index = index + 3
        if argv[index] and not err then
          index, err = parse_options(clause, keys, argv, index, call.items or item_count, get_option)
          call.has_lists = call.has_lists or clause.has_lists
        end
        if argv[index] and not err then
          index, err = parse_options(call, keys, argv, index, item_count, get_option)
        end
      end
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.refusals(KEYS, ARGV)
  local parse_arguments = require("refusals.arguments").parse_arguments
  local reply_bad_argument = require("lib.errors").reply_bad_argument
  local reply_bad_state = require("lib.errors").reply_bad_state

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  local key = KEYS[1]
  local key_type = redis.call("TYPE", key).ok
  if key_type ~= "none" and key_type ~= "zset" then
    return reply_bad_state(key)
  end

  if call.operation == "TOP" then
    local counts = redis.call("ZREVRANGE", key, "0", "999", "WITHSCORES")
    for index = 2, #counts, 2 do
      counts[index] = tonumber(counts[index])
    end
    return { counts }
  end

  if not call.subject or #call.subject > 1000 then
    return reply_bad_argument("ADD needs 1 to 1,000 SUBJECT clauses")
  end
  for _, subject in ipairs(call.subject) do
    redis.call("ZINCRBY", key, string.format("%d", subject.count), subject.name)
  end
  redis.call("ZREMRANGEBYRANK", key, "0", "-5001")
  redis.call("PEXPIRE", key, "7200000")
  return { redis.call("ZCARD", key) }
end

register("sluice_refusals_add", scripts.refusals, "ADD", {})
register("sluice_refusals_top", scripts.refusals, "TOP", { "no-writes" })
register("sluice_refusals", scripts.refusals, nil, {})

loaders["rwlock.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "ACQUIRE" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
    local call = { operation = operation, items = nil, token = nil, lease_ms = nil, mode = nil, wait_ms = nil, channel = nil }
    if operation == "ACQUIRE" then
      call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
      call.lease_ms, err = parse_value(argv[3], err, "lease_ms", "integer", 1, 31622400000)
      call.mode, err = parse_value(argv[4], err, "mode", "choice", "READ|WRITE", nil)
      index = 5
    elseif operation == "RENEW" then
      call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
      call.lease_ms, err = parse_value(argv[3], err, "lease_ms", "integer", 1, 31622400000)
      index = 4
    elseif operation == "RELEASE" or operation == "CANCEL" then
      call.token, err = parse_value(argv[2], err, "token", "text", 1, 64)
      index = 3
    elseif operation ~= "BREAK" and operation ~= "SHOW" then
      err = "the operation must be ACQUIRE|RENEW|RELEASE|CANCEL|BREAK|SHOW, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (item_count < 1 or item_count > ((operation == "BREAK" or operation == "SHOW") and 1 or 1000)) then
      err = string.format("%s takes the keys (lock), for at most %d item(s), and got %d key(s)", operation, ((operation == "BREAK" or operation == "SHOW") and 1 or 1000), #keys)
    end
    if argv[index] == "WITHRECOVERY" and (operation == "ACQUIRE" or operation == "RENEW") then call.withrecovery, index = true, index + 1 end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword)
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
        if keyword == "TOKEN" and operation ~= "BREAK" and operation ~= "SHOW" then return "token", "text", 1, 64, true end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.rwlock(KEYS, ARGV)
  local parse_arguments = require("rwlock.arguments").parse_arguments
  local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
  local SHARED = require("lib.lock.constants").SHARED
  local apply_uncontended = require("lib.lock.uncontended").apply_uncontended

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  local reply, deferred_items = apply_uncontended(KEYS, call, call.mode == "READ" and SHARED or EXCLUSIVE, 4)
  if not deferred_items then
    return reply
  end

  local apply_contended = require("lib.lock.operations").apply_contended
  return apply_contended(KEYS, call, reply, deferred_items)
end

register("sluice_rwlock_acquire", scripts.rwlock, "ACQUIRE", {})
register("sluice_rwlock_renew", scripts.rwlock, "RENEW", { "allow-oom" })
register("sluice_rwlock_release", scripts.rwlock, "RELEASE", { "allow-oom" })
register("sluice_rwlock_cancel", scripts.rwlock, "CANCEL", { "allow-oom" })
register("sluice_rwlock_break", scripts.rwlock, "BREAK", { "allow-oom" })
register("sluice_rwlock_show", scripts.rwlock, "SHOW", { "no-writes" })
register("sluice_rwlock", scripts.rwlock, nil, { "allow-oom" })

loaders["semaphore.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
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
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.semaphore(KEYS, ARGV)
  local parse_arguments = require("semaphore.arguments").parse_arguments
  local reply_bad_argument = require("lib.errors").reply_bad_argument
  local apply_uncontended = require("lib.lock.uncontended").apply_uncontended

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

  local apply_contended = require("lib.lock.operations").apply_contended
  return apply_contended(KEYS, call, reply, deferred_items)
end

register("sluice_semaphore_acquire", scripts.semaphore, "ACQUIRE", {})
register("sluice_semaphore_renew", scripts.semaphore, "RENEW", { "allow-oom" })
register("sluice_semaphore_release", scripts.semaphore, "RELEASE", { "allow-oom" })
register("sluice_semaphore_cancel", scripts.semaphore, "CANCEL", { "allow-oom" })
register("sluice_semaphore_break", scripts.semaphore, "BREAK", { "allow-oom" })
register("sluice_semaphore_show", scripts.semaphore, "SHOW", { "no-writes" })
register("sluice_semaphore_resize", scripts.semaphore, "RESIZE", { "allow-oom" })
register("sluice_semaphore", scripts.semaphore, nil, { "allow-oom" })

loaders["sliding_counter.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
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
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.sliding_counter(KEYS, ARGV)
  local parse_arguments = require("sliding_counter.arguments").parse_arguments
  local decide_counter = require("lib.limit.sliding_counter").decide_counter
  local read_string = require("lib.values").read_string
  local write_record = require("lib.limit.record").write_record
  local decide_items = require("lib.limit.items").decide_items

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  if call.operation == "TAKE" or call.operation == "PEEK" then
    return decide_items(KEYS, call, read_string, write_record, nil, decide_counter)
  end

  if call.operation == "REFUND" then
    local refund_counter = require("lib.limit.sliding_counter").refund_counter
    return decide_items(KEYS, call, read_string, write_record, nil, decide_counter, refund_counter)
  end

  local COUNTER_FORMAT = require("lib.limit.sliding_counter").COUNTER_FORMAT
  local reset_items = require("lib.limit.items").reset_items
  return reset_items(KEYS, call, read_string, COUNTER_FORMAT)
end

register("sluice_sliding_counter_take", scripts.sliding_counter, "TAKE", {})
register("sluice_sliding_counter_peek", scripts.sliding_counter, "PEEK", { "no-writes" })
register("sluice_sliding_counter_refund", scripts.sliding_counter, "REFUND", { "allow-oom" })
register("sluice_sliding_counter_reset", scripts.sliding_counter, "RESET", { "allow-oom" })
register("sluice_sliding_counter", scripts.sliding_counter, nil, {})

loaders["sliding_log.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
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
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.sliding_log(KEYS, ARGV)
  local parse_arguments = require("sliding_log.arguments").parse_arguments
  local decide_log = require("lib.limit.sliding_log").decide_log
  local read_log = require("lib.limit.sliding_log").read_log
  local write_log = require("lib.limit.sliding_log").write_log
  local decide_items = require("lib.limit.items").decide_items

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end
  if call.operation == "TAKE" or call.operation == "PEEK" then
    return decide_items(KEYS, call, read_log, write_log, nil, decide_log)
  end

  if call.operation == "REFUND" then
    local refund_log = require("lib.limit.log_adjust").refund_log
    return decide_items(KEYS, call, read_log, write_log, nil, decide_log, refund_log)
  end

  local LOG_FORMAT = require("lib.limit.sliding_log").LOG_FORMAT
  local reset_items = require("lib.limit.items").reset_items
  return reset_items(KEYS, call, read_log, LOG_FORMAT)
end

register("sluice_sliding_log_take", scripts.sliding_log, "TAKE", {})
register("sluice_sliding_log_peek", scripts.sliding_log, "PEEK", { "no-writes" })
register("sluice_sliding_log_refund", scripts.sliding_log, "REFUND", { "allow-oom" })
register("sluice_sliding_log_reset", scripts.sliding_log, "RESET", { "allow-oom" })
register("sluice_sliding_log", scripts.sliding_log, nil, {})

loaders["token_bucket.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "TAKE" and argv[1] or string.upper(argv[1] or ""), 2, #keys, nil
    local call = { operation = operation, items = nil, limit = nil, period_ms = nil, cost = nil, withtime = nil, withdebt = nil }
    if operation == "TAKE" or operation == "PEEK" or operation == "REFUND" then
      call.limit, err = parse_value(argv[2], err, "limit", "integer", 1, 1000000000000)
      call.period_ms, err = parse_value(argv[3], err, "period_ms", "integer", 1, 31622400000)
      index = 4
    elseif operation == "INSPECT" then
      call.period_ms, err = parse_value(argv[2], err, "period_ms", "integer", 1, 31622400000)
      index = 3
    elseif operation ~= "RESET" then
      err = "the operation must be TAKE|PEEK|REFUND|RESET|INSPECT, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (item_count < 1 or item_count > (operation == "INSPECT" and 1 or 1000)) then
      err = string.format("%s takes the keys (subject), for at most %d item(s), and got %d key(s)", operation, (operation == "INSPECT" and 1 or 1000), #keys)
    end
    if argv[index] == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then call.withtime, index = true, index + 1 end
    if argv[index] == "WITHDEBT" and operation ~= "RESET" and operation ~= "INSPECT" then call.withdebt, index = true, index + 1 end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword)
        if keyword == "COST" and operation ~= "RESET" and operation ~= "INSPECT" then return "cost", "integer", 0, 1000000000000, true end
        if keyword == "WITHTIME" and (operation == "TAKE" or operation == "PEEK") then return "withtime", "flag" end
        if keyword == "WITHDEBT" and operation ~= "RESET" and operation ~= "INSPECT" then return "withdebt", "flag" end
        if keyword == "BURST" and operation ~= "RESET" and operation ~= "INSPECT" then return "burst", "integer", 1, 1000000000000, true end
        if keyword == "REFILL" and operation ~= "RESET" then return "refill", "choice", "CONTINUOUS|INTERVAL", nil end
        if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000, true end
        if keyword == "REPEAT" and operation == "TAKE" then return "repeat", "integer", 1, 1000, true end
        if keyword == "MOREKEYS" and (operation == "TAKE" or operation == "PEEK") then return "morekeys", "keys", 1, 1000 end
        if keyword == "AT" and operation == "REFUND" then return "at_ms", "integer", 0, 9000000000000, true end
        if keyword == "TAKEN" and operation == "REFUND" then return "taken", "integer", 1, 1000000000000, true end
        if keyword == "LIMIT" and operation ~= "RESET" and operation ~= "INSPECT" then return "limit", "integer", 1, 1000000000000, true end
        if keyword == "PERIOD" and operation ~= "RESET" then return "period_ms", "integer", 1, 31622400000, true end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.token_bucket(KEYS, ARGV)
  local parse_arguments = require("token_bucket.arguments").parse_arguments
  local refill_tokens = require("lib.limit.bucket").refill_tokens
  local get_refill_ms = require("lib.limit.bucket").get_refill_ms
  local TOKEN_BUCKET_FORMAT = require("lib.limit.bucket").TOKEN_BUCKET_FORMAT
  local struct = require("lib.struct").struct
  local encode_record = require("lib.limit.record").encode_record
  local write_record = require("lib.limit.record").write_record
  local get_time = require("lib.time").get_time

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  end

  -- The usual TAKE: one continuous rule for all keys. The first key in an unusual state, and the keys after it, go to
  -- decide_items below, which also has every other operation and option.
  local limit, period_ms, cost, partial = call.limit, call.period_ms, call.cost or 1, nil
  local capacity = call.burst or limit
  local is_usual = call.operation == "TAKE" and not (call.each or call.refill or call["repeat"])
  if is_usual and cost > 0 and cost <= capacity and capacity <= 99 * limit then
    local now_ms, reply, length, pcall_redis = get_time(call), { 0, 0, 0, 0, nil }, 0, redis.pcall
    for item = 1, #KEYS do
      local key = KEYS[item]
      local record, used, progress, expires_at_ms = pcall_redis("GET", key), 0, 0, 0
      if record then
        if #record ~= 27 then
          break
        end
        local format, updated_at_ms, stored_used, stored_progress, stored_limit, lifetime_ms =
          struct.unpack("<I2I6I5I5I5I4", record)
        if format ~= TOKEN_BUCKET_FORMAT or stored_limit ~= limit or stored_used > capacity or updated_at_ms > now_ms then
          break
        end
        used, progress = refill_tokens(stored_used, stored_progress, now_ms - updated_at_ms, limit, period_ms)
        expires_at_ms = updated_at_ms + lifetime_ms
      end

      local allowed, wait_ms = 1, 0
      if used + cost <= capacity then
        used = used + cost
      else
        allowed = 0
        wait_ms = get_refill_ms(used + cost - capacity, progress, limit, period_ms)
      end
      local reset_ms = get_refill_ms(used, progress, limit, period_ms)
      if allowed == 1 then
        local new_record, ttl =
          encode_record(TOKEN_BUCKET_FORMAT, call, now_ms, reset_ms, expires_at_ms, now_ms, used, progress, limit)
        if write_record(key, call, new_record, ttl) then
          break
        end
      end
      reply[length + 1] = allowed
      reply[length + 2] = capacity - used
      reply[length + 3] = wait_ms
      reply[length + 4] = reset_ms
      length = length + 4
    end
    if length == 4 * #KEYS then
      reply[length + 1] = call.withtime and now_ms or nil
      return reply
    end
    partial = { reply = reply, item_count = length / 4, now_ms = now_ms }
  end

  local read_string = require("lib.values").read_string
  local check_bucket = require("lib.limit.bucket").check_bucket
  local decide_bucket = require("lib.limit.bucket").decide_bucket
  local decide_items = require("lib.limit.items").decide_items

  if call.operation == "TAKE" or call.operation == "PEEK" then
    return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket, nil, partial)
  end

  if call.operation == "REFUND" then
    local refund_bucket = require("lib.limit.bucket").refund_bucket
    return decide_items(KEYS, call, read_string, write_record, check_bucket, decide_bucket, refund_bucket)
  end

  if call.operation == "INSPECT" then
    local inspect_bucket = require("lib.limit.bucket").inspect_bucket
    return inspect_bucket(KEYS[1], call, get_time(call))
  end

  local reset_items = require("lib.limit.items").reset_items
  return reset_items(KEYS, call, read_string, TOKEN_BUCKET_FORMAT)
end

register("sluice_token_bucket_take", scripts.token_bucket, "TAKE", {})
register("sluice_token_bucket_peek", scripts.token_bucket, "PEEK", { "no-writes" })
register("sluice_token_bucket_refund", scripts.token_bucket, "REFUND", { "allow-oom" })
register("sluice_token_bucket_reset", scripts.token_bucket, "RESET", { "allow-oom" })
register("sluice_token_bucket_inspect", scripts.token_bucket, "INSPECT", { "no-writes" })
register("sluice_token_bucket", scripts.token_bucket, nil, {})

loaders["wait_queue.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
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
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or #keys
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.wait_queue(KEYS, ARGV)
  local parse_arguments = require("wait_queue.arguments").parse_arguments
  local get_time = require("lib.time").get_time
  local read_string = require("lib.values").read_string
  local struct = require("lib.struct").struct

  -- A format tag, the end of the pause, and the oldest request's arrival, next attempt and expiry. Its token follows.
  local LAYOUT, SIZE, FORMAT = "<I2I6I6I6I6", 26, 0x21FA

  --- Applies the call's operation to one key. Returns the reply's fields, or nothing for an unexpected format.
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
      local format_ttl = require("lib.time").format_ttl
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
      local reply_bad_state = require("lib.errors").reply_bad_state
      return reply_bad_state(KEYS[1])
    end
    reply[item * 4 - 3] = pause_ms or 0
    reply[item * 4 - 2] = other or -1
    reply[item * 4 - 1] = age_ms or 0
    reply[item * 4] = retry_ms or 0
  end
  return reply
end

register("sluice_wait_queue_check", scripts.wait_queue, "CHECK", { "no-writes" })
register("sluice_wait_queue_claim", scripts.wait_queue, "CLAIM", {})
register("sluice_wait_queue_yield", scripts.wait_queue, "YIELD", { "allow-oom" })
register("sluice_wait_queue_pause", scripts.wait_queue, "PAUSE", {})
register("sluice_wait_queue", scripts.wait_queue, nil, { "allow-oom" })

loaders["lib.room.records"] = function()
  -- Stores one record per visitor, and finds it by name or by ticket number.
  --
  -- Redis frees an expired key on its main thread, member by member, so a member per visitor would stall it when a large
  -- room is abandoned. Records are therefore packed into 65,536 buckets, which are the fields of the four roster hashes.
  -- A salted digest of the name gives the bucket (4 hexadecimal digits) and a fingerprint (16 more). The `line` hash maps
  -- each ticket to its bucket, in pages of 256 tickets.
  local struct = require("lib.struct").struct

  -- A record's status. The deadline of a WAITING or RETURNED visitor is their next poll, and that of an OFFERED one the
  -- expiry of the offer, both on the room's clock. For the last two it is the end of the session, in Unix time.
  -- RETURNED means skipped earlier and now ahead of the queue. HAS_PASS means that a caller caches the admission.
  local WAITING = 1
  local RETURNED = 2
  local OFFERED = 3
  local ADMITTED = 4
  local HAS_PASS = 5

  -- A record is the fingerprint, then the ticket, the status, the deadline and the remaining extension of the session.
  local RECORD_LAYOUT, RECORD_BYTES, FINGERPRINT_BYTES = ">I5I1I6I4", 32, 16
  local PAGE_TICKETS, BUCKET_NAME_BYTES = 256, 4



  local function get_shard(room, bucket)
    local code = string.byte(bucket)
    return room.shards[(code < 97 and code - 48 or code - 87) % 4 + 1]
  end

  --- Hashes the names of the call's visitors, and adds their buckets to the fields to read.
  local function locate_visitors(room, names)
    local salt, sha1hex, sub = string.format("%d:", room.salt), redis.sha1hex, string.sub
    local item_buckets, fingerprints = {}, {}
    for item = 1, #names do
      local digest = sha1hex(salt .. names[item])
      local bucket = sub(digest, 1, BUCKET_NAME_BYTES)
      local fields = get_shard(room, bucket).fields
      fields[#fields + 1] = bucket
      item_buckets[item] = bucket
      fingerprints[item] = sub(digest, -FINGERPRINT_BYTES)
    end
    room.item_buckets = item_buckets
    room.fingerprints = fingerprints
  end

  --- Reads the record at `visitor.start` into `visitor`.
  local function decode_record(room, visitor)
    visitor.ticket, visitor.status, visitor.deadline_ms, visitor.extension_ms =
      struct.unpack(RECORD_LAYOUT, room.buckets[visitor.bucket], visitor.start + FINGERPRINT_BYTES)
  end

  local function find_by_item(room, item)
    local visitor = { bucket = room.item_buckets[item], fingerprint = room.fingerprints[item] }
    local start = string.find(room.buckets[visitor.bucket], visitor.fingerprint, 1, true)
    if start and start % RECORD_BYTES == 1 then
      visitor.start = start
      decode_record(room, visitor)
    end
    return visitor
  end

  --- Stores a visitor's record, or removes it if `visitor.status` is nil. A removal moves the bucket's later records, so
  --- none may have happened since this one was read.
  local function write_record(room, visitor)
    local records, start = room.buckets[visitor.bucket], visitor.start
    if not visitor.status then
      visitor.start = nil
      room.buckets[visitor.bucket] = string.sub(records, 1, start - 1) .. string.sub(records, start + RECORD_BYTES)
      return
    end
    local head = start and string.sub(records, 1, start + FINGERPRINT_BYTES - 1) or records .. visitor.fingerprint
    visitor.start = start or #records + 1
    room.buckets[visitor.bucket] = head
      .. struct.pack(RECORD_LAYOUT, visitor.ticket, visitor.status, visitor.deadline_ms, visitor.extension_ms)
      .. string.sub(records, visitor.start + RECORD_BYTES)
  end

  local function read_page(room, ticket)
    local field = string.format("%d", math.floor(ticket / PAGE_TICKETS))
    local page = room.line_updates[field] or room.pages[field] or redis.call("HGET", room.line_key, field) or ""
    room.pages[field] = page
    return page, ticket % PAGE_TICKETS * BUCKET_NAME_BYTES, field
  end

  --- Maps consecutive tickets to buckets.
  local function index_tickets(room, ticket, entries)
    while entries ~= "" do
      local page, offset, field = read_page(room, ticket)
      local part = string.sub(entries, 1, PAGE_TICKETS * BUCKET_NAME_BYTES - offset)
      room.line_updates[field] = string.sub(page, 1, offset) .. part .. string.sub(page, offset + #part + 1)
      ticket = ticket + #part / BUCKET_NAME_BYTES
      entries = string.sub(entries, #part + 1)
    end
  end

  --- Deletes the page that ends with `ticket`, if one does. No ticket up to this one may be looked up again.
  local function delete_page(room, ticket)
    if (ticket + 1) % PAGE_TICKETS == 0 then
      room.line_updates[string.format("%d", (ticket + 1) / PAGE_TICKETS - 1)] = ""
    end
  end

  local function find_by_ticket(room, ticket)
    local page, offset = read_page(room, ticket)
    local bucket = string.sub(page, offset + 1, offset + BUCKET_NAME_BYTES)
    if not string.find(bucket, "^%x%x%x%x$") then
      return nil
    end
    local records = room.buckets[bucket]
    if not records then
      local shard = get_shard(room, bucket)
      records = redis.call("HGET", shard.key, bucket)
      if not records or #records % RECORD_BYTES ~= 0 then
        return nil
      end
      table.insert(shard.fields, bucket)
      shard.values[#shard.fields] = records
      room.buckets[bucket] = records
    end
    local packed_ticket, index = struct.pack(">I5", ticket), 0
    repeat
      index = string.find(records, packed_ticket, index + 1, true)
    until not index or index % RECORD_BYTES == FINGERPRINT_BYTES + 1
    if index then
      local visitor = { bucket = bucket, start = index - FINGERPRINT_BYTES }
      decode_record(room, visitor)
      return visitor
    end
  end

  --- Writes the buckets that have changed, with one HSET per shard.
  local function save_buckets(room)
    local buckets = room.buckets
    for _, shard in ipairs(room.shards) do
      local fields, values, arguments, count = shard.fields, shard.values, {}, 0
      for index = 2, #fields do
        local bucket = fields[index]
        local records = buckets[bucket]
        if records == "" then
          if values[index] then
            redis.call("HDEL", shard.key, bucket)
          end
        elseif records ~= values[index] then
          arguments[count + 1] = bucket
          arguments[count + 2] = records
          count = count + 2
        end
      end
      if count > 0 and values[1] then
        redis.call("HSET", shard.key, unpack(arguments))
      elseif count > 0 then
        redis.call("HSET", shard.key, "roster", "1", unpack(arguments))
        room.needs_ttl[shard.key] = true
      end
    end
  end

  return {
    WAITING = WAITING,
    RETURNED = RETURNED,
    OFFERED = OFFERED,
    ADMITTED = ADMITTED,
    HAS_PASS = HAS_PASS,
    RECORD_LAYOUT = RECORD_LAYOUT,
    RECORD_BYTES = RECORD_BYTES,
    FINGERPRINT_BYTES = FINGERPRINT_BYTES,
    locate_visitors = locate_visitors,
    decode_record = decode_record,
    find_by_item = find_by_item,
    find_by_ticket = find_by_ticket,
    write_record = write_record,
    index_tickets = index_tickets,
    delete_page = delete_page,
    save_buckets = save_buckets,
  }
end

loaders["lib.room.counter"] = function()
  -- An expiry counter counts slots that are each held until a deadline. Its sorted set has one member per deadline,
  -- "#<deadline>:<count>", so 100,000 sessions cost as little to expire, or for Redis to free, as a thousand.


  local function parse_member(member)
    local deadline_ms, count = string.match(member or "", "^#(%d+):(%d+)$")
    return tonumber(deadline_ms or 0), tonumber(count or 0)
  end

  local function create_counter(key, total, first_member)
    return { key = key, total = total, first_deadline_ms = total > 0 and parse_member(first_member) or nil, deltas = {} }
  end

  --- Counts the slots that have expired at `now_ms`, in at most `max_members` members.
  local function count_expired(counter, now_ms, max_members)
    if not counter.first_deadline_ms or counter.first_deadline_ms > now_ms then
      return 0, 0
    end
    local members = redis.call("ZRANGEBYSCORE", counter.key, "-inf", string.format("%d", now_ms), "LIMIT", 0, max_members)
    local slot_count = 0
    for _, member in ipairs(members) do
      slot_count = slot_count + select(2, parse_member(member))
    end
    return math.min(slot_count, counter.total), #members
  end

  local function free_expired(counter, now_ms)
    local slot_count, member_count = count_expired(counter, now_ms, 256)
    if member_count > 0 then
      redis.call("ZREMRANGEBYRANK", counter.key, 0, member_count - 1)
      counter.total = counter.total - slot_count
      counter.first_deadline_ms = counter.total > 0 and parse_member(redis.call("ZRANGE", counter.key, "0", "0")[1])
        or nil
    end
    return slot_count
  end

  -- Above this many slots, a deadline is rounded up by at most 0.4% of its distance, so that slots share members.
  local MAX_EXACT_SLOTS = 1024

  local function hold_slot(counter, deadline_ms, now_ms)
    local resolution_ms = 1
    while counter.total >= MAX_EXACT_SLOTS and resolution_ms * 512 < deadline_ms - now_ms do
      resolution_ms = resolution_ms * 2
    end
    deadline_ms = math.ceil(deadline_ms / resolution_ms) * resolution_ms
    counter.deltas[deadline_ms] = (counter.deltas[deadline_ms] or 0) + 1
    counter.total = counter.total + 1
    counter.first_deadline_ms = math.min(counter.first_deadline_ms or deadline_ms, deadline_ms)
    return deadline_ms
  end

  --- Frees a slot before its deadline.
  local function release_slot(counter, deadline_ms)
    counter.deltas[deadline_ms] = (counter.deltas[deadline_ms] or 0) - 1
    counter.total = math.max(0, counter.total - 1)
  end

  local function save_counter(room, counter)
    for deadline_ms, delta in pairs(counter.deltas) do
      if delta ~= 0 then
        local score = string.format("%d", deadline_ms)
        local old_member = redis.call("ZRANGEBYSCORE", counter.key, score, score, "LIMIT", "0", "1")[1]
        local count = select(2, parse_member(old_member)) + delta
        if old_member then
          redis.call("ZREM", counter.key, old_member)
        end
        if count > 0 then
          redis.call("ZADD", counter.key, score, string.format("#%d:%d", deadline_ms, count))
        end
        room.needs_ttl[counter.key] = true
      end
    end
  end

  return {
    create_counter = create_counter,
    count_expired = count_expired,
    free_expired = free_expired,
    hold_slot = hold_slot,
    release_slot = release_slot,
    save_counter = save_counter,
  }
end

loaders["lib.room.leftovers"] = function()
  --- Without a state, a key may be deleted only if an evicted room left it behind. Returns the first key that is not one.
  local function find_foreign_key(keys)
    for index = 2, #keys do
      local key = keys[index]
      local key_type = redis.call("TYPE", key).ok
      local is_leftover = index > 6 and key_type == "hash" and redis.call("HEXISTS", key, "roster") == 1
        or index <= 6 and key_type == "zset" and string.find(redis.call("ZRANGE", key, "0", "0")[1], "^#[%d:]+$")
      if key_type ~= "none" and not is_leftover then
        return key
      end
    end
  end

  return { find_foreign_key = find_foreign_key }
end

loaders["lib.room.state"] = function()
  -- Loads a room's settings and state, and saves them.
  local RECORD_BYTES = require("lib.room.records").RECORD_BYTES
  local create_counter = require("lib.room.counter").create_counter
  local format_ttl = require("lib.time").format_ttl
  local get_time = require("lib.time").get_time
  local locate_visitors = require("lib.room.records").locate_visitors
  local save_buckets = require("lib.room.records").save_buckets
  local struct = require("lib.struct").struct



  local MODE_OPEN, MODE_PAUSED, MODE_CLOSED = 0, 1, 2
  local DEFAULT_SESSION_MS, DEFAULT_PERIOD_MS = 600000, 60000

  -- A stored structure is its tag, then six bytes for each field.
  local SETTINGS = { tag = "RS1", "mode", "capacity", "rate", "period_ms" }
  local STATE = {
    tag = "RW1",
    "opening",
    "salt",
    "last_call_ms",
    "clock_ms", -- the room's clock, which leaves out periods without calls
    "expires_ms",
    "next_cleanup_ms",
    "oldest", -- the first ticket that may still have a record
    "head", -- the first ticket in the queue
    "tail", -- the next ticket to issue
    "shuffle_start", -- the first ticket that an early arrival may draw
    "scan_cursor", -- the next ticket in the queue to check for expiry
    "queue_length", -- the waiters from head to tail
    "offer_count",
    "session_count",
    "passes_end_ms", -- when the latest pass expires
    "blocked_until_ms", -- when the passes of the previous opening expire
    "window_end_ms", -- of the rate's period
    "window_used",
    "mean_session_ms",
    -- The configuration in the latest JOIN or CHECK.
    "capacity",
    "rate",
    "period_ms",
    "max_queue",
    "session_ms",
    "max_session_ms",
    "claim_ms",
    "away_ms",
    "opens_ms",
  }
  -- A separate, optional field of `line`, so that scripts of format version 1 can still read the state.
  local EXTENSION = { tag = "RX1", "grace_start_ms", "grace_end_ms", "overflow_end" }

  --- Copies the fields in `bytes` to `target`, or zeros if `bytes` is false.
  local function decode_fields(schema, bytes, target)
    if bytes and (#bytes ~= 3 + 6 * #schema or string.sub(bytes, 1, 3) ~= schema.tag) then
      return false
    end
    local values = bytes and { struct.unpack(">" .. string.rep("I6", #schema), bytes, 4) } or {}
    for index = 1, #schema do
      target[schema[index]] = values[index] or 0
    end
    return true
  end

  local function encode_fields(schema, source)
    local values = {}
    for index = 1, #schema do
      values[index] = source[schema[index]]
    end
    return schema.tag .. struct.pack(">" .. string.rep("I6", #schema), unpack(values))
  end

  --- Adopts a caller's configuration.
  local function apply_configuration(room, call)
    room.capacity = call.capacity or 0
    room.rate = call.rate or 0
    room.period_ms = call.period_ms or DEFAULT_PERIOD_MS
    room.max_queue = call.queue or 5000000
    room.session_ms = call.session_ms or DEFAULT_SESSION_MS
    room.max_session_ms = call.longest_ms or room.session_ms
    room.claim_ms = call.claim_ms or 20000
    room.away_ms = call.away_ms or 600000
    room.opens_ms = call.opens_ms or 0
  end

  --- Starts a new opening. It keeps the configuration, and admits nobody until the old opening's passes have expired.
  local function start_opening(room)
    if room.opening == 0 then
      apply_configuration(room, {})
    end
    local opening, salt, passes_end_ms = room.opening, room.salt, room.passes_end_ms
    for _, field in ipairs(STATE) do
      if field == "capacity" then
        break
      end
      room[field] = 0
    end
    decode_fields(EXTENSION, false, room)
    room.opening = math.max(room.now_ms, opening + 1)
    room.salt = tonumber(string.sub(redis.sha1hex(string.format("%d ", salt) .. room.get_entropy()), 1, 11), 16)
    room.last_call_ms = room.now_ms
    room.passes_end_ms = passes_end_ms
    room.blocked_until_ms = passes_end_ms
    room.offers = create_counter(room.keys[5], 0)
    room.sessions = create_counter(room.keys[6], 0)
    room.gap_count = 0
    room.returned_count = 0
    room.is_new = true
  end

  --- Runs a read command. For a key of another type it sets `room.bad_key` and returns false.
  local function read_key(room, command, key, ...)
    local reply = redis.pcall(command, key, ...)
    if type(reply) ~= "table" or not reply.err then
      return reply
    elseif not string.find(reply.err, "WRONGTYPE", 1, true) then
      return redis.call(command, key, ...) -- raises the error
    end
    room.bad_key = room.bad_key or key
    return false
  end

  --- Reads the buckets that `shard.fields` names.
  local function read_shard(room, shard)
    local fields, buckets = shard.fields, room.buckets
    local values = read_key(room, "HMGET", shard.key, unpack(fields)) or {}
    room.has_all_keys = room.has_all_keys and values[1]
    if room.is_new then
      values = {}
    end
    for index = 2, #fields do
      local records = values[index] or ""
      if #records % RECORD_BYTES ~= 0 then
        room.bad_key = room.bad_key or shard.key
      end
      buckets[fields[index]] = records
    end
    shard.values = values
  end

  --- Reads a room and the records of the call's visitors, and writes nothing. Every key is read, to check its type.
  --- The room is unusable if it has a `bad_key`.
  local function load_room(keys, call)
    local room = {
      keys = keys,
      line_key = keys[2],
      gaps_key = keys[3],
      returned_key = keys[4],
      settings = {},
      shards = {},
      buckets = {},
      pages = {},
      line_updates = {},
      needs_ttl = {},
    }
    local settings = read_key(room, "GET", keys[1])
    if not decode_fields(SETTINGS, settings, room.settings) or room.settings.mode > MODE_CLOSED then
      return { bad_key = keys[1] }
    end
    local line = read_key(room, "HMGET", keys[2], "state", "extension") or {}
    local is_valid = decode_fields(STATE, line[1], room) and decode_fields(EXTENSION, line[2], room)
    if is_valid and line[1] then
      is_valid = room.oldest <= room.head
        and room.head + room.queue_length <= room.tail
        and math.min(room.opening, room.period_ms, room.session_ms, room.claim_ms) > 0
    end
    if not is_valid then
      return { bad_key = room.bad_key or keys[2] }
    end
    room.gap_count = read_key(room, "ZCARD", keys[3])
    room.returned_count = read_key(room, "ZCARD", keys[4])
    local first_offer = (read_key(room, "ZRANGE", keys[5], "0", "0") or {})[1]
    local first_session = (read_key(room, "ZRANGE", keys[6], "0", "0") or {})[1]
    if not line[1] and not room.bad_key then
      local find_foreign_key = require("lib.room.leftovers").find_foreign_key
      room.bad_key = find_foreign_key(keys)
    end
    if room.bad_key then
      return room
    end
    room.has_all_keys = settings
      and line[1]
      and first_offer
      and first_session
      and room.gap_count * room.returned_count > 0

    local now_ms, microseconds = get_time(call)
    room.now_ms = math.max(now_ms, room.last_call_ms)
    room.get_entropy = function()
      return string.format("%d %d ", now_ms, microseconds) .. (call.visitor or "")
    end
    local was_evicted = room.session_count > 0 and not first_session or room.offer_count > 0 and not first_offer
    if was_evicted or room.now_ms >= room.expires_ms then
      start_opening(room)
    else
      room.offers = create_counter(keys[5], room.offer_count, first_offer)
      room.sessions = create_counter(keys[6], room.session_count, first_session)
    end

    for index = 1, 4 do
      room.shards[index] = { key = keys[6 + index], fields = { "roster" }, values = false }
    end
    if call.visitor then
      local names = call.each and call.each.visitor or {}
      for item = #names + 1, call.items do
        names[item] = call.visitor
      end
      locate_visitors(room, names)
    end
    for index = 1, 4 do
      read_shard(room, room.shards[index])
    end
    return room
  end

  --- Makes the call's first write, the only one that Redis refuses over maxmemory, and deletes an obsolete state.
  local function begin_write(room, needs_memory)
    if needs_memory then
      redis.call("HSETNX", room.line_key, "state", "") -- exists already, or is deleted below
    else
      redis.call("HDEL", room.line_key, "")
    end
    if room.is_new then
      redis.call("UNLINK", unpack(room.keys, 2))
    end
  end

  -- The keys outlive the last session and waiter by this much, so that the queue survives an outage.
  local RETENTION_MS = 3600000

  local function save_room(room, call)
    local keys = room.keys
    local min_expires_ms = room.now_ms + math.max(room.session_ms, call.session_ms or 0) + room.away_ms + RETENTION_MS
    local extends_ttl = room.expires_ms < min_expires_ms
    if extends_ttl then
      room.expires_ms = min_expires_ms + 60000
    end
    room.offer_count = room.offers.total
    room.session_count = room.sessions.total
    save_buckets(room)
    local arguments = { "state", encode_fields(STATE, room) }
    if room.has_new_extension then
      room.line_updates.extension = encode_fields(EXTENSION, room)
    end
    for field, value in pairs(room.line_updates) do
      if value == "" then
        redis.call("HDEL", room.line_key, field)
      else
        table.insert(arguments, field)
        table.insert(arguments, value)
      end
    end
    redis.call("HSET", room.line_key, unpack(arguments))
    for index = 2, (extends_ttl or next(room.needs_ttl)) and #keys or 0 do
      if extends_ttl or room.needs_ttl[keys[index]] then
        -- The keys expire a second apart, so that Redis does not free them all at once.
        redis.call("PEXPIRE", keys[index], format_ttl(call, room.expires_ms - room.now_ms + 1000 * (#keys - index)))
      end
    end
  end

  return {
    MODE_OPEN = MODE_OPEN,
    MODE_PAUSED = MODE_PAUSED,
    MODE_CLOSED = MODE_CLOSED,
    DEFAULT_SESSION_MS = DEFAULT_SESSION_MS,
    DEFAULT_PERIOD_MS = DEFAULT_PERIOD_MS,
    SETTINGS = SETTINGS,
    encode_fields = encode_fields,
    apply_configuration = apply_configuration,
    start_opening = start_opening,
    load_room = load_room,
    begin_write = begin_write,
    save_room = save_room,
  }
end

loaders["lib.room.limits"] = function()
  -- Advances a room in time, decides whether it has a free slot, and estimates waits.
  local MODE_OPEN = require("lib.room.state").MODE_OPEN
  local MODE_PAUSED = require("lib.room.state").MODE_PAUSED
  local free_expired = require("lib.room.counter").free_expired

  --- Computes the effective limits: an operator's, or else the configured ones.
  local function apply_settings(room)
    local settings, now_ms = room.settings, room.now_ms
    local rate_source = settings.period_ms > 0 and settings or room
    local period_ms = rate_source.period_ms
    room.limits = {
      capacity = settings.capacity > 0 and settings.capacity or room.capacity,
      rate = rate_source.rate,
      period_ms = period_ms,
      -- An offer counts against the rate. In a long period an unclaimed one is refunded, or absent waiters would use up
      -- the period. In a short one it is not, because open offers would then use up every period.
      refunds_offers = period_ms > 3 * room.claim_ms,
    }
    room.is_early = now_ms < room.opens_ms
    room.is_blocked = settings.mode ~= MODE_OPEN or room.is_early or now_ms < room.blocked_until_ms
    room.window_end_ms = math.min(room.window_end_ms, now_ms + period_ms)
    if now_ms >= room.window_end_ms then
      -- An offer that may be refunded to a period has to count in it.
      room.window_used = room.limits.refunds_offers and room.offers.total or 0
      room.window_end_ms = room.window_used > 0 and now_ms + period_ms or room.window_end_ms
    end
  end

  local function refund_offers(room, offer_count)
    if room.limits.refunds_offers then
      room.window_used = math.max(0, room.window_used - offer_count)
    end
  end

  --- Updates the moving average of the session length.
  local function record_session_length(room, length_ms, session_count)
    local mean_ms = room.mean_session_ms > 0 and room.mean_session_ms or room.session_ms
    room.mean_session_ms = math.max(1, math.floor(length_ms + (mean_ms - length_ms) * 0.95 ^ session_count))
  end

  --- Advances the room to the time of the call. Deadlines of waiters and offers are then compared with `room.cutoff_ms`.
  local function advance_clock(room)
    -- Every waiter polls once per claim window. After a longer period without calls, either Redis was unreachable or all
    -- have left. A grace period of one claim window tells which: nothing expires during it, and at its end the clock is
    -- past every earlier deadline.
    local idle_ms, claim_ms = room.now_ms - room.last_call_ms, room.claim_ms
    if idle_ms > 1.1 * claim_ms then
      room.grace_start_ms = room.clock_ms
      room.grace_end_ms = room.clock_ms + 3 * claim_ms
      room.clock_ms = room.clock_ms + 2 * claim_ms
      room.has_new_extension = true
    else
      room.clock_ms = room.clock_ms + math.min(idle_ms, claim_ms)
    end
    room.cutoff_ms = room.clock_ms < room.grace_end_ms and room.grace_start_ms or room.clock_ms
    room.last_call_ms = room.now_ms
    apply_settings(room)
    refund_offers(room, free_expired(room.offers, room.cutoff_ms))
    local expired_count = free_expired(room.sessions, room.now_ms)
    if expired_count > 0 then
      record_session_length(room, room.session_ms, expired_count)
    end
  end

  local function has_free_slot(room)
    local limits = room.limits
    return room.sessions.total + room.offers.total < limits.capacity
      and (limits.rate == 0 or room.window_used < limits.rate)
      and not room.is_blocked
  end

  --- Returns a function from a queue position to the estimated wait and the poll interval. It is valid until a slot is
  --- taken or freed.
  local function create_estimator(room)
    local limits, sessions, claim_ms, window_used = room.limits, room.sessions, room.claim_ms, room.window_used
    local capacity, rate, period_ms = limits.capacity, limits.rate, limits.period_ms
    local free_count = capacity - sessions.total - room.offers.total
    local mean_ms = room.mean_session_ms > 0 and room.mean_session_ms or room.session_ms
    local first_ms = math.min(sessions.first_deadline_ms and sessions.first_deadline_ms - room.now_ms or mean_ms, mean_ms)
    local elapsed_ms = window_used > 0 and room.now_ms + period_ms - room.window_end_ms or 0
    local batch_size, max_poll_ms = math.min(capacity, 1000), claim_ms
    if room.clock_ms < room.grace_end_ms and sessions.total == 0 and room.offers.total > 0 then
      max_poll_ms = math.min(claim_ms, room.grace_end_ms - room.clock_ms) -- the offers may all expire then
    end
    return function(position)
      local eta_ms, poll_ms = 0, claim_ms
      if position > free_count and capacity > 0 then
        eta_ms = first_ms + (position - 1 - free_count) * mean_ms / capacity
        eta_ms = eta_ms - eta_ms % 1
      end
      if rate > 0 then
        eta_ms = math.max(eta_ms, math.floor((window_used + position - 1) / rate) * period_ms - elapsed_ms)
      end
      if position <= 9 * batch_size then -- those near the head poll more often
        poll_ms = math.ceil(math.ceil(position / batch_size) * claim_ms / 10)
      end
      return eta_ms < 0 and 0 or eta_ms > 1e12 and 1e12 or eta_ms, poll_ms < max_poll_ms and poll_ms or max_poll_ms
    end
  end

  -- The values of a ticket's `state` and `notice`.
  local STATE_ABSENT = 0
  local STATE_ADMITTED = 1
  local STATE_WAITING = 2
  local STATE_CLOSED = 3
  local STATE_FULL = 4
  local NOTICE_MISSED_TURN, NOTICE_PAUSED = 1, 2
  local NOTICE_EARLY = 3

  local function get_notice(room, has_returned)
    return room.settings.mode == MODE_PAUSED and NOTICE_PAUSED or has_returned and NOTICE_MISSED_TURN or 0
  end

  return {
    STATE_ABSENT = STATE_ABSENT,
    STATE_ADMITTED = STATE_ADMITTED,
    STATE_WAITING = STATE_WAITING,
    STATE_CLOSED = STATE_CLOSED,
    STATE_FULL = STATE_FULL,
    NOTICE_EARLY = NOTICE_EARLY,
    apply_settings = apply_settings,
    refund_offers = refund_offers,
    record_session_length = record_session_length,
    advance_clock = advance_clock,
    has_free_slot = has_free_slot,
    create_estimator = create_estimator,
    get_notice = get_notice,
  }
end

loaders["lib.room.overflow"] = function()
  -- Counts the gaps that do not fit in the `gaps` set, in a radix tree over ticket numbers. A node is the field
  -- "<level>:<index>" of `line`. For each of its 64 children it stores the number of gaps in the children before it.
  local struct = require("lib.struct").struct

  local FAN_OUT = 64
  local LEVEL_COUNT = 7 -- covers every 40-bit ticket number

  local function read_node(room, level, child)
    local field = string.format("%d:%d", level, math.floor(child / FAN_OUT))
    room.nodes = room.nodes or {}
    local node = room.nodes[field]
    if not node then
      local bytes = redis.call("HGET", room.line_key, field)
      bytes = bytes and #bytes == 5 * FAN_OUT and bytes or string.rep("\0", 5 * FAN_OUT)
      node = { struct.unpack(">" .. string.rep("I5", FAN_OUT), bytes) }
      room.nodes[field] = node
    end
    return node
  end

  --- Counts the tree's gaps from ticket `first` up to, but not including, ticket `last`.
  local function count_overflow(room, first, last)
    local count, level = 0, 1
    while first < last do
      count = count
        + read_node(room, level, last)[last % FAN_OUT + 1]
        - read_node(room, level, first)[first % FAN_OUT + 1]
      first = math.floor(first / FAN_OUT)
      last = math.floor(last / FAN_OUT)
      level = level + 1
    end
    return count
  end

  local function update_overflow(room, ticket, delta)
    room.overflow_end = math.max(room.overflow_end, ticket + 1)
    room.has_new_extension = true
    for level = 1, LEVEL_COUNT do
      local node = read_node(room, level, ticket)
      for index = ticket % FAN_OUT + 2, FAN_OUT do
        node[index] = node[index] + delta
      end
      node.is_changed = true
      ticket = math.floor(ticket / FAN_OUT)
    end
  end

  --- Deletes the nodes that end with `ticket`. No ticket up to this one may be counted again.
  local function delete_nodes(room, ticket)
    local level, next_child = 1, ticket + 1
    while room.overflow_end > 0 and next_child % FAN_OUT == 0 do
      next_child = next_child / FAN_OUT
      room.line_updates[string.format("%d:%d", level, next_child - 1)] = ""
      level = level + 1
    end
  end

  local function save_nodes(room)
    for field, node in pairs(room.nodes or {}) do
      if node.is_changed then
        room.line_updates[field] = struct.pack(">" .. string.rep("I5", FAN_OUT), unpack(node, 1, FAN_OUT))
      end
    end
  end

  return {
    count_overflow = count_overflow,
    update_overflow = update_overflow,
    delete_nodes = delete_nodes,
    save_nodes = save_nodes,
  }
end

loaders["lib.room.position"] = function()
  --- Returns the position of a ticket in the queue: its distance from the head, minus the gaps that those who left have
  --- made, plus those who have returned after being skipped.
  local function get_queue_position(room, ticket)
    local head, queue_length = room.head, room.queue_length
    local position = ticket - head + 1
    if room.gap_count > 0 then
      position = position - redis.call("ZCOUNT", room.gaps_key, "-inf", string.format("%d", ticket))
    end
    if room.overflow_end > head then
      local count_overflow = require("lib.room.overflow").count_overflow
      position = math.max(1, position - count_overflow(room, head, ticket))
    end
    return room.returned_count + (position < queue_length and position or queue_length)
  end

  return { get_queue_position = get_queue_position }
end

loaders["lib.room.slots"] = function()
  -- Holds and frees the slots of offers and sessions.
  local ADMITTED = require("lib.room.records").ADMITTED
  local HAS_PASS = require("lib.room.records").HAS_PASS
  local OFFERED = require("lib.room.records").OFFERED
  local hold_slot = require("lib.room.counter").hold_slot
  local record_session_length = require("lib.room.limits").record_session_length
  local refund_offers = require("lib.room.limits").refund_offers
  local release_slot = require("lib.room.counter").release_slot

  --- Reserves a slot for a waiter, or moves the deadline of their offer.
  local function offer_slot(room, visitor, deadline_ms)
    if visitor.status == OFFERED then
      release_slot(room.offers, visitor.deadline_ms)
    else
      room.window_end_ms = room.window_used == 0 and room.now_ms + room.limits.period_ms or room.window_end_ms
      room.window_used = room.window_used + 1
    end
    visitor.status = OFFERED
    visitor.deadline_ms = hold_slot(room.offers, deadline_ms, room.clock_ms)
  end

  local function start_session(room, visitor, session_ms, max_session_ms)
    visitor.status = ADMITTED
    visitor.deadline_ms = hold_slot(room.sessions, room.now_ms + session_ms, room.now_ms)
    visitor.extension_ms = math.max(0, room.now_ms + max_session_ms - visitor.deadline_ms)
  end

  local function extend_session(room, visitor)
    local old_end_ms = visitor.deadline_ms
    local end_ms = math.min(room.now_ms + room.session_ms, old_end_ms + visitor.extension_ms)
    if end_ms > old_end_ms then
      release_slot(room.sessions, old_end_ms)
      visitor.deadline_ms = hold_slot(room.sessions, end_ms, room.now_ms)
      visitor.extension_ms = math.max(0, visitor.extension_ms - (visitor.deadline_ms - old_end_ms))
    end
  end

  --- Frees the visitor's slot, if they have one: at once, or when their pass has expired.
  local function free_slot(room, visitor)
    local deadline_ms, now_ms = visitor.deadline_ms, room.now_ms
    if visitor.status == OFFERED and deadline_ms > room.cutoff_ms then
      release_slot(room.offers, deadline_ms)
      refund_offers(room, 1)
    elseif visitor.status >= ADMITTED and deadline_ms > now_ms then
      release_slot(room.sessions, deadline_ms)
      if visitor.status == HAS_PASS and room.passes_end_ms > now_ms then
        hold_slot(room.sessions, math.min(deadline_ms, room.passes_end_ms), now_ms)
      end
      record_session_length(room, math.max(0, room.max_session_ms - visitor.extension_ms - (deadline_ms - now_ms)), 1)
    end
  end

  return {
    offer_slot = offer_slot,
    start_session = start_session,
    extend_session = extend_session,
    free_slot = free_slot,
  }
end

loaders["lib.room.queue"] = function()
  -- Changes the order of the waiters. Tickets are numbered in order of arrival.
  local ADMITTED = require("lib.room.records").ADMITTED
  local OFFERED = require("lib.room.records").OFFERED
  local RETURNED = require("lib.room.records").RETURNED
  local WAITING = require("lib.room.records").WAITING
  local count_overflow = require("lib.room.overflow").count_overflow
  local delete_nodes = require("lib.room.overflow").delete_nodes
  local delete_page = require("lib.room.records").delete_page
  local find_by_ticket = require("lib.room.records").find_by_ticket
  local free_slot = require("lib.room.slots").free_slot
  local has_free_slot = require("lib.room.limits").has_free_slot
  local index_tickets = require("lib.room.records").index_tickets
  local offer_slot = require("lib.room.slots").offer_slot
  local update_overflow = require("lib.room.overflow").update_overflow
  local write_record = require("lib.room.records").write_record

  -- Keeps `gaps` and `returned` small enough for Redis to free at once.
  local MAX_SET_SIZE = 8192
  -- How many tickets one call examines to fill slots (enough for all of its items), and to find expired records.
  local MAX_OFFER_STEPS, MAX_CLEANUP_STEPS = 128, 32

  local function add_member(room, key, ticket)
    local score = string.format("%d", ticket)
    room.needs_ttl[key] = true
    return redis.call("ZADD", key, score, "#" .. score)
  end

  local function add_gap(room, ticket)
    if room.gap_count < MAX_SET_SIZE then
      room.gap_count = room.gap_count + add_member(room, room.gaps_key, ticket)
    else
      update_overflow(room, ticket, 1)
    end
  end

  local function remove_gap(room, ticket)
    if room.gap_count > 0 and redis.call("ZREM", room.gaps_key, string.format("#%d", ticket)) == 1 then
      room.gap_count = room.gap_count - 1
      return true
    elseif room.overflow_end > ticket and count_overflow(room, ticket, ticket + 1) > 0 then
      update_overflow(room, ticket, -1)
      return true
    end
    return false
  end

  local function remove_gaps_before_head(room)
    if room.gap_count > 0 then
      local max_score = string.format("(%d", room.head)
      room.gap_count = room.gap_count - redis.call("ZREMRANGEBYSCORE", room.gaps_key, "-inf", max_score)
    end
  end

  --- Swaps the newest ticket with a random early arrival's, possibly itself. That is one step of the Fisher-Yates
  --- shuffle, so every order is equally likely and no work remains when the room opens.
  local function shuffle_ticket(room, visitor)
    local first, last = math.max(room.shuffle_start, room.head), visitor.ticket
    local digest = redis.sha1hex(string.format("%d %d ", room.salt, last) .. room.get_entropy())
    local drawn = first + tonumber(string.sub(digest, 1, 12), 16) % (last - first + 1)
    if drawn >= last then
      return
    end
    local displaced = find_by_ticket(room, drawn)
    if displaced then
      displaced.ticket = last
      write_record(room, displaced)
      index_tickets(room, last, displaced.bucket)
    end
    if not (displaced and displaced.status == WAITING) and remove_gap(room, drawn) then
      add_gap(room, last)
    end
    visitor.ticket = drawn
    index_tickets(room, drawn, visitor.bucket)
  end

  --- Issues a ticket to a visitor who has no record.
  local function enqueue_visitor(room, visitor)
    if room.queue_length == 0 then
      room.head = room.tail
      remove_gaps_before_head(room)
    end
    visitor.ticket = room.tail
    visitor.status = WAITING
    visitor.deadline_ms = room.clock_ms
    visitor.extension_ms = 0
    index_tickets(room, room.tail, visitor.bucket)
    room.tail = room.tail + 1
    room.queue_length = room.queue_length + 1
    if room.is_early then
      shuffle_ticket(room, visitor)
    else
      room.shuffle_start = room.tail
    end
  end

  --- Moves a visitor who was skipped, or whose offer expired, ahead of the queue. Such visitors are ordered by ticket.
  --- While `returned` is full they wait directly behind it.
  local function restore_skipped(room, visitor)
    if
      visitor.status == WAITING and visitor.ticket < room.head
      or visitor.status == OFFERED and visitor.deadline_ms <= room.cutoff_ms
    then
      visitor.status = WAITING
      if room.returned_count < MAX_SET_SIZE then
        visitor.status = RETURNED
        room.returned_count = room.returned_count + add_member(room, room.returned_key, visitor.ticket)
      end
    end
  end

  --- Releases a visitor's queue position or slot, and clears `visitor.status`.
  local function release_visitor(room, visitor)
    if visitor.status == RETURNED then
      local member = string.format("#%d", visitor.ticket)
      room.returned_count = room.returned_count - redis.call("ZREM", room.returned_key, member)
    elseif visitor.status == WAITING and visitor.ticket >= room.head then
      room.queue_length = math.max(0, room.queue_length - 1)
      add_gap(room, visitor.ticket)
    else
      free_slot(room, visitor)
    end
    visitor.status = nil
  end

  --- Removes the record of a visitor whose session has ended, or whose poll is overdue by `away_ms`.
  local function remove_if_expired(room, visitor)
    local expiry_ms = visitor.status >= ADMITTED and room.now_ms or room.cutoff_ms - room.away_ms
    if visitor.deadline_ms > expiry_ms then
      return false
    end
    release_visitor(room, visitor)
    write_record(room, visitor)
    return true
  end

  --- Removes the first ticket from the queue.
  local function dequeue_ticket(room)
    if room.returned_count > 0 then
      local ticket = tonumber(string.match(redis.call("ZPOPMIN", room.returned_key)[1], "^#(%d+)$") or room.tail)
      room.returned_count = room.returned_count - 1
      local visitor = find_by_ticket(room, ticket)
      return visitor and visitor.status == RETURNED and visitor or nil
    end
    local visitor = find_by_ticket(room, room.head)
    local is_waiting = visitor and visitor.status == WAITING
    room.head = room.head + 1
    room.queue_length = math.min(room.queue_length - (is_waiting and 1 or 0), room.tail - room.head)
    return is_waiting and visitor or nil
  end

  --- Offers free slots to the first waiters, and skips those whose poll is overdue by two claim windows. No offer lasts
  --- beyond that time either, so waiters who left together delay the others only once.
  local function fill_slots(room)
    local old_head = room.head
    room.offer_steps = room.offer_steps or 0
    while room.queue_length + room.returned_count > 0 and has_free_slot(room) do
      if room.offer_steps == MAX_OFFER_STEPS then
        room.has_backlog = true
        break
      end
      room.offer_steps = room.offer_steps + 1
      local visitor = dequeue_ticket(room)
      if visitor then
        local skip_ms = visitor.deadline_ms + 2 * room.claim_ms
        if room.cutoff_ms < skip_ms then
          offer_slot(room, visitor, math.min(math.max(room.clock_ms, visitor.deadline_ms) + room.claim_ms, skip_ms))
          write_record(room, visitor)
        elseif visitor.status == RETURNED then
          visitor.status = WAITING
          write_record(room, visitor)
        end
      end
    end
    if room.head > old_head then
      remove_gaps_before_head(room)
    end
  end

  --- Removes expired records before the head, oldest first.
  local function clean_dequeued(room, max_steps)
    for _ = 1, max_steps do
      if room.oldest >= room.head then
        return false
      end
      local visitor = find_by_ticket(room, room.oldest)
      if visitor and not remove_if_expired(room, visitor) then
        return false
      end
      delete_page(room, room.oldest)
      delete_nodes(room, room.oldest)
      room.oldest = room.oldest + 1
    end
    return true
  end

  --- Continues a cyclic scan of the queue for expired records.
  local function clean_queue(room)
    local has_removed = false
    for _ = 1, math.min(MAX_CLEANUP_STEPS, room.tail - room.head) do
      if room.scan_cursor < room.head or room.scan_cursor >= room.tail then
        room.scan_cursor = room.head
      end
      local visitor = find_by_ticket(room, room.scan_cursor)
      has_removed = visitor and remove_if_expired(room, visitor) or has_removed
      room.scan_cursor = room.scan_cursor + 1
    end
    return has_removed
  end

  --- Removes some expired records, and schedules the next clean-up: at once if there may be more, or else in a second.
  local function remove_expired(room, call)
    local has_more = clean_dequeued(room, MAX_CLEANUP_STEPS + call.items)
    room.next_cleanup_ms = (clean_queue(room) or has_more) and room.now_ms or room.now_ms + 1000
  end

  return {
    enqueue_visitor = enqueue_visitor,
    restore_skipped = restore_skipped,
    release_visitor = release_visitor,
    remove_if_expired = remove_if_expired,
    fill_slots = fill_slots,
    remove_expired = remove_expired,
  }
end

loaders["lib.room.transitions"] = function()
  -- Every change of a visitor's status, for JOIN, CHECK, ADMIT and LEAVE.
  local ADMITTED = require("lib.room.records").ADMITTED
  local HAS_PASS = require("lib.room.records").HAS_PASS
  local NOTICE_EARLY = require("lib.room.limits").NOTICE_EARLY
  local OFFERED = require("lib.room.records").OFFERED
  local RETURNED = require("lib.room.records").RETURNED
  local STATE_ABSENT = require("lib.room.limits").STATE_ABSENT
  local STATE_ADMITTED = require("lib.room.limits").STATE_ADMITTED
  local STATE_FULL = require("lib.room.limits").STATE_FULL
  local STATE_WAITING = require("lib.room.limits").STATE_WAITING
  local create_estimator = require("lib.room.limits").create_estimator
  local decode_record = require("lib.room.records").decode_record
  local enqueue_visitor = require("lib.room.queue").enqueue_visitor
  local extend_session = require("lib.room.slots").extend_session
  local fill_slots = require("lib.room.queue").fill_slots
  local find_by_item = require("lib.room.records").find_by_item
  local get_notice = require("lib.room.limits").get_notice
  local get_queue_position = require("lib.room.position").get_queue_position
  local has_free_slot = require("lib.room.limits").has_free_slot
  local offer_slot = require("lib.room.slots").offer_slot
  local release_slot = require("lib.room.counter").release_slot
  local release_visitor = require("lib.room.queue").release_visitor
  local remove_if_expired = require("lib.room.queue").remove_if_expired
  local restore_skipped = require("lib.room.queue").restore_skipped
  local save_counter = require("lib.room.counter").save_counter
  local save_nodes = require("lib.room.overflow").save_nodes
  local start_session = require("lib.room.slots").start_session
  local write_record = require("lib.room.records").write_record

  local function find_unexpired(room, item)
    local visitor = find_by_item(room, item)
    if visitor.status then
      remove_if_expired(room, visitor)
    end
    return visitor
  end

  --- Stores the deadline of a waiter's next poll, and returns their ticket without its `opening`.
  local function reply_waiting(room, visitor)
    local position, notice = 1, get_notice(room, visitor.status == RETURNED)
    local eta_ms, poll_ms
    if room.is_early then
      position = 0 -- it would change, and would tell the visitor whether to leave and draw again
      eta_ms = room.opens_ms - room.now_ms
      poll_ms = math.min(room.claim_ms, eta_ms + math.ceil(room.claim_ms / 10))
      notice = NOTICE_EARLY
    else
      if visitor.status ~= OFFERED and visitor.ticket < room.head then
        local rank = redis.call("ZRANK", room.returned_key, string.format("#%d", visitor.ticket))
        position = (rank or room.returned_count) + 1
      elseif visitor.status ~= OFFERED then
        position = get_queue_position(room, visitor.ticket)
      end
      eta_ms, poll_ms = create_estimator(room)(position)
    end
    if visitor.status == OFFERED then
      offer_slot(room, visitor, room.clock_ms + poll_ms + room.claim_ms)
    else
      visitor.deadline_ms = room.clock_ms + poll_ms
    end
    write_record(room, visitor)
    return STATE_WAITING, position, eta_ms, room.has_backlog and 0 or poll_ms, 0, notice
  end

  local function reply_admitted(room, call, visitor)
    if call.pass_ms then
      visitor.status = HAS_PASS
      room.passes_end_ms = math.max(room.passes_end_ms, math.min(room.now_ms + call.pass_ms, visitor.deadline_ms))
    end
    write_record(room, visitor)
    return STATE_ADMITTED, 0, 0, 0, visitor.deadline_ms - room.now_ms, 0
  end

  --- Handles one item of JOIN or CHECK.
  local function poll_visitor(room, call, item)
    local visitor = find_unexpired(room, item)
    if visitor.status then
      restore_skipped(room, visitor)
    elseif call.operation == "CHECK" then
      return STATE_ABSENT, 0, 0, 0, 0, 0
    else
      if room.queue_length + room.returned_count >= room.max_queue then
        fill_slots(room)
        if room.queue_length + room.returned_count >= room.max_queue then
          return STATE_FULL, 0, 0, room.claim_ms, 0, 0
        end
      end
      enqueue_visitor(room, visitor)
    end
    if visitor.status < OFFERED and has_free_slot(room) then
      visitor.deadline_ms = room.clock_ms
      write_record(room, visitor)
      fill_slots(room)
      decode_record(room, visitor)
    end
    -- An offer cannot be claimed if the room has since been paused, or its capacity lowered.
    if visitor.status == OFFERED and room.sessions.total < room.limits.capacity and not room.is_blocked then
      release_slot(room.offers, visitor.deadline_ms)
      start_session(room, visitor, room.session_ms, room.max_session_ms)
    elseif visitor.status >= ADMITTED then
      extend_session(room, visitor)
    else
      return reply_waiting(room, visitor)
    end
    return reply_admitted(room, call, visitor)
  end

  --- Handles ADMIT.
  local function admit_visitor(room, call)
    local visitor = find_unexpired(room, 1)
    if not visitor.status then
      enqueue_visitor(room, visitor) -- clean-up finds a record by its ticket
    end
    if visitor.status < ADMITTED then
      release_visitor(room, visitor)
      local max_session_ms = call.longest_ms or call.session_ms or room.max_session_ms
      start_session(room, visitor, call.session_ms or room.session_ms, max_session_ms)
    end
    local reply = { reply_admitted(room, call, visitor) }
    table.insert(reply, room.opening)
    return reply
  end

  --- Handles LEAVE.
  local function remove_visitors(room, call)
    local reply = {}
    for item = 1, call.items do
      local visitor = find_unexpired(room, item)
      reply[item] = visitor.status and 1 or 0
      if visitor.status == HAS_PASS then -- pcall, because an ACL may deny the channel
        redis.pcall("PUBLISH", room.line_key, "LEAVE " .. (call.each and call.each.visitor[item] or call.visitor))
      end
      if visitor.status then
        release_visitor(room, visitor)
        write_record(room, visitor)
      end
    end
    return reply
  end

  --- Offers the slots that are free after the call's items, and writes what only transitions change.
  local function finish_transitions(room)
    fill_slots(room)
    save_counter(room, room.offers)
    save_counter(room, room.sessions)
    save_nodes(room)
  end

  return {
    poll_visitor = poll_visitor,
    admit_visitor = admit_visitor,
    remove_visitors = remove_visitors,
    finish_transitions = finish_transitions,
  }
end

loaders["lib.room.visitors"] = function()
  -- JOIN, CHECK, LEAVE and ADMIT. In a busy room nearly every item is a waiter who keeps waiting, or a newcomer who joins
  -- the tail. Those two are handled here, and the code for all other cases is defined only when a call needs it.
  local FINGERPRINT_BYTES = require("lib.room.records").FINGERPRINT_BYTES
  local MODE_CLOSED = require("lib.room.state").MODE_CLOSED
  local RECORD_BYTES = require("lib.room.records").RECORD_BYTES
  local RECORD_LAYOUT = require("lib.room.records").RECORD_LAYOUT
  local STATE_CLOSED = require("lib.room.limits").STATE_CLOSED
  local STATE_WAITING = require("lib.room.limits").STATE_WAITING
  local WAITING = require("lib.room.records").WAITING
  local advance_clock = require("lib.room.limits").advance_clock
  local apply_configuration = require("lib.room.state").apply_configuration
  local begin_write = require("lib.room.state").begin_write
  local create_estimator = require("lib.room.limits").create_estimator
  local get_notice = require("lib.room.limits").get_notice
  local get_queue_position = require("lib.room.position").get_queue_position
  local has_free_slot = require("lib.room.limits").has_free_slot
  local index_tickets = require("lib.room.records").index_tickets
  local save_room = require("lib.room.state").save_room
  local struct = require("lib.struct").struct

  --- Answers items from `first_item` on, for as long as each is a waiter in the queue or a newcomer at its tail. The room
  --- must be open for queueing, with waiters and without a free slot.
  local function poll_waiters(room, call, first_item, reply)
    local buckets, item_buckets, fingerprints = room.buckets, room.item_buckets, room.fingerprints
    local head, old_tail, clock_ms, expiry_ms = room.head, room.tail, room.clock_ms, room.cutoff_ms - room.away_ms
    local find, sub, pack_fields, unpack_fields = string.find, string.sub, struct.pack, struct.unpack
    local notice, opening, is_join = get_notice(room, false), room.opening, call.operation == "JOIN"
    local estimate_wait, new_buckets, record_ends = nil, {}, {}
    local item, item_count = first_item, call.items
    while item <= item_count do
      local bucket = item_buckets[item]
      local records, after = buckets[bucket], ""
      local position, before
      local start = records ~= "" and find(records, fingerprints[item], 1, true)
      if start then
        local ticket, status, deadline_ms = unpack_fields(RECORD_LAYOUT, records, start + FINGERPRINT_BYTES)
        if status ~= WAITING or ticket < head or deadline_ms <= expiry_ms or start % RECORD_BYTES ~= 1 then
          break
        end
        position = get_queue_position(room, ticket)
        before = sub(records, 1, start + FINGERPRINT_BYTES + 5) -- up to the deadline
        if start + RECORD_BYTES < #records then
          after = sub(records, start + RECORD_BYTES)
        end
      else
        local ticket, queue_length = room.tail, room.queue_length + 1
        position = room.returned_count + queue_length
        if not is_join or position > room.max_queue then
          break
        end
        room.tail = ticket + 1
        room.queue_length = queue_length
        new_buckets[ticket - old_tail + 1] = bucket
        before = records .. fingerprints[item] .. pack_fields(">I5I1", ticket, WAITING)
      end
      estimate_wait = estimate_wait or create_estimator(room)
      local eta_ms, poll_ms = estimate_wait(position)
      local record_end = record_ends[poll_ms]
      if not record_end then
        record_end = pack_fields(">I6I4", clock_ms + poll_ms, 0)
        record_ends[poll_ms] = record_end
      end
      buckets[bucket] = before .. record_end .. after
      local last = item * 7
      reply[last - 6] = STATE_WAITING
      reply[last - 5] = position
      reply[last - 4] = eta_ms
      reply[last - 3] = poll_ms
      reply[last - 2] = 0
      reply[last - 1] = notice
      reply[last] = opening
      item = item + 1
    end
    if new_buckets[1] then
      index_tickets(room, old_tail, table.concat(new_buckets))
      room.shuffle_start = room.tail
    end
    return item
  end

  --- Defines the transitions, once per call.
  local function load_transitions(room)
    if not room.transitions then
      local remove_expired = require("lib.room.queue").remove_expired
      local poll_visitor = require("lib.room.transitions").poll_visitor
      local admit_visitor = require("lib.room.transitions").admit_visitor
      local remove_visitors = require("lib.room.transitions").remove_visitors
      local finish_transitions = require("lib.room.transitions").finish_transitions
      room.transitions = {
        remove_expired = remove_expired,
        poll_visitor = poll_visitor,
        ADMIT = admit_visitor,
        LEAVE = remove_visitors,
        finish_transitions = finish_transitions,
      }
    end
    return room.transitions
  end

  --- Handles JOIN and CHECK.
  local function poll_visitors(room, call)
    local reply, item = {}, 1
    while item <= call.items do
      if room.queue_length > 0 and not room.is_early and not has_free_slot(room) then
        item = poll_waiters(room, call, item, reply)
      end
      if item <= call.items then
        local last = item * 7
        reply[last - 6], reply[last - 5], reply[last - 4], reply[last - 3], reply[last - 2], reply[last - 1] =
          load_transitions(room).poll_visitor(room, call, item)
        reply[last] = room.opening
        item = item + 1
      end
    end
    return reply
  end

  local function serve_visitors(room, call)
    local operation = call.operation
    if call.capacity then
      apply_configuration(room, call)
    end
    if room.settings.mode == MODE_CLOSED or room.is_new and operation == "LEAVE" then
      local fields = operation == "LEAVE" and { 0 } or { STATE_CLOSED, 0, 0, room.claim_ms, 0, 0, room.opening }
      for index = #fields + 1, #fields * call.items do
        fields[index] = fields[index - (operation == "LEAVE" and 1 or 7)]
      end
      return fields
    end
    begin_write(room, operation == "JOIN")
    advance_clock(room)
    if room.now_ms >= room.next_cleanup_ms then
      load_transitions(room).remove_expired(room, call)
    end
    local reply = (call.capacity and poll_visitors or load_transitions(room)[operation])(room, call)
    if room.transitions then -- otherwise no slot is free
      room.transitions.finish_transitions(room)
    end
    save_room(room, call)
    return reply
  end

  return { serve_visitors = serve_visitors }
end

loaders["lib.room.operator"] = function()
  -- The operations on a room as a whole. A change takes effect in the visitors' next calls.
  local DEFAULT_PERIOD_MS = require("lib.room.state").DEFAULT_PERIOD_MS
  local MODE_CLOSED = require("lib.room.state").MODE_CLOSED
  local MODE_OPEN = require("lib.room.state").MODE_OPEN
  local MODE_PAUSED = require("lib.room.state").MODE_PAUSED
  local SETTINGS = require("lib.room.state").SETTINGS
  local apply_configuration = require("lib.room.state").apply_configuration
  local apply_settings = require("lib.room.limits").apply_settings
  local begin_write = require("lib.room.state").begin_write
  local count_expired = require("lib.room.counter").count_expired
  local create_estimator = require("lib.room.limits").create_estimator
  local encode_fields = require("lib.room.state").encode_fields
  local save_room = require("lib.room.state").save_room
  local start_opening = require("lib.room.state").start_opening

  local function get_status(room)
    apply_settings(room)
    local settings, limits, waiter_count = room.settings, room.limits, room.queue_length + room.returned_count
    room.sessions.total = room.sessions.total - count_expired(room.sessions, room.now_ms, 2500)
    return {
      settings.mode,
      room.sessions.total,
      room.offers.total,
      waiter_count,
      (create_estimator(room)(waiter_count + 1)),
      limits.capacity,
      limits.rate,
      limits.period_ms,
      settings.capacity > 0 and 1 or 0,
      settings.period_ms > 0 and 1 or 0,
      room.capacity,
      room.rate,
      room.period_ms,
      math.max(0, room.opens_ms - room.now_ms),
      room.is_new and 0 or room.opening,
    }
  end

  local function update_settings(room, call)
    local settings, operation = room.settings, call.operation
    if operation == "PAUSE" then
      settings.mode = math.max(settings.mode, MODE_PAUSED) -- a closed room stays closed
    elseif operation == "RESUME" then
      settings.mode = MODE_OPEN
    elseif operation == "CLOSE" then
      settings.mode = MODE_CLOSED
    end
    if call.capacity or call.setting == "CAPACITY" then
      settings.capacity = call.capacity or 0
    end
    if call.rate or call.setting == "RATE" then
      settings.rate = call.rate or 0
      settings.period_ms = call.rate and (call.period_ms or DEFAULT_PERIOD_MS) or 0
    end
    if settings.mode == MODE_OPEN and settings.capacity == 0 and settings.period_ms == 0 then
      redis.call("DEL", room.keys[1])
    else
      redis.call("SET", room.keys[1], encode_fields(SETTINGS, settings))
    end
  end

  local function operate_room(room, call)
    local operation = call.operation
    local purges = not room.is_new and (operation == "RESET" or operation == "CLOSE" or operation == "DELETE")
    if purges then
      start_opening(room)
    end
    if operation == "DELETE" then
      redis.call("UNLINK", unpack(room.keys))
      room.settings = { mode = MODE_OPEN, capacity = 0, rate = 0, period_ms = 0 }
      apply_configuration(room, {})
    elseif operation ~= "SHOW" then
      begin_write(room, false)
      update_settings(room, call)
      if purges then
        save_room(room, call)
        room.is_new = false
      end
    end
    if purges then -- pcall, because an ACL may deny the channel
      redis.pcall("PUBLISH", room.line_key, string.format("OPENING %d", room.opening))
    end
    return get_status(room)
  end

  return { operate_room = operate_room }
end

loaders["waiting_room.arguments"] = function()
  local parse_value = require("lib.arguments").parse_value

  --- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
  local function parse_arguments(keys, argv)
    local operation, index, item_count, err = argv[1] == "JOIN" and argv[1] or string.upper(argv[1] or ""), 2, 1, nil
    local call = { operation = operation, items = nil, visitor = nil, capacity = nil, rate = nil, period_ms = nil, queue = nil }
    if operation == "JOIN" or operation == "CHECK" then
      call.visitor, err = parse_value(argv[2], err, "visitor", "text", 1, 512)
      call.capacity, err = parse_value(argv[3], err, "capacity", "integer", 1, 10000000)
      index = 4
    elseif operation == "LEAVE" or operation == "ADMIT" then
      call.visitor, err = parse_value(argv[2], err, "visitor", "text", 1, 512)
      index = 3
    elseif operation == "UNSET" then
      call.setting, err = parse_value(argv[2], err, "setting", "choice", "CAPACITY|RATE", nil)
      index = 3
    elseif operation ~= "SHOW" and operation ~= "PAUSE" and operation ~= "RESUME" and operation ~= "CLOSE" and operation ~= "RESET" and operation ~= "DELETE" and operation ~= "SET" then
      err = "the operation must be JOIN|CHECK|LEAVE|ADMIT|SHOW|PAUSE|RESUME|CLOSE|RESET|DELETE|SET|UNSET, not '" .. string.sub(argv[1] or "", 1, 40) .. "'"
    end
    if not err and (#keys ~= 10) then
      err = string.format("%s takes the keys (settings, line, gaps, returned, offers, sessions, roster0, roster1, roster2, roster3), for at most %d item(s), and got %d key(s)", operation, (operation ~= "JOIN" and operation ~= "CHECK" and operation ~= "LEAVE" and 1 or 128), #keys)
    end
    if argv[index] and not err then
      -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
      local function get_option(keyword)
        if keyword == "RATE" and (operation == "JOIN" or operation == "CHECK" or operation == "SET") then return "rate", "integer", 0, 10000000 end
        if keyword == "PERIOD" and (operation == "JOIN" or operation == "CHECK" or operation == "SET") then return "period_ms", "integer", 1, 86400000 end
        if keyword == "QUEUE" and (operation == "JOIN" or operation == "CHECK") then return "queue", "integer", 1, 5000000 end
        if keyword == "SESSION" and (operation == "JOIN" or operation == "CHECK" or operation == "ADMIT") then return "session_ms", "integer", 1, 2592000000 end
        if keyword == "LONGEST" and (operation == "JOIN" or operation == "CHECK" or operation == "ADMIT") then return "longest_ms", "integer", 1, 2592000000 end
        if keyword == "CLAIM" and (operation == "JOIN" or operation == "CHECK") then return "claim_ms", "integer", 10, 3600000 end
        if keyword == "AWAY" and (operation == "JOIN" or operation == "CHECK") then return "away_ms", "integer", 1, 2592000000 end
        if keyword == "OPENS" and (operation == "JOIN" or operation == "CHECK") then return "opens_ms", "integer", 0, 9000000000000 end
        if keyword == "PASS" and (operation == "JOIN" or operation == "CHECK") then return "pass_ms", "integer", 1, 60000 end
        if keyword == "ITEMS" and (operation == "JOIN" or operation == "CHECK" or operation == "LEAVE") then return "items", "integer", 1, 128 end
        if keyword == "NOW" then return "now_ms", "integer", 0, 9000000000000 end
        if keyword == "VISITOR" and (operation == "JOIN" or operation == "CHECK" or operation == "LEAVE" or operation == "ADMIT") then return "visitor", "text", 1, 512, true end
        if keyword == "CAPACITY" and operation == "SET" then return "capacity", "integer", 1, 10000000 end
      end
      local parse_options = require("lib.arguments").parse_options
      index, err = parse_options(call, keys, argv, index, item_count, get_option)
      err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
    end
    call.items = call.items or 1
    if err then
      local reply_bad_argument = require("lib.errors").reply_bad_argument
      return call, reply_bad_argument(err)
    end
    return call
  end

  return { parse_arguments = parse_arguments }
end

function scripts.waiting_room(KEYS, ARGV)
  local DEFAULT_SESSION_MS = require("lib.room.state").DEFAULT_SESSION_MS
  local load_room = require("lib.room.state").load_room
  local parse_arguments = require("waiting_room.arguments").parse_arguments
  local reply_bad_argument = require("lib.errors").reply_bad_argument

  local call, err = parse_arguments(KEYS, ARGV)
  if err then
    return err
  elseif call.longest_ms and call.longest_ms < (call.session_ms or DEFAULT_SESSION_MS) then
    return reply_bad_argument("longest_ms must be at least session_ms")
  elseif call.operation == "SET" and not call.rate and (call.period_ms or not call.capacity) then
    return reply_bad_argument("SET needs CAPACITY or RATE, and PERIOD goes with RATE")
  end

  local room = load_room(KEYS, call)
  if room.bad_key then
    local reply_bad_state = require("lib.errors").reply_bad_state
    return reply_bad_state(room.bad_key)
  elseif room.has_all_keys then -- if a key is absent, Redis itself refuses the call while its slot migrates
    local check_slot_stable = require("lib.migration").check_slot_stable
    err = check_slot_stable(KEYS[1])
    if err then
      return err
    end
  end

  local serve_visitors = require("lib.room.visitors").serve_visitors
  if call.visitor then
    return serve_visitors(room, call)
  end

  local operate_room = require("lib.room.operator").operate_room
  return operate_room(room, call)
end

register("sluice_waiting_room_join", scripts.waiting_room, "JOIN", {})
register("sluice_waiting_room_check", scripts.waiting_room, "CHECK", { "allow-oom" })
register("sluice_waiting_room_leave", scripts.waiting_room, "LEAVE", { "allow-oom" })
register("sluice_waiting_room_admit", scripts.waiting_room, "ADMIT", { "allow-oom" })
register("sluice_waiting_room_show", scripts.waiting_room, "SHOW", { "no-writes" })
register("sluice_waiting_room_pause", scripts.waiting_room, "PAUSE", { "allow-oom" })
register("sluice_waiting_room_resume", scripts.waiting_room, "RESUME", { "allow-oom" })
register("sluice_waiting_room_close", scripts.waiting_room, "CLOSE", { "allow-oom" })
register("sluice_waiting_room_reset", scripts.waiting_room, "RESET", { "allow-oom" })
register("sluice_waiting_room_delete", scripts.waiting_room, "DELETE", { "allow-oom" })
register("sluice_waiting_room_set", scripts.waiting_room, "SET", { "allow-oom" })
register("sluice_waiting_room_unset", scripts.waiting_room, "UNSET", { "allow-oom" })
register("sluice_waiting_room", scripts.waiting_room, nil, { "allow-oom" })

register("sluice_version", function()
  return { "0.2.0", "caa7e93e48d3a975b284974aa7676627b4f2691e" }
end, nil, { "no-writes", "allow-stale" })
