-- Loads a room's settings and state, and saves them.
local RECORD_BYTES = require("lib.room.records").RECORD_BYTES
local create_counter = require("lib.room.counter").create_counter
local format_ttl = require("lib.time").format_ttl
local get_time = require("lib.time").get_time
local locate_visitors = require("lib.room.records").locate_visitors
local save_buckets = require("lib.room.records").save_buckets
local struct = require("lib.struct").struct

---@class Settings What operators have set.
---@field mode integer
---@field capacity integer 0 if it is not set
---@field rate integer
---@field period_ms integer 0 if the rate is not set

---@class Room The fields of STATE and EXTENSION, and what one call has read and changed.
---@field settings Settings
---@field now_ms integer
---@field is_new boolean whether the stored state, if there is any, is obsolete
---@field offers ExpiryCounter
---@field sessions ExpiryCounter
---@field gap_count integer the members of `gaps`
---@field returned_count integer the members of `returned`
---@field shards Shard[]
---@field buckets table<string, string> the current records of each bucket that the call has read
---@field line_updates table<string, string> the fields of `line` to write; "" deletes one
---@field [string] any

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
---@param schema table
---@param bytes string|false
---@param target table
---@return boolean is_valid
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

---@param schema table
---@param source table
---@return string
local function encode_fields(schema, source)
  local values = {}
  for index = 1, #schema do
    values[index] = source[schema[index]]
  end
  return schema.tag .. struct.pack(">" .. string.rep("I6", #schema), unpack(values))
end

--- Adopts a caller's configuration.
---@param room Room
---@param call Call|table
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
---@param room Room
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
---@param room Room
---@param command string
---@param key string
---@param ... string
---@return any reply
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
---@param room Room
---@param shard Shard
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
---@param keys string[]
---@param call Call
---@return Room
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
---@param room Room
---@param needs_memory boolean whether Redis should refuse the call over maxmemory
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

---@param room Room
---@param call Call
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
