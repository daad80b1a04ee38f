-- Code generated from lua/src/multi_limit.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
multi_limit: Several limits at once: all are charged, or none.

Each RULE has one key, which it shares with the script of that algorithm. On a cluster the keys need a common hash tag.
For a cost that is known only afterwards, RESERVE an estimate and SETTLE the real one.

The algorithm IN_FLIGHT limits concurrent requests. Its limit is the number of slots, up to 1,000,000, and its period is
a slot's lease. A request takes one slot under its HOLDER, extends the lease with RENEW, and frees the slot with RELEASE
or SETTLE.

The algorithm BAN guards the rule before it. Each refusal by that rule counts as COST violations, and CHARGE counts
failures. After `limit` violations (up to 1,000) within the period, BAN refuses for its DURATION. SETUSED with COST 0
ends the ban. SETTLE takes the rules and keys of RESERVE without the bans.

  redis-cli --eval multi_limit.lua {org7}:ada {org7}:all , TAKE RULE SLIDING_LOG 5 60000 RULE TOKEN_BUCKET 10 60000

Keys
  state...: One key per rule, in order. The set of keys may repeat, up to 1,000 keys, for one independent decision each.
      There, a set with a key of an unexpected type or format answers `0 -1 0 0` and that key's number.
  reservation: Only for RESERVE and SETTLE, as the last of each set: a key used for no other reservation. One that was
      made on other keys, or in another order, has an unexpected format.

