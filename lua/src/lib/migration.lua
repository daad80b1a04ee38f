-- While a cluster slot migrates, a script on its source node may access only keys that exist. One that deletes a key in
-- order to write it again is aborted in between, and the data is lost. Such a script must call check_slot_stable first.

--- Returns nil if the key's slot is proven not to be migrating from this node, and otherwise an error reply.
---@param key string
---@return table? err
local function check_slot_stable(key)
  local is_migrating
  -- Redis refuses an absent key of a migrating slot. The probe key shares the slot, unless the key has braces and no
  -- hash tag. It starts with the key, so an ACL pattern that ends in * allows both.
  if string.find(key, "^[^{]*{[^}]+}") or string.find(key, "^[^{}]+$") then
    local reply = redis.pcall("EXISTS", key .. "{" .. key .. "}")
    if reply == 0 then
      return nil
    end
    is_migrating = type(reply) == "table" and string.find(reply.err, "non local key", 1, true)
  end
  if not is_migrating then
    local nodes = redis.pcall("CLUSTER", "NODES")
    if type(nodes) == "string" then
      local slot = redis.pcall("CLUSTER", "KEYSLOT", key)
      is_migrating = string.find(nodes, (type(slot) == "number" and "[" .. slot or "") .. "->-", 1, true)
    elseif not string.find(nodes.err .. (redis.pcall("CLUSTER", "SLOTS").err or ""), "cluster support disabled") then
      return redis.error_reply(
        "NOPERM The script cannot check for a slot migration: allow the user +cluster|nodes and +cluster|keyslot"
      )
    end
  end
  return is_migrating and redis.error_reply("TRYAGAIN The slot of this key is being migrated") or nil
end

return { check_slot_stable = check_slot_stable }
