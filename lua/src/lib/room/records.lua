-- Stores one record per visitor, and finds it by name or by ticket number.
--
-- Redis frees an expired key on its main thread, member by member, so a member per visitor would stall it when a large
-- room is abandoned. Records are therefore packed into 65,536 buckets, which are the fields of the four roster hashes.
-- A salted digest of the name gives the bucket (4 hexadecimal digits) and a fingerprint (16 more). The `line` hash maps
-- each ticket to its bucket, in pages of 256 tickets.
local struct = require("lib.struct").struct

-- A record's status. The deadline of a WAITING or RETURNED visitor is their next poll, and that of an OFFERED one the
-- expiry of the offer, both on the room's clock. For the last two it is the end of the session, in Unix time.
-- RETURNED means skipped earlier and now ahead of the queue. HAS_PASS means that a caller caches the admission.
local WAITING = 1
local RETURNED = 2
local OFFERED = 3
local ADMITTED = 4
local HAS_PASS = 5

-- A record is the fingerprint, then the ticket, the status, the deadline and the remaining extension of the session.
local RECORD_LAYOUT, RECORD_BYTES, FINGERPRINT_BYTES = ">I5I1I6I4", 32, 16
local PAGE_TICKETS, BUCKET_NAME_BYTES = 256, 4

---@class Visitor
---@field bucket string
---@field fingerprint? string
---@field start? integer the index of the record in its bucket
---@field ticket? integer
---@field status? integer nil without a record
---@field deadline_ms? integer
---@field extension_ms? integer

---@class Shard One roster hash.
---@field key string
---@field fields string[] "roster", which marks the hash as a room's, and then the buckets that the call has read
---@field values (string|false)[] what those fields contained

---@param room Room
---@param bucket string
---@return Shard
local function get_shard(room, bucket)
  local code = string.byte(bucket)
  return room.shards[(code < 97 and code - 48 or code - 87) % 4 + 1]
end

