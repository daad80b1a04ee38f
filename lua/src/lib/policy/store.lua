-- The hash that holds a limiter's policy. Besides the entries it has these fields:
--   #head  "1 <version> <HSCAN cursor>": the format, the number of changes so far, and where delete_expired continues
--   #<n>   "<version>-<time in microseconds> <field>": a ring buffer of the last changes, with n = version % LOG_SIZE
-- One key cannot be evicted, migrated or restored in part.

local LOG_SIZE = 4096

---@class PolicyStore
---@field key string
---@field version integer
---@field scan_cursor string
---@field now_ms integer
---@field microseconds integer

---@param key string
---@return PolicyStore? store nil if the key has an unexpected type or format
local function open_store(key)
  if redis.call("EXISTS", key) == 0 then
    return { key = key, version = 0, scan_cursor = "0" }
  end
  local head = redis.call("TYPE", key).ok == "hash" and redis.call("HGET", key, "#head")
  local version, scan_cursor = string.match(head or "", "^1 (%d+) (%d+)$")
  return version and { key = key, version = tonumber(version, 10), scan_cursor = scan_cursor }
end

---@param field string
---@return boolean
local function is_entry_field(field)
  return string.sub(field, 1, 1) ~= "#"
end

---@param version integer
---@return string
local function format_log_field(version)
  return string.format("#%d", version % LOG_SIZE)
end

---@param value string
---@param expires_at_ms integer 0 for never
---@return string
local function format_entry(value, expires_at_ms)
  return string.format("%d ", expires_at_ms) .. value
end

---@param stored string|false
---@param now_ms integer
---@return string? value nil if the entry is absent or has expired
---@return integer expires_at_ms
local function parse_entry(stored, now_ms)
  local digits, value = string.match(stored or "", "^(%d+) (.*)$")
  local expires_at_ms = tonumber(digits or "0", 10)
  return (expires_at_ms == 0 or now_ms < expires_at_ms) and value or nil, expires_at_ms
end

---@param store PolicyStore
---@param field string
---@return string? value
---@return integer expires_at_ms
local function read_entry(store, field)
  return parse_entry(redis.call("HGET", store.key, field), store.now_ms)
end

---@param store PolicyStore
---@param field string
local function append_log(store, field)
  store.version = store.version + 1
  local cursor = string.format("%d-%d%03d ", store.version, store.now_ms, store.microseconds)
  redis.call("HSET", store.key, format_log_field(store.version), cursor .. field)
end

--- Examines about `field_count` fields, continuing where the previous call stopped.
---@param store PolicyStore
---@param field_count integer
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
---@param store PolicyStore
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
