-- Counts the gaps that do not fit in the `gaps` set, in a radix tree over ticket numbers. A node is the field
-- "<level>:<index>" of `line`. For each of its 64 children it stores the number of gaps in the children before it.
local struct = require("lib.struct").struct

local FAN_OUT = 64
local LEVEL_COUNT = 7 -- covers every 40-bit ticket number

---@param room Room
---@param level integer
---@param child integer a ticket at level 1, and the index of a node at the levels above
---@return integer[] node
local function read_node(room, level, child)
  local field = string.format("%d:%d", level, math.floor(child / FAN_OUT))
  room.nodes = room.nodes or {}
  local node = room.nodes[field]
  if not node then
    local bytes = redis.call("HGET", room.line_key, field)
    bytes = bytes and #bytes == 5 * FAN_OUT and bytes or string.rep("\0", 5 * FAN_OUT)
    node = { struct.unpack(">" .. string.rep("I5", FAN_OUT), bytes) }
    room.nodes[field] = node
  end
  return node
end

--- Counts the tree's gaps from ticket `first` up to, but not including, ticket `last`.
---@param room Room
---@param first integer
---@param last integer
---@return integer
local function count_overflow(room, first, last)
  local count, level = 0, 1
  while first < last do
    count = count
      + read_node(room, level, last)[last % FAN_OUT + 1]
      - read_node(room, level, first)[first % FAN_OUT + 1]
    first = math.floor(first / FAN_OUT)
    last = math.floor(last / FAN_OUT)
    level = level + 1
  end
  return count
end

---@param room Room
---@param ticket integer
---@param delta 1|-1
local function update_overflow(room, ticket, delta)
  room.overflow_end = math.max(room.overflow_end, ticket + 1)
  room.has_new_extension = true
  for level = 1, LEVEL_COUNT do
    local node = read_node(room, level, ticket)
    for index = ticket % FAN_OUT + 2, FAN_OUT do
      node[index] = node[index] + delta
    end
    node.is_changed = true
    ticket = math.floor(ticket / FAN_OUT)
  end
end

--- Deletes the nodes that end with `ticket`. No ticket up to this one may be counted again.
---@param room Room
---@param ticket integer
local function delete_nodes(room, ticket)
  local level, next_child = 1, ticket + 1
  while room.overflow_end > 0 and next_child % FAN_OUT == 0 do
    next_child = next_child / FAN_OUT
    room.line_updates[string.format("%d:%d", level, next_child - 1)] = ""
    level = level + 1
  end
end

---@param room Room
local function save_nodes(room)
  for field, node in pairs(room.nodes or {}) do
    if node.is_changed then
      room.line_updates[field] = struct.pack(">" .. string.rep("I5", FAN_OUT), unpack(node, 1, FAN_OUT))
    end
  end
end

return {
  count_overflow = count_overflow,
  update_overflow = update_overflow,
  delete_nodes = delete_nodes,
  save_nodes = save_nodes,
}
