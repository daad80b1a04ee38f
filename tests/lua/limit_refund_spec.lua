-- Refunds, charges, and a server clock that steps back.
local t = require("support")

local function call_bucket(operation, reservation, cost, at)
  local line = "multi_limit k %s , %s RULE token_bucket 60000 60000 COST %d"
  return t.run_script(string.format(line, reservation, operation, cost), at)
end

test("overlapping reservations are refunded in full", function()
  call_bucket("TAKE", "", 30000, 0)
  call_bucket("RESERVE", "a", 4000, 0)
  call_bucket("RESERVE", "b", 4000, 0)
  call_bucket("SETTLE", "a", 100, 5000)
  t.assert_equal(call_bucket("SETTLE", "b", 100, 5000)[2], 34800)
  t.assert_equal(command("STRLEN", "k"), 27)
end)

test("a settlement returns nothing that has been refilled", function()
  call_bucket("RESERVE", "a", 4000, 0)
  call_bucket("RESERVE", "b", 4000, 2000)
  t.run_script("token_bucket k , TAKE 60000 60000 COST 10000", 3000)
  call_bucket("SETTLE", "b", 0, 3000)
  t.assert_equal(call_bucket("SETTLE", "a", 0, 3000)[2], 50000)
end)

test("overlapping reservations of one unit that settle at 0 cost nothing", function()
  for _, refill in ipairs({ "CONTINUOUS", "INTERVAL" }) do
    t.assert_timeline("multi_limit k %s RULE token_bucket 5 900000 REFILL " .. refill .. " COST 1", {
      { 0, "a , RESERVE", "1 4 0 " .. (refill == "INTERVAL" and 900000 or 180000) .. " 0" },
      { 100, "b , RESERVE", "1 3 0 " .. (refill == "INTERVAL" and 899900 or 359900) .. " 0" },
    })
    t.run_script("multi_limit k a , SETTLE RULE token_bucket 5 900000 COST 0 REFILL " .. refill, 200)
    t.assert_equal(
      t.run_script("multi_limit k b , SETTLE RULE token_bucket 5 900000 COST 0 REFILL " .. refill, 300),
      "1 5 0 0 0"
    )
  end
end)

test("a reservation from before a reset returns nothing", function()
  call_bucket("RESERVE", "a", 4000, 0)
  t.run_script("token_bucket k , RESET")
  call_bucket("TAKE", "", 10000, 1)
  t.assert_equal(call_bucket("SETTLE", "a", 0, 1)[2], 50000)
end)

test("a take that a higher limit refilled is not refunded after the old limit returns", function()
  t.assert_timeline("token_bucket k , %s", {
    { 0, "TAKE 10 3600000 COST 10", "1 0 0 3600000" },
    { 1, "TAKE 3600000 3600000", "1 3599989 0 11" },
    { 1000, "TAKE 10 3600000 COST 10", "1 0 0 3600000" },
    { 1001, "REFUND 10 3600000 COST 10 AT 1800000000000", "1 0 0 3599999" },
  })
end)

test("a refund counts only the refill before the last write against its take", function()
  t.assert_timeline("token_bucket k , %s", {
    { 0, "TAKE 1000 1000 COST 400", "1 600 0 400" },
    { 10, "TAKE 1000 1000 COST 500", "1 110 0 890" },
    { 300, "REFUND 1000 1000 COST 100 TAKEN 400 AT 1800000000000", "1 500 0 500" },
  })
end)

test("a refund under an old rule leaves the bucket refilling at the current one", function()
  t.run_script("token_bucket k , TAKE 1000000 1000000 COST 5", 0)
  t.run_script("token_bucket k , TAKE 10 1000000 COST 5", 0)
  t.run_script("token_bucket k , REFUND 1000000 1000000 AT 1800000000000", 0)
  t.assert_equal(t.run_script("token_bucket k , PEEK 10 1000000", 1000)[2], 1)
end)

