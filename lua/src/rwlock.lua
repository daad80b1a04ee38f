--[[
A fair lock for many readers or one writer, each with a lease and a fencing token.

Readers and writers share one queue, so a reader that comes after a waiting writer goes after it.

@example catalog , ACQUIRE 8f3a61c2 10000 READ WAIT 5000
@arg mode READ|WRITE: Whether the lock is shared with other readers, or is exclusive.
@define request mode
]]
local parse_arguments = require("arguments").parse_arguments
local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
local SHARED = require("lib.lock.constants").SHARED
local apply_uncontended = require("lib.lock.uncontended").apply_uncontended

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local reply, deferred_items = apply_uncontended(KEYS, call, call.mode == "READ" and SHARED or EXCLUSIVE, 4)
if not deferred_items then
  return reply
end

local apply_contended = require("lib.lock.operations").apply_contended
return apply_contended(KEYS, call, reply, deferred_items)
