local support = require("support")
local assert_equal, assert_matches, assert_between, run_script =
  support.assert_equal, support.assert_matches, support.assert_between, support.run_script

--- The fencing token of the nth grant or waiter at a time.
local function get_fence(at, nth)
  return string.format("%d", (support.EPOCH + at) * 1000 + (nth or 0))
end

local function format_grant(at, nth)
  return "1 " .. get_fence(at, nth) .. " 0 0"
end

local function get_counts(at)
  local status = run_script("mutex k , SHOW", at)
  return { status[1], status[2] }
end

test("only the holder's token renews and releases", function()
  support.assert_timeline("mutex k , %s", {
    { 0, "ACQUIRE a 1000", format_grant(0) },
    { 100, "acquire b 1000", "0 0 0 900" },
    { 100, "RENEW b 1000", "0 0 0 0" },
    { 100, "RELEASE b", "0 1" },
    { 500, "RENEW a 1000", format_grant(0) },
    { 600, "RENEW a 1", format_grant(0) },
    { 1499, "ACQUIRE b 1000", "0 0 0 1" },
    { 1500, "RENEW a 1000", "0 0 0 0" },
    { 1500, "RELEASE a", "0 1" },
    { 1500, "ACQUIRE b 1000", format_grant(1500) },
  })
end)

test("a resent call does what the first did", function()
  support.assert_timeline("mutex k , %s", {
    { 0, "ACQUIRE a 1000", format_grant(0) },
    { 1, "ACQUIRE a 1000", format_grant(0) },
    { 2, "RELEASE a", "1 1" },
    { 2, "RELEASE a", "1 1" },
    { 3, "ACQUIRE b 1000", format_grant(3) },
    { 3, "RELEASE a", "1 1" },
    { 4, "ACQUIRE c 1000 WAIT 900", "0 0 1 300" },
    { 4, "ACQUIRE c 1000 WAIT 900", "0 0 1 300" },
    { 5, "RELEASE b", "1 1" },
    { 5, "RELEASE b", "1 1" },
    { 5, "RELEASE a", "1 1" },
    { 6, "ACQUIRE c 1000 WAIT 900", format_grant(5) },
    { 7, "RELEASE c", "1 1" },
    { 7, "RELEASE c", "1 1" },
  })
end)

test("a release says when it may have forgotten, and never credits a token with an earlier hold", function()
  for index = 1, 30 do
    run_script("mutex k , ACQUIRE token" .. index .. " 1000", 0)
    assert_equal(run_script("mutex k , RELEASE token" .. index, 0), "1 1")
  end
  assert_equal(run_script("mutex k , RELEASE token1", 0), "0 0")
  run_script("mutex k , ACQUIRE token30 1000", 0)
  assert_equal(run_script("mutex k , RELEASE token30", 1000)[1], 0)
end)

test("fencing tokens increase when the clock stands still or steps back, and after the key is gone", function()
  support.assert_timeline("mutex k , %s", {
    { 50, "ACQUIRE a 1000", format_grant(50) },
    { 50, "RELEASE a", "1 1" },
    { 50, "ACQUIRE b 1000", format_grant(50, 1) },
    { 10, "ACQUIRE c 1000", "0 0 0 1040" },
    { 10, "RELEASE b", "1 1" },
    { 10, "ACQUIRE c 1000", format_grant(50, 2) },
  })
  command("DEL", "k")
  assert_equal(run_script("mutex k , ACQUIRE d 1000", 51), format_grant(51))
end)

