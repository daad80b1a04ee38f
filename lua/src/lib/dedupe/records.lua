-- Reads and writes the records of one call.
local format_ttl = require("lib.time").format_ttl
local get_time = require("lib.time").get_time
local struct = require("lib.struct").struct

---@alias WorkState "running"|"done"|"oversize"

--- Decides one item from its record, whose values are nil if it is absent or has expired. Returns three reply fields
--- and then, to change the record, its new state (or "deleted"), lifetime_ms, fingerprint and result.
---@alias Transition fun(call: Call, state: WorkState?, ttl_ms: integer?, is_owner: boolean?, fingerprint: string?,
---  result: string?, now_ms: integer): ...

-- A record is this header (format, expires_at_ms, token length, fingerprint length), token, fingerprint and result.
local HEADER_LAYOUT, HEADER_SIZE = ">I2I6I1I1", 10

-- Each state has a format. No UTF-8 text starts with one.
local RUNNING, DONE, OVERSIZE = 0xDD01, 0xDD02, 0xDD03

--- Writes each changed key once, with the record and the TTL of its last change.
---@param keys string[]
---@param call Call
---@param new_records table<string, string|false> false deletes the key
---@param ttls table<integer, string> for each item that changed its record
---@param failed_keys table<string, true>? under MOREKEYS: the keys to skip, to which refused ones are added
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
---@param keys string[]
---@param call Call
---@param transition Transition
---@param field_count 1|3
---@return table reply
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
