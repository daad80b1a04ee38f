-- Order, capacity and sessions in the waiting room.
local room = require("room_support")
local t = require("support")

test("admits at once while there is room, and then queues", function()
  local opening = t.format_value(t.EPOCH)
  t.assert_equal(room.call(0, "JOIN a 2"), "1 0 0 0 600000 0 " .. opening)
  t.assert_equal(room.call(1000, "join b 2"), "1 0 0 0 600000 0 " .. opening)
  t.assert_equal(room.call(2000, "JOIN c 2"), "2 1 598000 2000 0 0 " .. opening)
  t.assert_equal(room.call(2000, "JOIN d 2"), "2 2 898000 2000 0 0 " .. opening)
  t.assert_equal(room.call(2000, "JOIN e 2"), "2 3 1198000 4000 0 0 " .. opening)
  t.assert_equal(room.get_counts(2000), "2 0 3")
end)

test("gives the same position to a visitor who asks again, even within one call", function()
  local join = room.create_caller("JOIN", "1")
  t.assert_equal(join(0, "a b c b a c"), "in, waits 1, waits 2, waits 1, in, waits 2")
  local reply = room.call(0, "JOIN x 1 ITEMS 3 EACH VISITOR d e d")
  t.assert_equal({ reply[2], reply[9], reply[16] }, "3 4 3")
  t.assert_equal(room.get_counts(0), "1 0 4")
end)

test("CHECK never joins the queue", function()
  t.assert_equal(room.create_caller("CHECK", "1")(0, "a"), "absent")
  t.assert_equal(room.create_caller("JOIN", "1")(0, "b c"), "in, waits 1")
  t.assert_equal(room.create_caller("CHECK", "1")(0, "a b c"), "absent, in, waits 1")
end)

test("keeps a freed slot for the first waiter, whoever asks first", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a b c")
  t.assert_equal(room.call(5, "LEAVE a"), "1")
  t.assert_equal(room.call(5, "LEAVE a"), "0")
  t.assert_equal(join(6, "d c a b"), "waits 2, waits 1, waits 3, in")
end)

test("moves everyone up behind a waiter who leaves", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a b c d e")
  room.call(0, "LEAVE c")
  t.assert_equal(join(0, "b d e c"), "waits 1, waits 2, waits 3, waits 4")
  room.call(0, "LEAVE x ITEMS 2 EACH VISITOR b a")
  t.assert_equal(join(0, "c e d"), "waits 2, waits 1, in")
  t.assert_equal(command("EXISTS", "gaps"), 0)
end)

test("ends a session on time, and sends its visitor to the tail", function()
  local join = room.create_caller("JOIN", "1 SESSION 5000")
  join(0, "a b")
  t.assert_equal(join(4999, "b a"), "waits 1, in")
  t.assert_equal(room.get_counts(5000), "0 0 1")
  t.assert_equal(join(5000, "a b"), "waits 1, in")
end)

test("extends a session on activity, up to longest_ms", function()
  for _, step in ipairs({ { 0, 5000 }, { 4000, 5000 }, { 8000, 4000 }, { 11999, 1 } }) do
    t.assert_equal(room.call(step[1], "JOIN a 1 SESSION 5000 LONGEST 12000")[5], step[2])
    t.assert_equal(room.get_counts(step[1]), "1 0 0")
  end
  t.assert_equal(room.get_counts(12000), "0 0 0")
  t.assert_equal(room.create_caller("CHECK", "1")(12000, "a"), "absent")
end)

test("hands out no more slots in a period than the rate", function()
  local join = room.create_caller("JOIN", "100 RATE 2 PERIOD 1000")
  t.assert_equal(join(100, "a b c d e"), "in, in, waits 1, waits 2, waits 3")
  t.assert_equal(room.call(300, "JOIN e 100 RATE 2 PERIOD 1000")[3], 1800, "eta")
  t.assert_equal(join(1099, "c"), "waits 1")
  t.assert_equal(join(1100, "e d c"), "waits 1, in, in")
  t.assert_equal(join(2100, "e f g"), "in, in, waits 1")
end)

test("passes an offer on within a long period, and still keeps to the rate", function()
  local join = room.create_caller("JOIN", "100 RATE 1 PERIOD 10000 CLAIM 1000")
  join(0, "a gone leaver b c d e")
  t.assert_equal(join(10000, "leaver b c d"), "waits 1, waits 2, waits 3, waits 4")
  t.assert_equal(join(10900, "leaver b c d"), "waits 1, waits 2, waits 3, waits 4")
  t.assert_equal(join(11800, "b c d"), "waits 1, waits 2, waits 3")
  room.call(11800, "LEAVE leaver")
  t.assert_equal(join(11800, "b c d"), "in, waits 1, waits 2")
  t.assert_equal(join(21799, "c d"), "waits 1, waits 2")
  t.assert_equal(join(21800, "d"), "waits 1")
  t.assert_equal(join(31800, "c d"), "in, waits 1", "an offer counts in the period into which it lasts")
end)

