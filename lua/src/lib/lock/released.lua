-- The tokens that released a lock most recently: newest first, each after a byte with its length.

-- The list is truncated to the size of two UUIDs, because Lua hashes every byte of a string that it reads.
local MAX_RELEASED_BYTES = 74

---@param released string
---@param token string
---@return integer? index of the token's length byte
local function find_released_token(released, token)
  local index = 1
  while index <= #released do
    local length = string.byte(released, index)
    if length == #token and string.sub(released, index + 1, index + length) == token then
      return index
    end
    index = index + length + 1
  end
end

--- A token that is reused must not be credited with its earlier release.
---@param released string
---@param token string
---@return string released
local function remove_released_token(released, token)
  local index = find_released_token(released, token)
  return index and string.sub(released, 1, index - 1) .. string.sub(released, index + #token + 1) or released
end

--- Returns the reply to a RELEASE by a token that holds no lease.
---@param released string
---@param token string
---@return 0|1 was_released
---@return 0|1 is_certain
local function get_release_status(released, token)
  if find_released_token(released, token) then
    return 1, 1
  end
  return 0, #released < MAX_RELEASED_BYTES and 1 or 0
end

return {
  MAX_RELEASED_BYTES = MAX_RELEASED_BYTES,
  remove_released_token = remove_released_token,
  get_release_status = get_release_status,
}
