-- The bytes that released versions have stored. Add to these, and never change one.
local room = require("room_support")
local t = require("support")

local function decode_hex(digits)
  return (string.gsub(digits, "..", function(pair)
    return string.char(tonumber(pair, 16))
  end))
end

local STATE = "52573101a3185c50000ea9e90d31ea01a3185cffc800000000afc801a318a6786001a3185d03b0000000000000000000"
  .. "00000600000000000800000000000800000000000800000000000100000000000100000000000201a3185d1350000000"
  .. "00000001a3185d03b000000000000100000008bb5a00000000000200000000000000000000ea600000004c4b40000000"
  .. "0927c00000000dbba0000000004e200000000927c0000000000000"

-- A room 45 s after the specs' epoch, with a record of each status and a gap in its queue.
local function write_state()
  command("SET", "settings", decode_hex("5253310000000000000000000000030000000000320000000003e8"))
  command("HSET", "line", "0", "bf89caa74bcd090b47faf824a1930aa5")
  command("HSET", "line", "state", decode_hex(STATE))
  command("ZADD", "gaps", 6, "#6")
  command("ZADD", "returned", 4, "#4")
  command("ZADD", "offers", 67000, "#67000:1")
  command("ZADD", "sessions", 1800000600000, "#1800000600000:1")
  command("ZADD", "sessions", 1800000645000, "#1800000645000:1")
  command("HSET", "roster0", "0aa5", "6cac100e12eecf5e" .. decode_hex("00000000070100000000bf6800000000"))
  command("HSET", "roster0", "47fa", "182abe306addba2f" .. decode_hex("00000000040200000000b79800000000"))
  command("HSET", "roster0", "caa7", "d3372bf1275405b0" .. decode_hex("00000000010401a3186577c0000493e0"))
  command("HSET", "roster0", "roster", "1")
  command("HSET", "roster2", "roster", "1")
  command("HSET", "roster3", "bf89", "ba07d592a3c2b148" .. decode_hex("00000000000501a3186627880003e418"))
  command("HSET", "roster3", "f824", "0b3aa16b29da3791" .. decode_hex("0000000005030000000105b800000000"))
  command("HSET", "roster3", "roster", "1")
end

test("reads settings and state", function()
  write_state()
  t.assert_equal(room.call(45000, "SHOW"), "0 2 1 2 936500 3 50 1000 1 1 2 0 60000 0 1800000000000")
end)

test("finds each kind of record by name", function()
  write_state()
  local check = room.create_caller("CHECK", "2")
  t.assert_equal(check(45000, "pass inside sleeper waiter left offered"), "in, in, waits 1 missed, waits 2, absent, in")
  t.assert_equal(room.call(590000, "CHECK inside 2")[5], 310000, "a session with 300 s to spare")
end)

test("finds records by ticket, and keeps the slot of a pass", function()
  write_state()
  local check = room.create_caller("CHECK", "2")
  room.call(45000, "LEAVE x ITEMS 2 EACH VISITOR pass inside")
  t.assert_equal(check(49999, "waiter sleeper"), "waits 1, in")
  t.assert_equal(check(50000, "waiter"), "in")
end)

test("refuses a format that it does not know", function()
  write_state()
  command("HSET", "line", "state", "RW2" .. string.sub(decode_hex(STATE), 4))
  t.assert_equal(room.call(45000, "JOIN a 2"), "BADSTATE line")
  command("SETRANGE", "settings", 0, "RS2")
  t.assert_equal(room.call(45000, "JOIN a 2"), "BADSTATE settings")
end)

test("reads the extension: a gap in the overflow tree, and a grace period", function()
  write_state()
  command("DEL", "gaps")
  command("HSET", "line", "extension", "RX1" .. decode_hex("00000000afc8" .. "000000011170" .. "000000000007"))
  command("HSET", "line", "1:0", decode_hex(string.rep("0000000000", 7) .. string.rep("0000000001", 57)))
  t.assert_equal(room.create_caller("JOIN", "2")(45000, "new waiter"), "waits 3, waits 2")
  room.call(65000, "CHECK waiter 2")
  t.assert_equal(
    room.create_caller("CHECK", "2")(68000, "offered"),
    "in",
    "the offer's deadline is 67000, and the grace ends at 70000"
  )
end)
