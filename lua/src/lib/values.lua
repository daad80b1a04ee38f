--[[
@arg morekeys keys 1..1000: Further items, whose keys are not declared: on a cluster, keys of other slots of this node.
  An item that the server refuses is answered like a key of another type.
]]
-- Reads keys that should be strings. A value is false for an absent key, and "" (which no format accepts) for a key of
-- another type.

--- Returns a key's value: false if it is absent, and "" if it is not a string or is an undeclared key that was refused.
---@param key string
---@param call Call
---@return string|false
local function read_string(key, call)
  local value = redis.pcall("GET", key)
  if value and value.err then
    -- Any other error concerns the whole call, so it is raised.
    return (call.morekeys or string.find(value.err, "WRONGTYPE", 1, true)) and "" or redis.call("GET", key)
  end
  return value
end

--- Returns the value of each key, in two commands at most.
---@param keys string[]
---@return (string|false)[]
local function read_strings(keys)
  local values, absent_keys = redis.call("MGET", unpack(keys)), nil
  for index = 1, #keys do
    if not values[index] then
      absent_keys = absent_keys or {}
      absent_keys[#absent_keys + 1] = keys[index]
    end
  end
  -- MGET answers nil for a key of another type too, and SET would then destroy it.
  if absent_keys and redis.call("EXISTS", unpack(absent_keys)) > 0 then
    for index = 1, #keys do
      values[index] = values[index] or redis.call("EXISTS", keys[index]) == 1 and ""
    end
  end
  return values
end

return { read_string = read_string, read_strings = read_strings }
