--[[
The stored policy of one limiter: plans, assignments, overrides and grants, with a log of changes.

The script stores entries and decides no request. A client loads them with SCAN, keeps its copy current with CHANGES,
and passes the rule that applies to a limiter script. Each write also publishes an empty message on a channel that has
the name of the key. docs/policy.md describes the entries.

@example sluice:policy:api , SET ENTRY override:org:7 VALUE 500/min FOR 86400000
@key policy: A hash that holds the entries and the log. It has no TTL.
@items 1
@cost A few hash commands per entry. SCAN and CHANGES read about 1,000 entries at most.

@arg entry clause: One to 500 entries.
@arg field text 6..3200: The entry's name: `plan:`, `assign:`, `override:`, `grant:`, `default:` or `reset:`, then a
  name.
@arg value text 1..1536: A rule's text; for `assign:`, the name of a plan that exists; for `grant:`, a balance.
@arg for_ms 1..3155760000000: The entry expires after this long.
@arg until_ms 1..9000000000000: The entry expires at this Unix time.
@arg nx flag: Leaves an existing entry unchanged.
@arg units 0..1000000000000: A number of units.
@arg partial flag: Takes what there is, if the balance is below `units`.
@arg cursor text 1..64: The `cursor` of the previous reply, or 0 to start.

@reply update
@field changed: How many entries were created, changed or deleted.

@reply balance
@field complete: 0 if fewer than `units` were added or taken; else 1.
@field units: How many units were added or taken.
@field balance: The grant's units after the call.

@reply page
@field cursor text: The cursor of the next page, or 0 after the last.
@field entries list: Fields and stored values, alternating. A stored value is the Unix time in ms at which the entry
  expires (0 for never), a space, and the value.

@reply changes
@field cursor text: The position in the log that this reply reaches.
@field status text: `current`; `more` if further changes follow; or `reload` if the log does not contain the given
  cursor, because it is too old or Redis has lost writes. Then SCAN, and continue from this reply's cursor.
@field entries list: As in SCAN, with an empty value for a deleted entry.
@field entry_count: How many entries exist. A copy that is `current` and has another count must reload.
@field time: The server's Unix time in ms.

@clause ENTRY field [VALUE] [FOR] [UNTIL] [NX]: One entry. Without VALUE, it is deleted.
@op SET [ENTRY] [NOW] -> update (): Writes or deletes entries, all or none. It also deletes some expired entries.
@op GRANT field units [FOR] [NOW] -> balance (): Adds units to a grant, which expires at the later of the two times.
@op DRAW field units [PARTIAL] [NOW] -> balance (): Takes units from a grant, if it has that many.
@op RETURN field units [NOW] -> balance (urgent): Gives drawn units back, unless the grant has expired or was deleted.
@op BALANCE field [NOW] -> balance (readonly): Reads a grant.
@op SCAN cursor -> page (readonly): Reads a page of the entries.
@op CHANGES cursor [NOW] -> changes (readonly): Reads the entries that changed after a position in the log.
]]
local parse_arguments = require("arguments").parse_arguments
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
  ---@param version integer
  ---@return string cursor
  ---@return string? field the entry that this version changed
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
