-- Code generated from lua/src/policy.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
policy: The stored policy of one limiter: plans, assignments, overrides and grants, with a log of changes.

The script stores entries and decides no request. A client loads them with SCAN, keeps its copy current with CHANGES,
and passes the rule that applies to a limiter script. Each write also publishes an empty message on a channel that has
the name of the key. docs/policy.md describes the entries.

  redis-cli --eval policy.lua sluice:policy:api , SET ENTRY override:org:7 VALUE 500/min FOR 86400000

Keys
  policy: A hash that holds the entries and the log. It has no TTL.

Operations
  SET [ENTRY ...] [NOW ms]: Writes or deletes entries, all or none. It also deletes some expired entries. Reply: update.
      Not safe to resend. Items per call: at most 1.
  GRANT <field> <units> [FOR ms] [NOW ms]: Adds units to a grant, which expires at the later of the two times. Reply:
      balance. Not safe to resend. Items per call: at most 1.
  DRAW <field> <units> [PARTIAL] [NOW ms]: Takes units from a grant, if it has that many. Reply: balance. Not safe to
      resend. Items per call: at most 1.
  RETURN <field> <units> [NOW ms]: Gives drawn units back, unless the grant has expired or was deleted. Reply: balance.
      Not safe to resend. Items per call: at most 1.
  BALANCE <field> [NOW ms]: Reads a grant. Reply: balance. Writes nothing. Items per call: at most 1.
  SCAN <cursor>: Reads a page of the entries. Reply: page. Writes nothing. Items per call: at most 1.
  CHANGES <cursor> [NOW ms]: Reads the entries that changed after a position in the log. Reply: changes. Writes nothing.
      Items per call: at most 1.
  ENTRY <field> [VALUE text] [FOR ms] [UNTIL ms] [NX]: One entry. Without VALUE, it is deleted.

Arguments
  field (6 to 3200 bytes): The entry's name: `plan:`, `assign:`, `override:`, `grant:`, `default:` or `reset:`, then a
      name.
  value (1 to 1536 bytes): A rule's text; for `assign:`, the name of a plan that exists; for `grant:`, a balance.
  for_ms (1 to 3155760000000): The entry expires after this long.
  until_ms (1 to 9000000000000): The entry expires at this Unix time.
  nx (no value): Leaves an existing entry unchanged.
  entry (may repeat): One to 500 entries.
  now_ms (0 to 9000000000000): Unix time that replaces the server's clock for this call: for tests, simulation, and
      servers that refuse TIME. Keys then live one real minute longer.
  units (0 to 1000000000000): A number of units.
  partial (no value): Takes what there is, if the balance is below `units`.
  cursor (1 to 64 bytes): The `cursor` of the previous reply, or 0 to start.

Reply: update
  changed: How many entries were created, changed or deleted.

Reply: balance
  complete: 0 if fewer than `units` were added or taken; else 1.
  units: How many units were added or taken.
  balance: The grant's units after the call.

Reply: page
  cursor: The cursor of the next page, or 0 after the last.
  entries: Fields and stored values, alternating. A stored value is the Unix time in ms at which the entry expires (0
      for never), a space, and the value.

Reply: changes
  cursor: The position in the log that this reply reaches.
  status: `current`; `more` if further changes follow; or `reload` if the log does not contain the given cursor, because
      it is too old or Redis has lost writes. Then SCAN, and continue from this reply's cursor.
  entries: As in SCAN, with an empty value for a deleted entry.
  entry_count: How many entries exist. A copy that is `current` and has another count must reload.
  time: The server's Unix time in ms.

Cost
  A few hash commands per entry. SCAN and CHANGES read about 1,000 entries at most.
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

-- The reply for a key that has an unexpected type or format.
local function reply_bad_state(key)
  return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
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

local LOG_SIZE = 4096

local function format_log_field(version)
  return string.format("#%d", version % LOG_SIZE)
end

local function is_entry_field(field)
  return string.sub(field, 1, 1) ~= "#"
end

local function open_store(key)
  if redis.call("EXISTS", key) == 0 then
    return { key = key, version = 0, scan_cursor = "0" }
  end
  local head = redis.call("TYPE", key).ok == "hash" and redis.call("HGET", key, "#head")
  local version, scan_cursor = string.match(head or "", "^1 (%d+) (%d+)$")
  return version and { key = key, version = tonumber(version, 10), scan_cursor = scan_cursor }
end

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

local function parse_entry(stored, now_ms)
  local digits, value = string.match(stored or "", "^(%d+) (.*)$")
  local expires_at_ms = tonumber(digits or "0", 10)
  return (expires_at_ms == 0 or now_ms < expires_at_ms) and value or nil, expires_at_ms
end

local function read_entry(store, field)
  return parse_entry(redis.call("HGET", store.key, field), store.now_ms)
end

local function format_entry(value, expires_at_ms)
  return string.format("%d ", expires_at_ms) .. value
end

local function append_log(store, field)
  store.version = store.version + 1
  local cursor = string.format("%d-%d%03d ", store.version, store.now_ms, store.microseconds)
  redis.call("HSET", store.key, format_log_field(store.version), cursor .. field)
end

-- Ends every call that has used append_log.
local function commit_changes(store)
  redis.call("HSET", store.key, "#head", string.format("1 %d %s", store.version, store.scan_cursor))
  redis.pcall("PUBLISH", store.key, "") -- the ACL may deny it, and clients poll anyway
end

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
  -- Examines about `field_count` fields, continuing where the previous call stopped.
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

  delete_expired(store, 10 + 2 * #entries)
  commit_changes(store)
end
return { changed_count }