Operations
  TAKE [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [WITHTIME] [HOLDER text] [OVERDRAW]: Takes every rule's cost,
      if all fit. Reply: verdict. Not safe to resend. Items per call: at most 1000.
  PEEK [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [WITHTIME]: Says whether TAKE would pass. Reply: verdict.
      Writes nothing. Items per call: at most 1000.
  RESERVE [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [HOLDER text] [KEEP ms]: TAKE, with a record of the costs.
      Left unsettled, they stay charged. While the reservation is open, repeating the call charges nothing. Reply:
      verdict. Not safe to resend. Items per call: at most 1000.
  SETTLE [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [HOLDER text]: With the keys and rules of RESERVE and the
      real costs, corrects the charges, once. An overrun is charged now, even past the capacity. What was not used is
      returned as far as it still counts, and never to a leaky bucket. Reply: verdict. Safe to resend. Items per call:
      at most 1000.
  CHARGE [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [AGE ms] [CLAMP]: Charges every rule's cost, whether or not
      it fits. It takes no slot. Reply: verdict. Not safe to resend. Items per call: at most 1000.
  SETUSED [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms]: Replaces each rule's state by one in which its cost has
      just been used. Reply: verdict. Not safe to resend. Items per call: at most 1000.
  RENEW [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [HOLDER text]: Extends the leases of the holder's IN_FLIGHT
      slots. Reply: verdict. Safe to resend. Items per call: at most 1000.
  RELEASE [ITEMS n] [RULE ...] [DETAIL] [WITHDEBT] [NOW ms] [HOLDER text]: Frees the holder's IN_FLIGHT slots. Reply:
      verdict. Safe to resend. Items per call: at most 1000.
  RULE <algorithm> <limit> <period_ms> [COST n] [BURST n] [REFILL CONTINUOUS|INTERVAL] [QUEUE n] [WITHIN ms] [ALIGN ms]
      [FROM ms] [UNTIL ms] [DURATION ms] [MAXDURATION ms]: One rule, with the options of its algorithm.

Arguments
  algorithm (TOKEN_BUCKET|LEAKY_BUCKET|FIXED_WINDOW|SLIDING_LOG|SLIDING_COUNTER|IN_FLIGHT|BAN): The rule's algorithm.
  limit (1 to 1000000000000; EACH LIMIT): Units per period. When it changes, the units already used carry over.
  period_ms (1 to 31622400000; EACH PERIOD): The period, up to 366 days.
  cost (0 to 1000000000000; EACH COST): The rule's units. Default 1. In TAKE, PEEK and RESERVE, at most its capacity.
  burst (1 to 1000000000000; EACH BURST): The bucket's capacity. Default: the limit. It must refill within 100 years.
  refill (CONTINUOUS|INTERVAL): INTERVAL adds `limit` at once, each whole period after the bucket was drawn from full.
      Default CONTINUOUS.
  queue (0 to 1000000000000; EACH QUEUE): How many units may wait behind the one that is leaving. Default: the limit.
      The queue must drain within 100 years.
  within_ms (0 to 9000000000000; EACH WITHIN): Refuses a request whose turn would come later than this, so that a caller
      who cannot wait leaves no gap.
  align_ms (-9000000000000 to 9000000000000; EACH ALIGN): Windows start at this offset + k × period, not at the first
      request.
  from_ms (0 to 9000000000000; EACH FROM): With UNTIL, for calendar quotas: the start of the current window. If the
      call's time is outside the two, the answer is a BADARG that ends with that time.
  until_ms (1 to 9000000000000; EACH UNTIL): The end of the current window, at most 366 days after FROM.
  duration_ms (1 to 31622400000): For BAN, how long the first ban lasts. Default: the period.
  maxduration_ms (1 to 31622400000): For BAN, each further ban lasts twice as long, up to this. The next ban is a first
      one again once this long, and at least one period, has passed since the last one ended. Default: DURATION.
  items (1 to 1000): How many sets there are. Needed, ahead of the rules, only if there is an EACH.
  rule (may repeat): One to 16 rules, besides up to 16 bans.
  detail (no value): Appends three integers per rule: its remaining, its wait_ms (0 unless it refused), its reset_ms.
  withdebt (no value): Lets `remaining` be negative where more than the capacity is used.
  now_ms (0 to 9000000000000): Unix time that replaces the server's clock for this call: for tests, simulation, and
      servers that refuse TIME. Keys then live one real minute longer.
  withtime (no value): Appends the time of the call, once, after the last reply.
  holder (1 to 60 bytes; EACH HOLDER): Names the request that holds the IN_FLIGHT slots. Make it random, and new for
      each request.
  overdraw (no value): A cost above the capacity is a refusal, and each rule that refuses is charged anyway.
  keep_ms (1 to 31622400000): How long a reservation can be settled. Default one day.
  age_ms (0 to 9000000000000; EACH AGE): How long ago the units were used. They are charged only as far as they still
      count.
  clamp (no value): Charges no more than remains, so that no rule goes into debt.

Reply: verdict
  allowed: 1 or 0. A refused request costs nothing under any rule. For SETTLE, 0 means that the reservation was settled
      before, or has expired. For RELEASE and RENEW, 0 means that a slot was not held.
  remaining: The minimum that any rule has left.
  wait_ms: Refused: the minimum wait after which this request passes; for IN_FLIGHT, at most a second. Allowed: how long
      to delay it (0, except in leaky buckets).
  reset_ms: The minimum wait after which every rule is back at capacity.
  refused_by: Counting from 1, the refusing rule with the longest wait; else 0.

Cost
  One TIME per call, one read per key, and one write per changed key. A sliding log costs what it does alone, and
  IN_FLIGHT two reads and two writes.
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
    local function reply_bad_argument(message)
      return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
    end

    return call, reply_bad_argument(err)
  end
  return call
end

-- Several algorithms need these. Imported here, the shipped script contains each of them once.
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

-- Returns the time of the take that a refund or a late charge concerns, no later than `time_ms`. A take from before
-- the server's clock stepped back has no valid time, and counts as very old.
local function get_take_time(rule, time_ms)
  local at_ms = rule.at_ms or time_ms
  return at_ms > time_ms + 60000 and not rule.now_ms and 0 or math.min(at_ms, time_ms)
end

-- Adds to a count of units, up to the most that a record can store.
local function add_units(used, units)
  return math.min(used + units, 2 ^ 40 - 1)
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

-- Returns the functions of a rule's algorithm. Those that only adjust usage are defined if `is_adjusting` is set.
local function load_algorithm(name, is_adjusting)
  if name == "TOKEN_BUCKET" or name == "LEAKY_BUCKET" then
    -- Returns the capacity, and an error if the rule is invalid.
    local function check_bucket(rule)
      local limit = rule.limit
      local capacity = rule.is_leaky and (rule.queue or limit) + 1 or rule.burst or limit
      if capacity > limit and multiply_divide(capacity, rule.period_ms, limit - 1, limit) > 36525 * 86400000 then
        return capacity, string.format("a capacity of %d would take over 100 years to refill", capacity)
      end
      return capacity
    end

    local RECORD_SIZE = 27

    local TOKEN_BUCKET_FORMAT, LEAKY_BUCKET_FORMAT = 0x01FA, 0x02FA

    -- Refills a bucket for `elapsed_ms`. It lacks `used` tokens, and `progress` ÷ period_ms of the next one is back.
    local function refill_tokens(used, progress, elapsed_ms, limit, period_ms)
      local refilled_tokens, new_progress = multiply_divide(elapsed_ms, limit, progress, period_ms)
      if refilled_tokens >= used then
        return 0, 0
      end
      return used - refilled_tokens, new_progress
    end

    -- Returns the time until `tokens` more are back: (tokens × period_ms - progress) ÷ limit, rounded up.
    local function get_refill_ms(tokens, progress, limit, period_ms)
      return (multiply_divide(tokens - 1, period_ms, period_ms - progress + limit - 1, limit))
    end

    -- Returns the wait for `tokens` under either kind of refill, plus `lag_ms`. It is at most 200 years.
    local function get_wait_ms(rule, limit, tokens, progress, lag_ms)
      if tokens <= 0 then
        return 0
      end
      local wait_ms = rule.refill == "INTERVAL" and math.ceil(tokens / limit) * rule.period_ms - progress
        or get_refill_ms(tokens, progress, limit, rule.period_ms)
      return wait_ms + lag_ms < 6324480000000 and wait_ms + lag_ms or 6324480000000
    end

    -- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
    -- The limit is stored because time passes at the rate that held then. Under INTERVAL, `progress` is the time since the
    -- last refill.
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
        -- The highest limit before the last change of limit, the time of that change, and until when it matters. Then the
        -- lowest `used` and its `progress` since the marks of open reservations were updated, and until when those matter.
        local HISTORY_LAYOUT, HISTORY_SIZE = "<I5I6I6I5I5I6", 33

        -- Brings the history behind a record up to date. Returns it ("" if it is not needed, nil if it is malformed), and
        -- how long it must be kept.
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

    local methods = { read = read_string, write = write_record, decide = decide_bucket, check = check_bucket }
    if is_adjusting then
      -- Returns the tokens that were refilled between two times at `limit`, and a fraction as `progress` has it.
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

      -- Charges units even past the capacity, less what has been refilled since they were used.
      local function charge_bucket(rule, time_ms, used, progress, history)
        local refilled = count_refilled(rule, rule.limit, get_take_time(rule, time_ms), time_ms, time_ms - progress)
        return add_units(used, math.max(0, rule.cost - refilled)), progress, history
      end

      -- Returns `tokens` and `fraction` ÷ period_ms of one more to the bucket.
      local function return_tokens(rule, used, progress, tokens, fraction)
        local carry = fraction > 0 and progress + fraction >= rule.period_ms and 1 or 0
        if used <= tokens + carry then
          return 0, 0
        end
        return used - tokens - carry, progress + fraction - carry * rule.period_ms
      end

      -- The exact refund is at most the lowest `used` since the take. The record has no history of `used` between the take
      -- and the last write, so the refund is a lower bound: the units taken, less all that was refilled in that time.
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

      methods.charge = charge_bucket
      if name == "TOKEN_BUCKET" then
        -- The top mark's level, the scale, and the longest KEEP of any reservation precede the marks.
        local STACK_LAYOUT, STACK_SIZE, MARK_LAYOUT, MARK_SIZE, MAX_MARKS = "<I7I5I5", 17, "<I6I7I4", 17, 1024

        local function convert_to_level(rule, scale, used, progress)
          local fraction = rule.refill == "INTERVAL" and 0 or scale > 1 and progress or progress > 0 and 1 or 0
          return math.max(0, math.min(used * scale - fraction, 2 ^ 52))
        end

        -- Lowers the level of the mark at `index`, and of all later ones, by up to `amount`. Returns by how much.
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

        -- The highest limit before the last change of limit, the time of that change, and until when it matters. Then the
        -- lowest `used` and its `progress` since the marks of open reservations were updated, and until when those matter.
        local HISTORY_LAYOUT, HISTORY_SIZE = "<I5I6I6I5I5I6", 33

        -- Reads the stack, and lowers it to the lowest `used` since it was written.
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

        -- Marks a reservation of rule.cost units, which is about to be taken, and sets rule.mark_time_ms.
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

        -- Ends a reservation of rule.taken units at rule.mark_time_ms, whose real cost was rule.settled.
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

        methods.refund, methods.reserve, methods.settle = refund_bucket, add_mark, settle_mark
      end
    end
    return methods
  elseif name == "FIXED_WINDOW" then
    -- Returns the capacity, and an error if the rule is invalid.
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

    local RECORD_SIZE = 27

    local WINDOW_FORMAT = 0x03FA

    -- Returns the end of a window whose first request comes at `time_ms`.
    local function get_window_end(rule, time_ms)
      if rule.until_ms then
        return math.max(time_ms + 1, rule.until_ms)
      end
      return time_ms + rule.period_ms - (time_ms - (rule.align_ms or time_ms)) % rule.period_ms
    end

    -- Decides one request: returns allowed, remaining, wait_ms and reset_ms, then the record and TTL to write, if any.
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

    local methods = { read = read_string, write = write_record, decide = decide_window, check = check_window }
    if is_adjusting then
      -- Charges units even past the limit, unless the window that they were used in has ended.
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

      -- Returns units that were taken in the current window.
      local function refund_window(rule, time_ms, used, opened_at_ms, ends_at_ms)
        local is_current = get_take_time(rule, time_ms) >= opened_at_ms
        return is_current and math.max(0, used - (rule.cost or 1)) or used, opened_at_ms, ends_at_ms
      end

      methods.charge, methods.refund = charge_window, refund_window
    end
    return methods
  elseif name == "SLIDING_COUNTER" then
    local RECORD_SIZE = 27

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

    -- Charges units to the window that they were used in, even past the limit.
    local function charge_counter(rule, time_ms, used, previous, starts_at_ms)
      local at_ms = get_take_time(rule, time_ms)
      if at_ms >= starts_at_ms then
        return add_units(used, rule.cost), previous
      end
      return used, at_ms >= starts_at_ms - rule.period_ms and add_units(previous, rule.cost) or previous
    end

    -- Returns units to the window that they were taken in.
    local function refund_counter(rule, time_ms, used, previous, starts_at_ms)
      local at_ms, units = get_take_time(rule, time_ms), rule.cost or 1
      if at_ms >= starts_at_ms then
        return math.max(0, used - units), previous
      end
      return used, at_ms >= starts_at_ms - rule.period_ms and math.max(0, previous - units) or previous
    end

    return {
      read = read_string,
      write = write_record,
      decide = decide_counter,
      charge = charge_counter,
      refund = refund_counter,
    }
  elseif name == "SLIDING_LOG" then
    local RECORD_SIZE = 27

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

    local methods = { read = read_log, write = write_log, decide = decide_log }
    if is_adjusting then
      -- Charges units even past the limit, unless they have expired. They count from their time, or from the newest entry's.
      local function charge_log(rule, time_ms, log)
        local at_ms, units = get_take_time(rule, time_ms), add_units(log.used, rule.cost) - log.used
        if units > 0 and at_ms > time_ms - rule.period_ms then
          append_units(log, units, log.used > 0 and math.max(at_ms, log.newest_ms) or at_ms)
        end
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

      methods.charge, methods.refund = charge_log, refund_log
    end
    return methods
  elseif name == "BAN" then
    local function charge_ban(rule)
      return rule.cost
    end

    local function check_ban(rule)
      rule.duration_ms = rule.duration_ms or rule.period_ms
      return 1000000000000,
        rule.limit > 1000 and "the limit of BAN is at most 1000"
          or rule.maxduration_ms and rule.maxduration_ms < rule.duration_ms and "MAXDURATION must be at least DURATION"
          or nil
    end

    -- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
    local function format_ttl(call, lifetime_ms)
      return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
    end

    -- A format tag, the time of the write, the end of the last ban, and the number of bans. Then follows the time of each
    -- violation since that ban, oldest first.
    local BAN_LAYOUT, BAN_SIZE, BAN_FORMAT, VIOLATION_LAYOUT, VIOLATION_SIZE = "<I2I6I6I1", 15, 0x20FA, "<I6", 6

    -- Refuses while the subject is banned. `adjust` returns how many violations to count; none count during a ban.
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

    return { read = read_string, write = write_record, decide = decide_ban, check = check_ban, charge = charge_ban }
  end
  -- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
  local function format_ttl(call, lifetime_ms)
    return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
  end

  -- Every member starts with this, which tells the set from any other.
  local SLOT_TAG = "\250\8"

  -- Decides one request. Nobody knows when a slot will be released, so a refusal names a wait of at most a second.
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

  -- Returns the member that expires first and its score, in a table that is empty if the key is absent. Returns "" if
  -- the key has another type or format.
  local function read_slots(key)
    local first = redis.pcall("ZRANGE", key, "0", "0", "WITHSCORES")
    if first.err then
      return string.find(first.err, "WRONGTYPE", 1, true) and "" or redis.call("ZRANGE", key, "0", "0", "WITHSCORES")
    end
    return first[1] and string.sub(first[1], 1, #SLOT_TAG) ~= SLOT_TAG and "" or first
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

  return { read = read_slots, write = write_slots, decide = decide_slots, release = release_slot, renew = renew_slot }
end

-- Gives `call` the arguments of one item.
local function select_item(call, item)
  for name, values in pairs(call.each) do
    call[name] = values[item]
  end
end

-- Gives a rule the arguments and capacity of one set. Returns an error if they are invalid.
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

-- Binds the call's rules to their algorithms. Returns an error if a rule or key of any set is invalid.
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

-- Decides one rule, and keeps the result in it. Returns whether it passes (nil for a bad record), and its wait.
local function decide_rule(rule, now_ms, cost, is_take, adjust)
  local allowed, remaining, wait_ms, reset_ms, new_record, ttl =
    rule.methods.decide(rule, rule.record, now_ms, cost, is_take, adjust, rule.key)
  rule.remaining, rule.wait_ms, rule.reset_ms, rule.new_record, rule.ttl =
    remaining, allowed and 0 or wait_ms, reset_ms, new_record, ttl
  return allowed, wait_ms
end

-- TAKE and PEEK, and the decision of RESERVE.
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

-- The reply for a key that has an unexpected type or format.
local function reply_bad_state(key)
  return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
end

-- Runs an operation on each set of `width` keys.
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

-- Returns the time of the call in Unix milliseconds, and the microseconds within that millisecond.
local function get_time(call)
  if call.now_ms then
    return call.now_ms, 0
  end
  local time = redis.call("TIME")
  local microseconds = time[2] + 0
  return time[1] * 1000 + (microseconds - microseconds % 1000) / 1000, microseconds % 1000
end

local function reply_bad_argument(message)
  return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
end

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

-- Reads each rule's state without changing it. Returns the number of a rule whose record is bad, if any.
local function inspect_rules(rules, now_ms)
  for index = 1, #rules do
    if decide_rule(rules[index], now_ms, 0, false) == nil then
      return index
    end
    rules[index].wait_ms, rules[index].new_record = 0, nil
  end
end

if has_reservation then
  -- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
  local function format_ttl(call, lifetime_ms)
    return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
  end

  -- Under the tag of format version 1, token buckets have no mark for the reservation.
  local RESERVATION_TAG, UNMARKED_TAG, DIGEST_END = "\250\7", "\250\6", 18
  local TIMES_LAYOUT, COSTS_START = "<I6I5", 30
  -- A cost and the time of its mark, which is later than the take's if the clock had stepped back; or only a cost.
  local MARKED_COST_LAYOUT, MARKED_COST_SIZE, COST_LAYOUT, COST_SIZE = "<I5I6", 11, "<I5", 5

  -- Returns the digest of a set's keys, and its reservation: false unless that is open, and nil if its key is bad.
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

  -- RESERVE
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

  -- SETTLE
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

  return decide_sets(KEYS, width, call, now_ms, operation == "RESERVE" and reserve_set or settle_set)
end

if operation == "TAKE" then
  -- TAKE with OVERDRAW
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

  return decide_sets(KEYS, width, call, now_ms, overdraw_set)
end

-- CHARGE and SETUSED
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

-- RELEASE and RENEW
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

return decide_sets(
  KEYS,
  width,
  call,
  now_ms,
  (operation == "CHARGE" or operation == "SETUSED") and charge_set or update_slots
)