test("refuses newcomers while the queue is full", function()
  local join = room.create_caller("JOIN", "1 QUEUE 2")
  t.assert_equal(join(0, "a b c d c"), "in, waits 1, waits 2, full, waits 2")
  room.call(0, "LEAVE b")
  t.assert_equal(join(0, "d e"), "waits 2, full")
end)

test("keeps the slot of a leaver while their pass may work", function()
  local join = room.create_caller("JOIN", "1 PASS 5000")
  join(0, "a b")
  join(1000, "a")
  room.call(2000, "LEAVE a")
  t.assert_equal(join(5999, "b"), "waits 1")
  t.assert_equal(join(6000, "b"), "in")
end)

test("passes an unclaimed slot on, and tells its visitor", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a b c d")
  room.call(1000, "LEAVE a")
  t.assert_equal(join(11000, "c d"), "waits 1, waits 2")
  t.assert_equal(join(21999, "c"), "waits 1", "the poll was due at 2000")
  t.assert_equal(join(22000, "c"), "in")
  t.assert_equal(join(23000, "b d"), "waits 1 missed, waits 2")
  t.assert_equal(room.get_counts(23000), "1 0 2")
  room.call(24000, "LEAVE c")
  t.assert_equal(join(24000, "d b"), "waits 1, in")
end)

test("is delayed only once by a long run of departed waiters", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a")
  room.call_in_batches(0, "JOIN x 1", "gone", 300)
  room.call(0, "LEAVE a")
  local at, ticket = 0, room.call(0, "JOIN z 1")
  while ticket[1] == 2 and at < 600000 do
    at = at + ticket[4]
    ticket = room.call(at, "JOIN z 1")
  end
  t.assert_equal(room.format_ticket(ticket), "in")
  t.assert_between(at, 20000, 60000)
end)

test("keeps the positions of skipped waiters, in their order", function()
  local join = room.create_caller("JOIN", "1")
  join(0, "a first second awake last")
  for at = 20000, 240000, 20000 do
    t.assert_equal(join(at, "awake last"), "waits 3, waits 4")
  end
  room.call(240000, "LEAVE a")
  t.assert_equal(join(240000, "awake"), "in")
  t.assert_equal(join(250000, "second first second last"), "waits 1 missed, waits 1 missed, waits 2 missed, waits 3")
  room.call(250000, "LEAVE awake")
  t.assert_equal(join(250000, "last second first"), "waits 2, waits 1 missed, in")
end)

test("removes a waiter after away_ms", function()
  local join = room.create_caller("JOIN", "1 QUEUE 2 AWAY 30000")
  join(0, "a b c")
  t.assert_equal(join(16000, "c d"), "waits 2, full")
  t.assert_equal(join(32000, "c d b"), "waits 1, waits 2, full")
end)

test("keeps order and offers through an outage longer than a session", function()
  local join = room.create_caller("JOIN", "2")
  join(0, "a b c d e f")
  room.call(0, "LEAVE a")
  t.assert_equal(join(1800000, "new f e d c"), "waits 3, waits 2, waits 1, in, in")
end)

test("grants nothing when the clock steps back", function()
  local join = room.create_caller("JOIN", "1 SESSION 5000")
  join(10000, "a b")
  t.assert_equal(join(0, "b"), "waits 1")
  t.assert_equal(room.call(0, "JOIN a 1 SESSION 5000")[5], 5000)
end)

test("shuffles those who come early, and queues later ones behind them", function()
  local configuration = string.format("1 OPENS %d", t.EPOCH + 10000)
  local early = room.call_in_batches(0, "JOIN x " .. configuration, "v", 40)
  t.assert_equal({ unpack(early[1], 1, 6) }, "2 0 10000 12000 0 3")
  room.call(1, "LEAVE v7")
  room.call_in_batches(2, "JOIN x " .. configuration, "w", 20)
  room.call(9999, "PAUSE")
  t.assert_equal(room.create_caller("JOIN", configuration)(10000, "late"), "waits 60 paused")
  local taken, unmoved = {}, 0
  for prefix, count in pairs({ v = 40, w = 20 }) do
    for index, ticket in ipairs(room.call_in_batches(10000, "CHECK x " .. configuration, prefix, count)) do
      taken[ticket[2]] = true
      unmoved = unmoved + (ticket[2] == index and 1 or 0)
    end
  end
  for position = 1, 59 do
    t.assert_equal(taken[position], true, "position " .. position)
  end
  t.assert_between(unmoved, 0, 8)
end)

test("removes expired records", function()
  room.call_in_batches(0, "JOIN x 300 SESSION 1000", "v", 300)
  for _ = 1, 10 do
    room.call(2000, "CHECK x 300")
  end
  for shard = 0, 3 do
    t.assert_equal(command("HKEYS", "roster" .. shard), "roster")
  end
  t.assert_equal(command("HLEN", "line"), 2, "the state and the last page")
  t.assert_equal(command("EXISTS", "sessions", "offers"), 0)
end)
