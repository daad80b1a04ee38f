-- Code generated from lua/src/waiting_room.lua. DO NOT EDIT. Sluice, under the MIT licence.
--[=[
waiting_room: Admits visitors in order of arrival, and never more at once than a capacity.

A visitor calls JOIN, and calls again after `poll_ms` until admitted. These calls also assign the free slots, so nothing
else has to run. A free slot is offered to the first waiter who is still polling, and their next call claims it. A
waiter whose poll is overdue by 2 × `claim_ms` is skipped, and moves to the head of the queue on their next poll.

Each JOIN and CHECK carries the room's configuration. An operator's SET overrides it.

For callers that use PASS, the script publishes on the channel that has the name of the `line` key: `LEAVE <visitor>`
when such a session is removed, and `OPENING <opening>` on RESET, CLOSE and DELETE.

  redis-cli --eval waiting_room.lua r:settings r:line r:gaps r:returned r:offers r:sessions r:roster0 r:roster1 r:roster2 r:roster3 , JOIN ada 100 SESSION 300000

Keys
  settings: What operators have set. The only key without a TTL.
  line: The room's counters, and the order of its tickets.
  gaps: Tickets that have left the middle of the queue.
  returned: Tickets that were skipped and are polling again.
  offers: When offers expire.
  sessions: When sessions end.
  roster0: A quarter of the visitors' records.
  roster1: A quarter of the visitors' records.
  roster2: A quarter of the visitors' records.
  roster3: A quarter of the visitors' records.

Operations
  JOIN <visitor> <capacity> [RATE n] [PERIOD ms] [QUEUE n] [SESSION ms] [LONGEST ms] [CLAIM ms] [AWAY ms] [OPENS ms]
      [PASS ms] [ITEMS n] [NOW ms]: Joins the queue, or polls. Reply: ticket. Safe to resend. Items per call: at most
      128.
  CHECK <visitor> <capacity> [RATE n] [PERIOD ms] [QUEUE n] [SESSION ms] [LONGEST ms] [CLAIM ms] [AWAY ms] [OPENS ms]
      [PASS ms] [ITEMS n] [NOW ms]: Polls, and never joins. Works over `maxmemory`. Reply: ticket. Safe to resend. Items
      per call: at most 128.
  LEAVE <visitor> [ITEMS n] [NOW ms]: Removes a waiter or a session. Reply: departure. Safe to resend. Items per call:
      at most 128.
  ADMIT <visitor> [SESSION ms] [LONGEST ms] [NOW ms]: Admits one visitor now, even above the capacity. The session's
      length is that of the latest JOIN or CHECK, unless given. Reply: ticket. Safe to resend. Items per call: at most
      1.
  SHOW [NOW ms]: Describes the room. Reply: status. Writes nothing. Items per call: at most 1.
  PAUSE [NOW ms]: Stops admissions. Visitors still join, and sessions continue. Reply: status. Safe to resend. Items per
      call: at most 1.
  RESUME [NOW ms]: Opens a paused or closed room. Reply: status. Safe to resend. Items per call: at most 1.
  CLOSE [NOW ms]: Removes all waiters and sessions, and refuses everyone until RESUME. Reply: status. Safe to resend.
      Items per call: at most 1.
  RESET [NOW ms]: Removes all waiters and sessions. What operators have set stays. Reply: status. Not safe to resend.
      Items per call: at most 1.
  DELETE [NOW ms]: Removes every key. Reply: status. Not safe to resend. Items per call: at most 1.
  SET [CAPACITY n] [RATE n] [PERIOD ms] [NOW ms]: Overrides the callers' capacity, rate or both. Reply: status. Safe to
      resend. Items per call: at most 1.
  UNSET <setting> [NOW ms]: Removes an override. Reply: status. Safe to resend. Items per call: at most 1.

Arguments
  visitor (1 to 512 bytes; EACH VISITOR): The visitor's name. Each name has one queue position or session.
  capacity (1 to 10000000): The maximum number of sessions.
  rate (0 to 10000000): The maximum number of slots offered in one period. Default 0: no limit.
  period_ms (1 to 86400000): The period of the rate. It starts with its first offer. Default 60000.
  queue (1 to 5000000): The maximum number of waiters. Default 5000000.
  session_ms (1 to 2592000000): The length of a session. Default 600000.
  longest_ms (1 to 2592000000): Makes each call of an admitted visitor extend their session, up to this total length.
  claim_ms (10 to 3600000): How long an offer lasts after its visitor's poll was due. The poll interval is a tenth of
      this at the head of the queue, and rises to all of it. Default 20000.
  away_ms (1 to 2592000000): How long a waiter who has stopped polling keeps their position. Default 600000.
  opens_ms (0 to 9000000000000): Unix time before which nobody is admitted. Those who join earlier are shuffled.
  pass_ms (1 to 60000): The caller caches an admission for this long. Until then the slot is not reassigned, even after
      LEAVE, RESET or CLOSE.
  items (1 to 128): How many visitors the call is for, with EACH VISITOR.
  now_ms (0 to 9000000000000): Unix time that replaces the server's clock for this call: for tests, simulation, and
      servers that refuse TIME. Keys then live one real minute longer.
  setting (CAPACITY|RATE): The override to remove.

Reply: ticket
  state: 1 admitted, 2 waiting, 3 the room is closed, 4 the queue is full, 0 the visitor is unknown.
  position: Waiting: the queue position, from 1, or 0 before a scheduled opening.
  eta_ms: Waiting: an estimate of the wait. Before a scheduled opening, the time until it.
  poll_ms: When to call again. For a waiter, 0 means at once: slots are free, and the queue is still advancing.
  session_ms: Admitted: the time left.
  notice: Waiting: 1 they were skipped or their offer expired, 2 the room is paused, 3 it has not opened yet. Else 0.
  opening: A number that increases whenever the room restarts, which removes all waiters and sessions.

Reply: departure
  found: 1 if the visitor had a queue position or a session, else 0.

Reply: status
  mode: 0 open, 1 paused, 2 closed.
  inside: Slots in use.
  offered: Slots that wait to be claimed.
  waiting: Visitors in the queue.
  eta_ms: The estimated wait of a newcomer.
  capacity: The effective capacity, or 0 if nobody has stated one.
  rate: The effective rate.
  period_ms: Its period.
  capacity_is_set: 1 if the capacity is an operator's.
  rate_is_set: 1 if the rate is an operator's.
  configured_capacity: The capacity in the latest JOIN or CHECK.
  configured_rate: Likewise the rate.
  configured_period_ms: Likewise its period.
  opens_in_ms: The time until a scheduled opening, or 0.
  opening: As in a ticket, or 0 if the room is not in use.

Cost
  A few commands per call, and at most a few per visitor. A call advances the queue by at most 128 tickets.
]=]