--- Hashes the names of the call's visitors, and adds their buckets to the fields to read.
---@param room Room
---@param names string[]
local function locate_visitors(room, names)
  local salt, sha1hex, sub = string.format("%d:", room.salt), redis.sha1hex, string.sub
  local item_buckets, fingerprints = {}, {}
  for item = 1, #names do
    local digest = sha1hex(salt .. names[item])
    local bucket = sub(digest, 1, BUCKET_NAME_BYTES)
    local fields = get_shard(room, bucket).fields
    fields[#fields + 1] = bucket
    item_buckets[item] = bucket
    fingerprints[item] = sub(digest, -FINGERPRINT_BYTES)
  end
  room.item_buckets = item_buckets
  room.fingerprints = fingerprints
end

--- Reads the record at `visitor.start` into `visitor`.
---@param room Room
---@param visitor Visitor
local function decode_record(room, visitor)
  visitor.ticket, visitor.status, visitor.deadline_ms, visitor.extension_ms =
    struct.unpack(RECORD_LAYOUT, room.buckets[visitor.bucket], visitor.start + FINGERPRINT_BYTES)
end

---@param room Room
---@param item integer
---@return Visitor
local function find_by_item(room, item)
  local visitor = { bucket = room.item_buckets[item], fingerprint = room.fingerprints[item] }
  local start = string.find(room.buckets[visitor.bucket], visitor.fingerprint, 1, true)
  if start and start % RECORD_BYTES == 1 then
    visitor.start = start
    decode_record(room, visitor)
  end
  return visitor
end

--- Stores a visitor's record, or removes it if `visitor.status` is nil. A removal moves the bucket's later records, so
--- none may have happened since this one was read.
---@param room Room
---@param visitor Visitor
local function write_record(room, visitor)
  local records, start = room.buckets[visitor.bucket], visitor.start
  if not visitor.status then
    visitor.start = nil
    room.buckets[visitor.bucket] = string.sub(records, 1, start - 1) .. string.sub(records, start + RECORD_BYTES)
    return
  end
  local head = start and string.sub(records, 1, start + FINGERPRINT_BYTES - 1) or records .. visitor.fingerprint
  visitor.start = start or #records + 1
  room.buckets[visitor.bucket] = head
    .. struct.pack(RECORD_LAYOUT, visitor.ticket, visitor.status, visitor.deadline_ms, visitor.extension_ms)
    .. string.sub(records, visitor.start + RECORD_BYTES)
end

---@param room Room
---@param ticket integer
---@return string page
---@return integer offset of the ticket's entry
---@return string field
local function read_page(room, ticket)
  local field = string.format("%d", math.floor(ticket / PAGE_TICKETS))
  local page = room.line_updates[field] or room.pages[field] or redis.call("HGET", room.line_key, field) or ""
  room.pages[field] = page
  return page, ticket % PAGE_TICKETS * BUCKET_NAME_BYTES, field
end

--- Maps consecutive tickets to buckets.
---@param room Room
---@param ticket integer the first
---@param entries string the concatenated bucket names
local function index_tickets(room, ticket, entries)
  while entries ~= "" do
    local page, offset, field = read_page(room, ticket)
    local part = string.sub(entries, 1, PAGE_TICKETS * BUCKET_NAME_BYTES - offset)
    room.line_updates[field] = string.sub(page, 1, offset) .. part .. string.sub(page, offset + #part + 1)
    ticket = ticket + #part / BUCKET_NAME_BYTES
    entries = string.sub(entries, #part + 1)
  end
end

--- Deletes the page that ends with `ticket`, if one does. No ticket up to this one may be looked up again.
---@param room Room
---@param ticket integer
local function delete_page(room, ticket)
  if (ticket + 1) % PAGE_TICKETS == 0 then
    room.line_updates[string.format("%d", (ticket + 1) / PAGE_TICKETS - 1)] = ""
  end
end

---@param room Room
---@param ticket integer
---@return Visitor? visitor nil if they have left
local function find_by_ticket(room, ticket)
  local page, offset = read_page(room, ticket)
  local bucket = string.sub(page, offset + 1, offset + BUCKET_NAME_BYTES)
  if not string.find(bucket, "^%x%x%x%x$") then
    return nil
  end
  local records = room.buckets[bucket]
  if not records then
    local shard = get_shard(room, bucket)
    records = redis.call("HGET", shard.key, bucket)
    if not records or #records % RECORD_BYTES ~= 0 then
      return nil
    end
    table.insert(shard.fields, bucket)
    shard.values[#shard.fields] = records
    room.buckets[bucket] = records
  end
  local packed_ticket, index = struct.pack(">I5", ticket), 0
  repeat
    index = string.find(records, packed_ticket, index + 1, true)
  until not index or index % RECORD_BYTES == FINGERPRINT_BYTES + 1
  if index then
    local visitor = { bucket = bucket, start = index - FINGERPRINT_BYTES }
    decode_record(room, visitor)
    return visitor
  end
end

--- Writes the buckets that have changed, with one HSET per shard.
---@param room Room
local function save_buckets(room)
  local buckets = room.buckets
  for _, shard in ipairs(room.shards) do
    local fields, values, arguments, count = shard.fields, shard.values, {}, 0
    for index = 2, #fields do
      local bucket = fields[index]
      local records = buckets[bucket]
      if records == "" then
        if values[index] then
          redis.call("HDEL", shard.key, bucket)
        end
      elseif records ~= values[index] then
        arguments[count + 1] = bucket
        arguments[count + 2] = records
        count = count + 2
      end
    end
    if count > 0 and values[1] then
      redis.call("HSET", shard.key, unpack(arguments))
    elseif count > 0 then
      redis.call("HSET", shard.key, "roster", "1", unpack(arguments))
      room.needs_ttl[shard.key] = true
    end
  end
end

return {
  WAITING = WAITING,
  RETURNED = RETURNED,
  OFFERED = OFFERED,
  ADMITTED = ADMITTED,
  HAS_PASS = HAS_PASS,
  RECORD_LAYOUT = RECORD_LAYOUT,
  RECORD_BYTES = RECORD_BYTES,
  FINGERPRINT_BYTES = FINGERPRINT_BYTES,
  locate_visitors = locate_visitors,
  decode_record = decode_record,
  find_by_item = find_by_item,
  find_by_ticket = find_by_ticket,
  write_record = write_record,
  index_tickets = index_tickets,
  delete_page = delete_page,
  save_buckets = save_buckets,
}