test("waiters are served in order, and no request bypasses the queue", function()
  support.assert_timeline("mutex k , %s", {
    { 0, "ACQUIRE a 10000", format_grant(0) },
    { 1, "ACQUIRE z 10000 WAIT 3000", "0 0 1 1000" },
    { 1, "ACQUIRE y 10000 WAIT 3000", "0 0 2 1000" },
    { 1, "ACQUIRE x 10000 WAIT 3000", "0 0 3 1000" },
    { 2, "RELEASE y", "0 1" },
    { 3, "RELEASE a", "1 1" },
    { 3, "ACQUIRE b 10000", "0 0 0 2998" },
    { 4, "RENEW x 10000", "0 0 1 1000" },
    { 5, "RENEW z 10", format_grant(3) },
    { 6, "RENEW x 10000", "0 0 1 9" },
    { 15, "RENEW x 10000", format_grant(15) },
    { 16, "RELEASE x", "1 1" },
  })
  assert_equal(command("TYPE", "k"), "string")
end)

test("five dead waiters cost one heartbeat timeout together", function()
  run_script("mutex k , ACQUIRE a 60000", 0)
  for index = 1, 5 do
    run_script("mutex k , ACQUIRE dead" .. index .. " 60000 WAIT 5000", index)
  end
  support.assert_timeline("mutex k , %s", {
    { 10, "ACQUIRE live 60000 WAIT 30000", "0 0 6 4991" },
    { 20, "RELEASE a", "1 1" },
    { 5000, "RENEW live 60000", "0 0 5 1" },
    { 5005, "RENEW live 60000", format_grant(5005) },
    { 5005, "RENEW dead1 60000", "0 0 0 0" },
  })
end)

test("an ACQUIRE that arrives after its CANCEL gets nothing", function()
  support.assert_timeline("mutex k , %s", {
    { 0, "CANCEL a", "0 1" },
    { 1, "ACQUIRE a 1000 WAIT 1000", "0 0 0 29999" },
    { 2, "ACQUIRE b 1000", format_grant(2) },
    { 3, "CANCEL b", "1 1" },
    { 3, "CANCEL b", "1 1" },
    { 4, "RENEW b 1000", "0 0 0 0" },
    { 30000, "ACQUIRE a 1000", format_grant(30000) },
  })
end)

test("BREAK evicts the holders and keeps the waiters", function()
  support.assert_timeline("rwlock k , %s", {
    { 0, "ACQUIRE a 9000 READ", format_grant(0) },
    { 1, "ACQUIRE b 9000 READ", format_grant(1) },
    { 2, "ACQUIRE w 9000 WRITE WAIT 3000", "0 0 1 1000" },
    { 3, "BREAK FENCE " .. get_fence(0), "1 0 " .. get_fence(0) },
    { 4, "BREAK", "1 0 " .. get_fence(2) },
    { 5, "BREAK FENCE " .. get_fence(2), "0 0 " .. get_fence(2) },
    { 5, "RENEW w 9000", format_grant(4) },
    { 5, "RELEASE a", "0 1" },
    { 5, "ACQUIRE b 9000 READ WAIT 3000", "0 0 0 29999" },
  })
end)

test("each reader has a lease of its own", function()
  support.assert_timeline("rwlock k , %s", {
    { 0, "ACQUIRE long 5000 READ", format_grant(0) },
    { 0, "ACQUIRE short 1000 read", format_grant(0, 1) },
    { 2000, "ACQUIRE w 1000 WRITE", "0 0 0 3000" },
    { 5000, "ACQUIRE w 1000 WRITE", format_grant(5000) },
    { 5001, "ACQUIRE r 1000 READ", "0 0 0 999" },
  })
end)

test("a writer enters within one hold of a steady stream of readers", function()
  support.assert_timeline("rwlock k , %s", {
    { 0, "ACQUIRE r0 9000 READ WAIT 3000", format_grant(0) },
    { 50, "ACQUIRE r1 9000 READ WAIT 3000", format_grant(50) },
    { 60, "ACQUIRE w 9000 WRITE WAIT 3000", "0 0 1 1000" },
    { 100, "RELEASE r0", "1 1" },
    { 100, "ACQUIRE r2 9000 READ WAIT 3000", "0 0 2 1000" },
    { 150, "ACQUIRE r3 9000 READ WAIT 3000", "0 0 3 1000" },
    { 150, "RELEASE r1", "1 1" },
    { 151, "RENEW w 9000", format_grant(150, 1) },
    { 160, "RELEASE w", "1 1" },
    { 161, "RENEW r2 9000", format_grant(160) },
    { 161, "RENEW r3 9000", format_grant(160, 1) },
  })
end)

