-- The reply to SHOW, which writes nothing.
local SHARED = require("lib.lock.constants").SHARED
local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
local RECOVERY_TOKEN = require("lib.lock.constants").RECOVERY_TOKEN
local list_entries = require("lib.lock.contended").list_entries

local MAX_ROWS = 100

---@param entries Entry[]
---@param total_count integer of which `entries` are the first
---@param now integer
---@return table rows of the entries that have not expired
---@return integer total_count less the expired ones among `entries`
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

---@param lock Lock
---@param string_holder Entry?
---@param now integer
---@return table status
local function format_status(lock, string_holder, now)
  local holders = lock.header and list_entries(lock, "H", MAX_ROWS) or { string_holder }
  local holder_rows, holder_count = format_rows(holders, lock.header and lock.holder_count or #holders, now)
  local waiter_rows, waiter_count =
    format_rows(lock.header and list_entries(lock, "W", MAX_ROWS) or {}, lock.waiter_count, now)
  return { holder_count, waiter_count, lock.size, lock.pinned_until > now and 1 or 0, now, holder_rows, waiter_rows }
end

return { format_status = format_status }