local DEFAULT_SESSION_MS, DEFAULT_PERIOD_MS = 600000, 60000

local function parse_member(member)
  local deadline_ms, count = string.match(member or "", "^#(%d+):(%d+)$")
  return tonumber(deadline_ms or 0), tonumber(count or 0)
end

local function create_counter(key, total, first_member)
  return { key = key, total = total, first_deadline_ms = total > 0 and parse_member(first_member) or nil, deltas = {} }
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

-- A record is the fingerprint, then the ticket, the status, the deadline and the remaining extension of the session.
local RECORD_LAYOUT, RECORD_BYTES, FINGERPRINT_BYTES = ">I5I1I6I4", 32, 16
local PAGE_TICKETS, BUCKET_NAME_BYTES = 256, 4

local function get_shard(room, bucket)
  local code = string.byte(bucket)
  return room.shards[(code < 97 and code - 48 or code - 87) % 4 + 1]
end

-- Hashes the names of the call's visitors, and adds their buckets to the fields to read.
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

local MODE_OPEN, MODE_PAUSED, MODE_CLOSED = 0, 1, 2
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

-- Copies the fields in `bytes` to `target`, or zeros if `bytes` is false.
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

-- Adopts a caller's configuration.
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

-- Starts a new opening. It keeps the configuration, and admits nobody until the old opening's passes have expired.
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

-- Runs a read command. For a key of another type it sets `room.bad_key` and returns false.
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

-- Reads the buckets that `shard.fields` names.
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

-- Reads a room and the records of the call's visitors, and writes nothing. Every key is read, to check its type.
-- The room is unusable if it has a `bad_key`.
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
    -- Without a state, a key may be deleted only if an evicted room left it behind. Returns the first key that is not one.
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
  call.items = call.items or 1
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
  -- The reply for a key that has an unexpected type or format.
  local function reply_bad_state(key)
    return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
  end

  return reply_bad_state(room.bad_key)
