-- The operations on a room as a whole. A change takes effect in the visitors' next calls.
local DEFAULT_PERIOD_MS = require("lib.room.state").DEFAULT_PERIOD_MS
local MODE_CLOSED = require("lib.room.state").MODE_CLOSED
local MODE_OPEN = require("lib.room.state").MODE_OPEN
local MODE_PAUSED = require("lib.room.state").MODE_PAUSED
local SETTINGS = require("lib.room.state").SETTINGS
local apply_configuration = require("lib.room.state").apply_configuration
local apply_settings = require("lib.room.limits").apply_settings
local begin_write = require("lib.room.state").begin_write
local count_expired = require("lib.room.counter").count_expired
local create_estimator = require("lib.room.limits").create_estimator
local encode_fields = require("lib.room.state").encode_fields
local save_room = require("lib.room.state").save_room
local start_opening = require("lib.room.state").start_opening

---@param room Room
---@return integer[] status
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

---@param room Room
---@param call Call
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

---@param room Room
---@param call Call
---@return integer[] status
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

return { operate_room = operate_room }
