--- Without a state, a key may be deleted only if an evicted room left it behind. Returns the first key that is not one.
---@param keys string[] the room's, whose sorted sets have the right type
---@return string? key
local function find_foreign_key(keys)
  for index = 2, #keys do
    local key = keys[index]
    local key_type = redis.call("TYPE", key).ok
    local is_leftover = index > 6 and key_type == "hash" and redis.call("HEXISTS", key, "roster") == 1
      or index <= 6 and key_type == "zset" and string.find(redis.call("ZRANGE", key, "0", "0")[1], "^#[%d:]+$")
    if key_type ~= "none" and not is_leftover then
      return key
    end
  end
end

return { find_foreign_key = find_foreign_key }