elseif room.has_all_keys then -- if a key is absent, Redis itself refuses the call while its slot migrates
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

  err = check_slot_stable(KEYS[1])
  if err then
    return err
  end
end

local STATE_CLOSED = 3
-- Counts the slots that have expired at `now_ms`, in at most `max_members` members.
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

-- Computes the effective limits: an operator's, or else the configured ones.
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

-- Updates the moving average of the session length.
local function record_session_length(room, length_ms, session_count)
  local mean_ms = room.mean_session_ms > 0 and room.mean_session_ms or room.session_ms
  room.mean_session_ms = math.max(1, math.floor(length_ms + (mean_ms - length_ms) * 0.95 ^ session_count))
end

-- Advances the room to the time of the call. Deadlines of waiters and offers are then compared with `room.cutoff_ms`.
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

-- Makes the call's first write, the only one that Redis refuses over maxmemory, and deletes an obsolete state.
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

-- Formats a TTL for PX and PEXPIRE. Keys expire by the real clock, which keeps running under NOW.
local function format_ttl(call, lifetime_ms)
  return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
end

-- Writes the buckets that have changed, with one HSET per shard.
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

local function encode_fields(schema, source)
  local values = {}
  for index = 1, #schema do
    values[index] = source[schema[index]]
  end
  return schema.tag .. struct.pack(">" .. string.rep("I6", #schema), unpack(values))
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

-- Defines the transitions, once per call.
local function load_transitions(room)
  if not room.transitions then
    -- How many tickets one call examines to fill slots (enough for all of its items), and to find expired records.
    local MAX_OFFER_STEPS, MAX_CLEANUP_STEPS = 128, 32

    local FAN_OUT = 64
    -- Deletes the nodes that end with `ticket`. No ticket up to this one may be counted again.
    local function delete_nodes(room, ticket)
      local level, next_child = 1, ticket + 1
      while room.overflow_end > 0 and next_child % FAN_OUT == 0 do
        next_child = next_child / FAN_OUT
        room.line_updates[string.format("%d:%d", level, next_child - 1)] = ""
        level = level + 1
      end
    end

    -- Deletes the page that ends with `ticket`, if one does. No ticket up to this one may be looked up again.
    local function delete_page(room, ticket)
      if (ticket + 1) % PAGE_TICKETS == 0 then
        room.line_updates[string.format("%d", (ticket + 1) / PAGE_TICKETS - 1)] = ""
      end
    end

    -- Reads the record at `visitor.start` into `visitor`.
    local function decode_record(room, visitor)
      visitor.ticket, visitor.status, visitor.deadline_ms, visitor.extension_ms =
        struct.unpack(RECORD_LAYOUT, room.buckets[visitor.bucket], visitor.start + FINGERPRINT_BYTES)
    end

    local function read_page(room, ticket)
      local field = string.format("%d", math.floor(ticket / PAGE_TICKETS))
      local page = room.line_updates[field] or room.pages[field] or redis.call("HGET", room.line_key, field) or ""
      room.pages[field] = page
      return page, ticket % PAGE_TICKETS * BUCKET_NAME_BYTES, field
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

    local ADMITTED = 4
    -- Stores a visitor's record, or removes it if `visitor.status` is nil. A removal moves the bucket's later records, so
    -- none may have happened since this one was read.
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

    local RETURNED = 2
    -- A record's status. The deadline of a WAITING or RETURNED visitor is their next poll, and that of an OFFERED one the
    -- expiry of the offer, both on the room's clock. For the last two it is the end of the session, in Unix time.
    -- RETURNED means skipped earlier and now ahead of the queue. HAS_PASS means that a caller caches the admission.
    local WAITING = 1
    local HAS_PASS = 5

    local OFFERED = 3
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

    -- Frees a slot before its deadline.
    local function release_slot(counter, deadline_ms)
      counter.deltas[deadline_ms] = (counter.deltas[deadline_ms] or 0) - 1
      counter.total = math.max(0, counter.total - 1)
    end

    -- Frees the visitor's slot, if they have one: at once, or when their pass has expired.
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

    -- Keeps `gaps` and `returned` small enough for Redis to free at once.
    local MAX_SET_SIZE = 8192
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

    -- Releases a visitor's queue position or slot, and clears `visitor.status`.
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

    -- Removes the record of a visitor whose session has ended, or whose poll is overdue by `away_ms`.
    local function remove_if_expired(room, visitor)
      local expiry_ms = visitor.status >= ADMITTED and room.now_ms or room.cutoff_ms - room.away_ms
      if visitor.deadline_ms > expiry_ms then
        return false
      end
      release_visitor(room, visitor)
      write_record(room, visitor)
      return true
    end

    -- Removes expired records before the head, oldest first.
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

    -- Continues a cyclic scan of the queue for expired records.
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

    -- Removes some expired records, and schedules the next clean-up: at once if there may be more, or else in a second.
    local function remove_expired(room, call)
      local has_more = clean_dequeued(room, MAX_CLEANUP_STEPS + call.items)
      room.next_cleanup_ms = (clean_queue(room) or has_more) and room.now_ms or room.now_ms + 1000
    end

    -- The values of a ticket's `state` and `notice`.
    local STATE_ABSENT = 0
    local STATE_FULL = 4
    -- Maps consecutive tickets to buckets.
    local function index_tickets(room, ticket, entries)
      while entries ~= "" do
        local page, offset, field = read_page(room, ticket)
        local part = string.sub(entries, 1, PAGE_TICKETS * BUCKET_NAME_BYTES - offset)
        room.line_updates[field] = string.sub(page, 1, offset) .. part .. string.sub(page, offset + #part + 1)
        ticket = ticket + #part / BUCKET_NAME_BYTES
        entries = string.sub(entries, #part + 1)
      end
    end

    local function remove_gaps_before_head(room)
      if room.gap_count > 0 then
        local max_score = string.format("(%d", room.head)
        room.gap_count = room.gap_count - redis.call("ZREMRANGEBYSCORE", room.gaps_key, "-inf", max_score)
      end
    end

    -- Counts the tree's gaps from ticket `first` up to, but not including, ticket `last`.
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

    -- Swaps the newest ticket with a random early arrival's, possibly itself. That is one step of the Fisher-Yates
    -- shuffle, so every order is equally likely and no work remains when the room opens.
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

    -- Issues a ticket to a visitor who has no record.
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

    local function extend_session(room, visitor)
      local old_end_ms = visitor.deadline_ms
      local end_ms = math.min(room.now_ms + room.session_ms, old_end_ms + visitor.extension_ms)
      if end_ms > old_end_ms then
        release_slot(room.sessions, old_end_ms)
        visitor.deadline_ms = hold_slot(room.sessions, end_ms, room.now_ms)
        visitor.extension_ms = math.max(0, visitor.extension_ms - (visitor.deadline_ms - old_end_ms))
      end
    end

    local function has_free_slot(room)
      local limits = room.limits
      return room.sessions.total + room.offers.total < limits.capacity
        and (limits.rate == 0 or room.window_used < limits.rate)
        and not room.is_blocked
    end

    -- Reserves a slot for a waiter, or moves the deadline of their offer.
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

    -- Removes the first ticket from the queue.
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

    -- Offers free slots to the first waiters, and skips those whose poll is overdue by two claim windows. No offer lasts
    -- beyond that time either, so waiters who left together delay the others only once.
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

    -- Moves a visitor who was skipped, or whose offer expired, ahead of the queue. Such visitors are ordered by ticket.
    -- While `returned` is full they wait directly behind it.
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

    local function start_session(room, visitor, session_ms, max_session_ms)
      visitor.status = ADMITTED
      visitor.deadline_ms = hold_slot(room.sessions, room.now_ms + session_ms, room.now_ms)
      visitor.extension_ms = math.max(0, room.now_ms + max_session_ms - visitor.deadline_ms)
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

    local function find_unexpired(room, item)
      local visitor = find_by_item(room, item)
      if visitor.status then
        remove_if_expired(room, visitor)
      end
      return visitor
    end

    local NOTICE_EARLY = 3

    local STATE_WAITING = 2
    -- Returns a function from a queue position to the estimated wait and the poll interval. It is valid until a slot is
    -- taken or freed.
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

    local NOTICE_MISSED_TURN, NOTICE_PAUSED = 1, 2
    local function get_notice(room, has_returned)
      return room.settings.mode == MODE_PAUSED and NOTICE_PAUSED or has_returned and NOTICE_MISSED_TURN or 0
    end

    -- Returns the position of a ticket in the queue: its distance from the head, minus the gaps that those who left have
    -- made, plus those who have returned after being skipped.
    local function get_queue_position(room, ticket)
      local head, queue_length = room.head, room.queue_length
      local position = ticket - head + 1
      if room.gap_count > 0 then
        position = position - redis.call("ZCOUNT", room.gaps_key, "-inf", string.format("%d", ticket))
      end
      if room.overflow_end > head then
        position = math.max(1, position - count_overflow(room, head, ticket))
      end
      return room.returned_count + (position < queue_length and position or queue_length)
    end

    -- Stores the deadline of a waiter's next poll, and returns their ticket without its `opening`.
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

    local STATE_ADMITTED = 1
    local function reply_admitted(room, call, visitor)
      if call.pass_ms then
        visitor.status = HAS_PASS
        room.passes_end_ms = math.max(room.passes_end_ms, math.min(room.now_ms + call.pass_ms, visitor.deadline_ms))
      end
      write_record(room, visitor)
      return STATE_ADMITTED, 0, 0, 0, visitor.deadline_ms - room.now_ms, 0
    end

    -- Handles one item of JOIN or CHECK.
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

    -- Handles ADMIT.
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

    -- Handles LEAVE.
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

    local function save_nodes(room)
      for field, node in pairs(room.nodes or {}) do
        if node.is_changed then
          room.line_updates[field] = struct.pack(">" .. string.rep("I5", FAN_OUT), unpack(node, 1, FAN_OUT))
        end
      end
    end

    -- Offers the slots that are free after the call's items, and writes what only transitions change.
    local function finish_transitions(room)
      fill_slots(room)
      save_counter(room, room.offers)
      save_counter(room, room.sessions)
      save_nodes(room)
    end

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

local function has_free_slot(room)
  local limits = room.limits
  return room.sessions.total + room.offers.total < limits.capacity
    and (limits.rate == 0 or room.window_used < limits.rate)
    and not room.is_blocked
end

local STATE_WAITING = 2
-- A record's status. The deadline of a WAITING or RETURNED visitor is their next poll, and that of an OFFERED one the
-- expiry of the offer, both on the room's clock. For the last two it is the end of the session, in Unix time.
-- RETURNED means skipped earlier and now ahead of the queue. HAS_PASS means that a caller caches the admission.
local WAITING = 1
-- Returns a function from a queue position to the estimated wait and the poll interval. It is valid until a slot is
-- taken or freed.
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

local NOTICE_MISSED_TURN, NOTICE_PAUSED = 1, 2
local function get_notice(room, has_returned)
  return room.settings.mode == MODE_PAUSED and NOTICE_PAUSED or has_returned and NOTICE_MISSED_TURN or 0
end

-- Returns the position of a ticket in the queue: its distance from the head, minus the gaps that those who left have
-- made, plus those who have returned after being skipped.
local function get_queue_position(room, ticket)
  local head, queue_length = room.head, room.queue_length
  local position = ticket - head + 1
  if room.gap_count > 0 then
    position = position - redis.call("ZCOUNT", room.gaps_key, "-inf", string.format("%d", ticket))
  end
  if room.overflow_end > head then
    local FAN_OUT = 64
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

    -- Counts the tree's gaps from ticket `first` up to, but not including, ticket `last`.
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

    position = math.max(1, position - count_overflow(room, head, ticket))
  end
  return room.returned_count + (position < queue_length and position or queue_length)
end

local function read_page(room, ticket)
  local field = string.format("%d", math.floor(ticket / PAGE_TICKETS))
  local page = room.line_updates[field] or room.pages[field] or redis.call("HGET", room.line_key, field) or ""
  room.pages[field] = page
  return page, ticket % PAGE_TICKETS * BUCKET_NAME_BYTES, field
end

-- Maps consecutive tickets to buckets.
local function index_tickets(room, ticket, entries)
  while entries ~= "" do
    local page, offset, field = read_page(room, ticket)
    local part = string.sub(entries, 1, PAGE_TICKETS * BUCKET_NAME_BYTES - offset)
    room.line_updates[field] = string.sub(page, 1, offset) .. part .. string.sub(page, offset + #part + 1)
    ticket = ticket + #part / BUCKET_NAME_BYTES
    entries = string.sub(entries, #part + 1)
  end
end

-- Answers items from `first_item` on, for as long as each is a waiter in the queue or a newcomer at its tail. The room
-- must be open for queueing, with waiters and without a free slot.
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

-- Handles JOIN and CHECK.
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

if call.visitor then
  return serve_visitors(room, call)
end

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

return operate_room(room, call)
