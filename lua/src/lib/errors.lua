-- The two error replies of a script. Neither follows a write.

---@param message string
---@return table reply
local function reply_bad_argument(message)
  return redis.error_reply("BADARG " .. string.gsub(message, "[^ -~]", "?"))
end

--- The reply for a key that has an unexpected type or format.
---@param key string
---@return table reply
local function reply_bad_state(key)
  return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
end

return { reply_bad_argument = reply_bad_argument, reply_bad_state = reply_bad_state }
