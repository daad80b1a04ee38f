-- What operators do to a waiting room, and what it does with misuse.
local room = require("room_support")
local t = require("support")

local MONTH_MS = 31 * 86400000

local function get_limits(at)
  return { unpack(room.call(at, "SHOW"), 6, 13) }
end

test("shows an unused room, and neither that nor LEAVE writes", function()
  t.assert_equal(room.call(0, "SHOW"), "0 0 0 0 0 0 0 60000 0 0 0 0 60000 0 0")
  t.assert_equal(room.call(0, "LEAVE a"), "0")
  t.assert_equal(command("DBSIZE"), 0)
end)

test("pauses admissions and offers, and keeps the order", function()
  local join = room.create_caller("JOIN", "2")
  join(0, "a b c d")
  room.call(0, "LEAVE a")
  room.call(0, "PAUSE")
  for at = 0, 60000, 15000 do
    t.assert_equal(join(at, "b c d e"), "in, waits 1 paused, waits 1 paused, waits 2 paused")
  end
  room.call(60000, "RESUME")
  t.assert_equal(join(60000, "e d c"), "waits 2, waits 1, in")
  t.assert_equal(command("EXISTS", "settings"), 0)
end)

test("stays closed for a month, and removes all visitors", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a b")
  t.assert_equal(room.call(0, "CLOSE")[1], 2)
  t.assert_equal(join(0, "a b c"), "closed, closed, closed")
  t.assert_equal(room.format_ticket(room.call(0, "ADMIT a")), "closed")
  t.assert_equal(room.call(0, "PAUSE")[1], 2)
  t.assert_equal(command("PTTL", "settings"), -1)
  t.assert_equal(join(MONTH_MS, "a"), "closed")
  room.call(MONTH_MS, "RESUME")
  t.assert_equal(join(MONTH_MS, "b a"), "in, waits 1")
end)

test("resets to a new opening, once old passes have expired", function()
  local join = room.create_caller("JOIN", "1 PASS 5000")
  join(0, "a b")
  room.call(0, "SET RATE 7")
  local status = room.call(0, "RESET")
  t.assert_equal({ status[2], status[4], status[7], status[15] }, { 0, 0, 7, t.EPOCH + 1 })
  t.assert_equal(room.create_caller("CHECK", "1")(1, "a b"), "absent, absent")
  t.assert_equal(join(4999, "c b"), "waits 1, waits 2")
  t.assert_equal(join(5000, "b c"), "waits 1, in")
end)

test("deletes every key", function()
  room.call_in_batches(0, "JOIN x 2", "v", 30)
  room.call(0, "LEAVE v9")
  room.call(0, "PAUSE")
  t.assert_equal(room.call(0, "DELETE"), room.call(0, "SHOW"))
  t.assert_equal(command("DBSIZE"), 0)
end)

test("lets an operator's limits override any configuration, and else the newest", function()
  room.create_caller("JOIN", "1")(0, "a b c d")
  t.assert_equal(room.create_caller("JOIN", "2 RATE 9")(0, "b"), "in")
  t.assert_equal(get_limits(0), "2 9 60000 0 0 2 9 60000")
  room.call(0, "SET CAPACITY 3 RATE 0")
  t.assert_equal(room.create_caller("JOIN", "50 RATE 1")(0, "c d"), "in, waits 1")
  t.assert_equal(get_limits(0), "3 0 60000 1 1 50 1 60000")
  room.call(0, "UNSET capacity")
  t.assert_equal(room.create_caller("JOIN", "50 RATE 1")(0, "d"), "in")
  room.call(0, "UNSET RATE")
  t.assert_equal(get_limits(0), "50 1 60000 0 0 50 1 60000")
end)

test("does not honour an offer past a lowered capacity", function()
  local join = room.create_caller("JOIN", "2")
  join(0, "a b c")
  room.call(0, "LEAVE a")
  room.call(0, "SET CAPACITY 1")
  t.assert_equal(join(0, "b c"), "in, waits 1")
  room.call(0, "LEAVE b")
  t.assert_equal(join(0, "c"), "in")
end)

test("admits one visitor out of turn, who then takes up a slot", function()
  local join = room.create_caller("JOIN", "1 SESSION 9000")
  join(0, "a b c d")
  t.assert_equal(room.call(0, "ADMIT c")[5], 9000)
  t.assert_equal(room.call(0, "ADMIT stranger SESSION 10")[5], 10)
  t.assert_equal(room.call(5, "ADMIT stranger")[5], 5)
  t.assert_equal(join(5, "c stranger b d e"), "in, in, waits 1, waits 2, waits 3")
  room.call(10, "LEAVE a")
  t.assert_equal(join(10, "b"), "waits 1")
  room.call(10, "LEAVE c")
  t.assert_equal(join(10, "b"), "in")
end)

test("gives every key but the settings a time to live, each its own", function()
  local join = room.create_caller("JOIN", "2")
  join(0, "a b c d")
  room.call_in_batches(0, "JOIN x 2", "v", 40)
  room.call(0, "LEAVE a")
  join(15000, "d")
  join(30000, "v1 c")
  room.call(30000, "LEAVE v9")
  local previous = math.huge
  for index = 2, #room.KEYS do
    local ttl = command("PTTL", room.KEYS[index])
    t.assert_between(ttl, 4800000, 5000000, room.KEYS[index])
    previous = math.min(previous, ttl)
  end
  t.assert_between(command("PTTL", "line") - previous, 1000, 60000)
end)

test("restarts when it has been idle past its time, or has lost its count", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a b")
  t.assert_equal(join(MONTH_MS, "c a b"), "in, waits 1, waits 2")
  for _, evicted in ipairs({ "sessions", "line" }) do
    command("DEL", evicted)
    t.assert_equal(room.create_caller("CHECK", "1")(MONTH_MS, "a c"), "absent, absent")
    t.assert_equal(join(MONTH_MS, "c a"), "in, waits 1")
  end
end)

test("names a bad argument, and writes nothing", function()
  for line, message in pairs({
    ["JOIN a"] = "capacity needs a value",
    ["JOIN a 0"] = "capacity must be",
    ["JOIN a 1 SESSION 10 LONGEST 9"] = "longest_ms must be at least",
    ["JOIN a 1 ITEMS 129"] = "items must be",
    ["SET"] = "SET needs",
    ["SET CAPACITY 1 PERIOD 5"] = "SET needs",
    ["UNSET MODE"] = "setting must be",
  }) do
    t.assert_matches(room.call(nil, line), "^BADARG " .. message)
  end
  t.assert_matches(t.run_script("waiting_room k , SHOW"), "^BADARG SHOW takes the keys")
  t.assert_equal(command("DBSIZE"), 0)
end)

test("leaves a key that has an unexpected type or format untouched", function()
  for _, key in ipairs(room.KEYS) do
    for _, write_command in ipairs({ { "SET", key, "x" }, { "HSET", key, "a", "x" }, { "ZADD", key, 1, "x" } }) do
      command(unpack(write_command))
      for _, line in ipairs({ "JOIN a 1", "DELETE" }) do
        t.assert_equal(room.call(0, line), "BADSTATE " .. key)
      end
      t.assert_equal({ command("DBSIZE"), command("PTTL", key), command("DEL", key) }, "1 -1 1")
    end
  end
end)
