-- What both stored forms of a lock have in common.

---@class LockCall: Call
---@field now integer Unix time in milliseconds
---@field now_us integer
---@field weight integer what ACQUIRE requests
---@field owner string the length of the caller's channel as one byte, the channel, and the info
---@field max_steps integer how many other entries one item may remove, and how many it may admit

---@class Entry One token's record in a lock.
---@field token string
---@field state "H"|"W"|"X" holding, waiting or rejected
---@field weight integer
---@field number integer a holder's fencing token, or a waiter's sequence number
---@field deadline integer
---@field heartbeat_ms integer 0 for a holder that has claimed its lease
---@field owner string

-- A lease's weight is its number of permits, or one of these two.
local SHARED, EXCLUSIVE = 0, 2000000000
-- How long a key outlives its last lease, so that a resent RELEASE gets the same reply.
local RETENTION_MS = 5000
-- The token of the placeholder that holds a lock in place of holders whose entries were lost.
local RECOVERY_TOKEN = "sluice:recovery"

return { SHARED = SHARED, EXCLUSIVE = EXCLUSIVE, RETENTION_MS = RETENTION_MS, RECOVERY_TOKEN = RECOVERY_TOKEN }
