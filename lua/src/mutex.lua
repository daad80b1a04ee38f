--[[
A fair lock with a lease and a fencing token, for one holder at a time.

Waiters are served first in, first out: a release grants the lock to the next, and notifies only that one.
On the same key, a mutex is the write side of `rwlock`.

@example goal:7 , ACQUIRE 8f3a61c2 10000 WAIT 5000
@define request
]]
local parse_arguments = require("arguments").parse_arguments
local EXCLUSIVE = require("lib.lock.constants").EXCLUSIVE
local apply_uncontended = require("lib.lock.uncontended").apply_uncontended

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local reply, deferred_items = apply_uncontended(KEYS, call, EXCLUSIVE, 4)
if not deferred_items then
  return reply
end

local apply_contended = require("lib.lock.operations").apply_contended
return apply_contended(KEYS, call, reply, deferred_items)