test("a dead holder's permit comes back after its lease, and the others keep theirs", function()
  support.assert_timeline("semaphore k , %s", {
    { 0, "ACQUIRE a 1000 3", format_grant(0) .. " 3" },
    { 1, "ACQUIRE b 1000 3", format_grant(1) .. " 3" },
    { 2, "ACQUIRE c 1000 3", format_grant(2) .. " 3" },
    { 500, "RENEW a 1000", format_grant(0) .. " 3" },
    { 500, "RENEW c 1000", format_grant(2) .. " 3" },
    { 1000, "ACQUIRE d 1000 3", "0 0 0 1 3" },
    { 1001, "ACQUIRE d 1000 3", format_grant(1001) .. " 3" },
    { 1002, "ACQUIRE e 1000 3", "0 0 0 498 3" },
  })
end)

test("a small request does not pass a large one", function()
  support.assert_timeline("semaphore k , %s", {
    { 0, "ACQUIRE a 9000 5 PERMITS 3", format_grant(0) .. " 5" },
    { 1, "ACQUIRE large 9000 5 PERMITS 4 WAIT 3000", "0 0 1 1000 5" },
    { 2, "ACQUIRE small 9000 5 WAIT 3000", "0 0 2 1000 5" },
    { 3, "RELEASE large", "0 1" },
    { 4, "RENEW small 9000", format_grant(3) .. " 5" },
  })
end)

test("the size follows the newest ACQUIRE, unless RESIZE pinned it", function()
  support.assert_timeline("semaphore k , %s", {
    { 0, "ACQUIRE a 9000 2 PERMITS 2", format_grant(0) .. " 2" },
    { 1, "ACQUIRE b 9000 2 WAIT 3000", "0 0 1 1000 2" },
    { 2, "ACQUIRE c 9000 4", format_grant(2, 1) .. " 4" },
    { 3, "ACQUIRE d 9000 4 PERMITS 2 WAIT 3000", "0 0 1 1000 4" },
    { 4, "RESIZE 1", "4" },
    { 5, "RENEW d 9000", "0 0 0 0 1" },
    { 5, "RENEW a 9000", format_grant(0) .. " 1" },
    { 60000, "ACQUIRE e 9000 4 PERMITS 2 WAIT 3000", "0 0 0 0 1" },
    { 60000, "RESIZE 0", "0" },
    { 60001, "ACQUIRE e 9000 4 PERMITS 2", format_grant(60001) .. " 4" },
    { 60002, "RESIZE 1", "2" },
    { 3669001, "ACQUIRE f 9000 4", format_grant(3669001) .. " 4" },
  })
end)

test("work per call is bounded, and the next call continues", function()
  run_script("rwlock k , ACQUIRE w 9000 WRITE", 0)
  for index = 1, 130 do
    run_script("rwlock k , ACQUIRE r" .. index .. " 9000 READ WAIT 3000", 1)
  end
  run_script("rwlock k , RELEASE w", 2)
  assert_equal(get_counts(2), "100 30")
  assert_equal(run_script("rwlock k , RENEW r101 100", 3), format_grant(3))
  assert_equal(get_counts(3), "130 0")
  assert_equal(run_script("rwlock k , ACQUIRE w2 9000 WRITE", 4000), "0 0 0 0")
  assert_equal(run_script("rwlock k , ACQUIRE w2 9000 WRITE", 4000), format_grant(4000))
end)

