-- Code generated from lua/src/refusals.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
refusals: The subjects that a limiter has refused most often.

Clients count refusals in memory and add them here in batches. The key keeps the 5,000 highest counts, so a count is a
lower bound once more subjects than that were refused.

  redis-cli --eval refusals.lua sluice:refusals:api:500000 , ADD SUBJECT user:42 3

Keys
  counts: A sorted set. It expires two hours after the last ADD.

Operations
  ADD [SUBJECT ...]: Adds to the subjects' counts. Reply: size. Not safe to resend. Items per call: at most 1.
  TOP: Reads the 1,000 highest counts. Reply: ranking. Writes nothing. Items per call: at most 1.
  SUBJECT <name> <count>: One subject.

Arguments
  name (1 to 3200 bytes): The subject.
  count (1 to 1000000000000): How many refusals to add.
  subject (may repeat): One to 1,000 subjects.

Reply: size
  subject_count: How many subjects the key holds.

Reply: ranking
  counts: Subjects and their counts, alternating, highest count first.

Cost
  One ZINCRBY per subject.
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