test("a reservation on a log is settled behind 1,100 other takes", function()
  t.run_script("multi_limit k r , RESERVE RULE sliding_log 100000 3600000 COST 50000", 0)
  for first = 1, 1100, 100 do
    local times = {}
    for at = first, first + 99 do
      times[#times + 1] = string.format("%d", t.EPOCH + at)
    end
    t.run_script(
      "sliding_log" .. string.rep(" k", 100) .. " , TAKE 100000 3600000 EACH NOW " .. table.concat(times, " ")
    )
  end
  t.assert_equal(t.run_script("multi_limit k r , SETTLE RULE sliding_log 100000 3600000 COST 100", 2000)[2], 98800)
end)

for _, name in ipairs({ "token_bucket", "leaky_bucket", "fixed_window", "sliding_log", "sliding_counter" }) do
  local rule = "3 3600000" .. (name == "leaky_bucket" and " QUEUE 2" or "")

  test(name .. " re-anchors state that is dated a day ahead, and keeps its used units", function()
    local tomorrow_ms = command("TIME")[1] * 1000 + 86400000
    t.run_script(string.format("%s k , TAKE %s COST 3 NOW %d", name, rule, tomorrow_ms))
    local refusal = t.run_script(name .. " k , TAKE " .. rule)
    t.assert_equal({ refusal[1], refusal[2] }, "0 0")
    t.assert_between(refusal[3], 1, name == "sliding_counter" and 3600001 or 3600000, "wait_ms")
    local later_ms = command("TIME")[1] * 1000 + 1000 + refusal[3]
    t.assert_equal(t.run_script(string.format("%s k , TAKE %s NOW %d", name, rule, later_ms))[1], 1)
  end)

  test(name .. " is charged past its capacity, or only up to it", function()
    local function call(operation, cost, at)
      return t.run_script(
        string.format("multi_limit k , %s WITHDEBT RULE %s %s COST %d", operation, name, rule, cost),
        at
      )
    end
    t.assert_equal(call("CHARGE AGE 7200000", 2, 7200000)[2], 3)
    t.assert_equal(call("CHARGE CLAMP", 5, 7200000)[2], 0)
    t.assert_equal(call("CHARGE", 2, 7200000)[2], -2)
    t.assert_equal(call("SETUSED", 1, 7200000)[2], 2)
    t.assert_matches(call("TAKE OVERDRAW", 9, 7200000), "^0 %-7 [1-9]")
    t.assert_equal(call("SETUSED", 0, 7200000), "1 3 0 0 0")
    t.assert_equal(command("EXISTS", "k"), 0)
  end)
end

test("OVERDRAW charges only the rules that refuse", function()
  local line = "multi_limit a b , TAKE OVERDRAW DETAIL WITHDEBT RULE fixed_window 1 1000 RULE fixed_window 5 1000"
  t.run_script(line, 0)
  t.assert_equal(t.run_script(line, 0), "0 -1 1000 1000 1 -1 1000 1000 4 0 1000")
end)

test("REPEAT stops at the first refusal, and MOREKEYS adds items", function()
  local reply = t.run_script("fixed_window a , TAKE 2 1000 MOREKEYS 1 b EACH REPEAT 9 1", 0)
  t.assert_equal(reply, "1 1 0 1000 1 0 0 1000 0 0 1000 1000 1 1 0 1000")
  t.assert_matches(t.run_script("fixed_window a , TAKE 2 1000 MOREKEYS 2 b"), "^BADARG MOREKEYS has too few")
end)

test("the slot of a holder that stops renewing returns within one lease", function()
  t.assert_timeline("multi_limit k , %s RULE in_flight 1 5000", {
    { 0, "TAKE HOLDER a", "1 0 0 5000 0" },
    { 4000, "TAKE HOLDER b", "0 0 1000 5000 1" },
    { 4000, "RENEW HOLDER a", "1 0 0 5000 0" },
    { 8999, "TAKE HOLDER b", "0 0 1000 5000 1" },
    { 9000, "TAKE HOLDER b", "1 0 0 5000 0" },
    { 9000, "RENEW HOLDER a", "0 0 0 5000 0" },
    { 9000, "RELEASE HOLDER a", "0 0 0 5000 0" },
    { 9000, "RELEASE HOLDER b", "1 1 0 0 0" },
  })
  command("ZADD", "scores", 1, "ada")
  t.assert_equal(t.run_script("multi_limit scores , TAKE HOLDER a RULE in_flight 1 5000"), "BADSTATE scores")
end)

test("an overdraw above the limit is charged to an empty key under every algorithm", function()
  for _, name in ipairs({ "token_bucket", "fixed_window", "sliding_log", "sliding_counter" }) do
    local line = string.format("multi_limit %s , TAKE OVERDRAW WITHDEBT RULE %s 10 1000 COST 25", name, name)
    t.assert_matches(t.run_script(line, 0), "^0 %-15 [1-9]", name)
  end
end)

test("a charge moves a bucket to its rule's rate", function()
  t.run_script("multi_limit k , CHARGE RULE token_bucket 1000 1000 COST 5", 0)
  t.run_script("multi_limit k , CHARGE RULE token_bucket 10 1000 COST 95", 0)
  t.assert_equal(t.run_script("token_bucket k , PEEK 10 1000", 100), "0 0 9000 9900")
end)

test("neither a shorter KEEP nor a clock that stepped back loses a refund", function()
  local rule = " RULE token_bucket 100 3600000 COST "
  t.run_script("token_bucket k , TAKE 100 3600000", 100001)
  t.run_script("multi_limit k a , RESERVE" .. rule .. 50, 100000)
  t.run_script("multi_limit k b , RESERVE KEEP 1000" .. rule .. 1, 102000)
  t.assert_equal(t.run_script("multi_limit k a , SETTLE" .. rule .. 0, 102000)[2], 98)
end)

test("a log's wait skips an entry that a refund has emptied", function()
  local times = {}
  for at = 0, 301 do
    times[#times + 1] = string.format("%d", t.EPOCH + (at < 300 and at or at == 300 and 1000 or 9000))
  end
  t.run_script("sliding_log" .. string.rep(" k", #times) .. " , TAKE 1000 10000 EACH NOW " .. table.concat(times, " "))
  t.run_script("sliding_log k , REFUND 1000 10000 AT " .. times[1], 9000)
  t.run_script("sliding_log k , REFUND 1000 10000 AT " .. times[301], 9000)
  t.run_script("sliding_log k , TAKE 1000 10000 COST 999", 10500)
  t.assert_equal(t.run_script("sliding_log k , TAKE 1000 10000", 10500)[3], 8500)
end)