test("SHOW lists unexpired entries, and writes nothing", function()
  local epoch = support.EPOCH
  assert_equal(run_script("mutex k , SHOW", 0), { 0, 0, 0, 0, epoch, {}, {} })
  assert_equal(command("EXISTS", "k"), 0)
  run_script("semaphore k , ACQUIRE a 1000 2 PERMITS 2 INFO ada CHANNEL c", 0)
  local ada = { "PERMITS", 2, get_fence(0), epoch, epoch + 1000, "ada" }
  assert_equal(run_script("mutex k , SHOW", 1), { 1, 0, 2, 0, epoch + 1, { ada }, {} })
  run_script("mutex k , ACQUIRE b 1000 WAIT 3000 INFO bo", 5)
  local bo = { "WRITE", 0, 0, epoch + 5, epoch + 3005, "bo" }
  assert_equal(run_script("mutex k , SHOW", 6), { 1, 1, 2, 0, epoch + 6, { ada }, { bo } })
  assert_equal(get_counts(1000), "0 1")
  assert_equal(get_counts(999), "1 1")
end)

test("a key expires soon after its last lease", function()
  local retention_ms = 5000 + 60000 -- the minute is for NOW
  local function expect_ttl(ms)
    assert_between(command("PTTL", "k"), ms + retention_ms - 20000, ms + retention_ms)
  end
  run_script("mutex k , ACQUIRE a 9000000", 0)
  expect_ttl(9000000)
  run_script("mutex k , ACQUIRE b 1000 WAIT 100000", 0)
  expect_ttl(9000000)
  run_script("mutex k , RELEASE a", 0)
  expect_ttl(100000)
  run_script("mutex k , RELEASE b", 0)
  expect_ttl(0)
  run_script("mutex j k , ACQUIRE c 9000000", 0)
  run_script("mutex j k , RELEASE c", 0)
  expect_ttl(0)
end)

test("many keys are served in order, and one with bad state stops no other", function()
  command("SET", "text", "something that is no lock at all")
  command("ZADD", "set", 1, "member")
  assert_equal(
    run_script("mutex k text k set j k , ACQUIRE - 3000 WAIT 900 EACH TOKEN a b c d e f", 0),
    { format_grant(0), "0 -1 0 0", "0 0 1 300", "0 -1 0 0", format_grant(0), "0 0 2 300" }
  )
  assert_equal(run_script("mutex k k text j , RELEASE - EACH TOKEN a c b x", 1), "1 1 1 1 0 -1 0 1")
end)

test("a key with an unexpected type or format is refused and unchanged", function()
  command("SET", "text", "something that is no lock at all")
  command("SET", "empty", "")
  command("ZADD", "set", 0, "A member that is long enough to be a head")
  command("RPUSH", "list", "element")
  local lines = { "ACQUIRE a 1000 1", "RENEW a 1000", "RELEASE a", "CANCEL a", "BREAK", "SHOW", "RESIZE 2" }
  for _, key in ipairs({ "text", "empty", "set", "list" }) do
    for _, line in ipairs(lines) do
      assert_equal(run_script("semaphore " .. key .. " , " .. line), "BADSTATE " .. key)
    end
    assert_equal(command("PTTL", key), -1)
  end
end)

test("misuse is an error that changes nothing", function()
  for line, cause in pairs({
    ["mutex k , ACQUIRE a 0"] = "lease_ms",
    ["mutex k , ACQUIRE a 31622400001"] = "lease_ms",
    ["mutex k , ACQUIRE " .. string.rep("t", 65) .. " 1000"] = "token",
    ["mutex k , ACQUIRE a 1000 WAIT 0"] = "wait_ms",
    ["mutex k , RESIZE 2"] = "operation",
    ["mutex k j , BREAK"] = "at most 1 item",
    ["rwlock k , ACQUIRE a 1000"] = "mode",
    ["semaphore k , ACQUIRE a 1000 3 PERMITS 4"] = "at most the size, 3",
  }) do
    assert_matches(run_script(line), "^BADARG .*" .. cause, line)
  end
  assert_equal(command("DBSIZE"), 0)
end)
