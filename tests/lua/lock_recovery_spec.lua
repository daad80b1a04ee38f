local support = require("support")
local assert_equal, run_script, EPOCH = support.assert_equal, support.run_script, support.EPOCH

--- Queues a waiter with a heartbeat of 3 s, and returns the ACQUIRE that it must send if its entry vanishes.
local function enqueue_waiter(acquire, at)
  local reply = run_script(acquire .. " WAIT 3000 WITHRECOVERY", at)
  return string.format("%s WAIT 3000 RECOVER %d MAXLEASE %d MAXHOLDERS %d", acquire, unpack(reply, #reply - 2))
end

local function is_held(token, at)
  return run_script("mutex k , RENEW " .. token .. " 1000", at)[1] == 1
end

test("WITHRECOVERY appends its fields to every item", function()
  local fence = EPOCH * 1000
  assert_equal(
    run_script("mutex k k j , ACQUIRE - 9000 WAIT 3000 WITHRECOVERY EACH TOKEN a b c", 0),
    { 1, fence, "0 0 0 0 0", "0 0 1 1000", EPOCH + 3000, "9000 1000000000", 1, fence, "0 0 0 0 0" }
  )
end)

test("a waiter waits for the holder's lease, counted from the loss, and not for its own", function()
  run_script("mutex k , ACQUIRE a 2000", 0)
  local recover = enqueue_waiter("mutex k , ACQUIRE w 900000", 1500)
  run_script("mutex k , RENEW a 2000", 1900)
  command("DEL", "k")
  assert_equal(run_script(recover, 2000), "0 0 1 1000")
  assert_equal(run_script("mutex k , SHOW", 2000)[6][1][1], "RECOVERY")
  assert_equal(run_script("mutex k , ACQUIRE newcomer 1000", 2000), "0 0 0 2000")
  assert_equal(is_held("w", 3999), false)
  assert_equal(is_held("w", 4000), true)
end)

test("the bound covers a waiter ahead that may have been admitted since", function()
  run_script("mutex k , ACQUIRE a 1000", 0)
  enqueue_waiter("mutex k , ACQUIRE ahead 50000", 1)
  assert_equal(run_script("mutex k , ACQUIRE w 1000 WAIT 3000 WITHRECOVERY", 2)[6], 50000)
end)

test("the bound of an old holder is exact after its next renewal", function()
  run_script("mutex k , ACQUIRE a 9000", 0)
  run_script("mutex k , RENEW a 9000", 8000)
  assert_equal(run_script("mutex k , ACQUIRE w 1000 WAIT 3000 WITHRECOVERY", 9000)[6], 17000)
  run_script("mutex k , RENEW a 9000", 9500)
  run_script("mutex k , RENEW a 1", 9600)
  assert_equal(run_script("mutex k , RENEW w 1000 WITHRECOVERY", 9700)[6], 9000)
end)

test("a confirmation or BREAK ends the wait, for later waiters too", function()
  for _, line in ipairs({ "mutex k , CANCEL a LOST EXCLUSIVE", "mutex k , BREAK" }) do
    command("DEL", "k")
    run_script("mutex k , ACQUIRE a 60000", 0)
    local first, second = enqueue_waiter("mutex k , ACQUIRE w1 1000", 1), enqueue_waiter("mutex k , ACQUIRE w2 1000", 1)
    command("DEL", "k")
    assert_equal(run_script(first, 10)[3], 1)
    run_script(line, 11)
    assert_equal(is_held("w1", 12), true, line)
    assert_equal(run_script(second, 13)[3], 1)
    run_script("mutex k , RELEASE w1", 14)
    assert_equal(is_held("w2", 15), true, line)
  end
end)

test("every shared holder must confirm, and a resent confirmation counts once", function()
  run_script("semaphore k , ACQUIRE a 60000 2", 0)
  run_script("semaphore k , ACQUIRE b 60000 2", 0)
  local recover = enqueue_waiter("semaphore k , ACQUIRE w 1000 2", 1)
  command("DEL", "k")
  run_script("semaphore k , CANCEL a LOST SHARED", 2)
  assert_equal(run_script(recover, 3)[3], 1)
  run_script("semaphore k , CANCEL a LOST SHARED", 4)
  assert_equal(is_held("w", 5), false)
  run_script("semaphore k , CANCEL b LOST SHARED", 6)
  assert_equal(is_held("w", 7), true)
end)

test("a holder that was broken confirms nothing", function()
  run_script("mutex k , ACQUIRE broken 60000", 0)
  run_script("mutex k , BREAK", 1)
  run_script("mutex k , CANCEL broken LOST EXCLUSIVE", 2)
  assert_equal(run_script(string.format("mutex k , ACQUIRE w 1000 WAIT 3000 RECOVER %d", EPOCH + 3000), 3)[3], 1)
end)

test("the release of a holder that survived the loss confirms, and a newcomer's does not", function()
  for granted_at, expected in pairs({ [0] = true, [20] = false }) do
    command("DEL", "k")
    run_script("mutex k , ACQUIRE a 60000", granted_at)
    run_script(string.format("mutex k , ACQUIRE w 1000 WAIT 3000 RECOVER %d MAXLEASE 60000", EPOCH + 3010), 30)
    assert_equal(run_script("mutex k , RELEASE a", 40), "1 1")
    assert_equal(is_held("w", 50), expected)
  end
end)

test("a waiter that only missed its heartbeat delays nobody", function()
  run_script("mutex k , ACQUIRE a 60000", 0)
  local recover = enqueue_waiter("mutex k , ACQUIRE w 1000", 1)
  run_script("mutex k , RELEASE a", 5000)
  assert_equal(run_script(recover, 30000)[1], 1)
end)

test("an entry that expired on a stale replica counts as lost", function()
  run_script("mutex k , ACQUIRE a 9000", 0)
  enqueue_waiter("mutex k , ACQUIRE w 1000", 1)
  local recover = string.format("mutex k , ACQUIRE w 1000 WAIT 3000 RECOVER %d MAXLEASE 9000", EPOCH + 11000)
  assert_equal(run_script(recover, 10000)[3], 1)
end)
