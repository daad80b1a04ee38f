-- Replies are allowed, remaining, wait_ms, reset_ms, refused_by.
local t = require("support")

local MEMBER_AND_ORG = " org , TAKE RULE sliding_log 5 60000 RULE fixed_window 10 60000"

test("a refused set charges nobody", function()
  local passed = {}
  for _, member in ipairs({ { "a", 8 }, { "b", 8 }, { "c", 3 } }) do
    local count = 0
    for _ = 1, member[2] do
      count = count + t.run_script("multi_limit " .. member[1] .. MEMBER_AND_ORG, 0)[1]
    end
    table.insert(passed, count)
  end
  t.assert_equal(passed, "5 5 0")
  t.assert_equal(
    t.run_script("multi_limit c" .. MEMBER_AND_ORG .. " DETAIL", 10),
    "0 0 59990 59990 2 5 0 0 0 59990 59990"
  )
  t.assert_equal(t.run_script("sliding_log c , PEEK 5 60000", 0), "1 5 0 0")
end)

test("it shares state with each of the five scripts", function()
  for name, options in pairs({
    token_bucket = "BURST 7 REFILL INTERVAL",
    leaky_bucket = "QUEUE 6",
    fixed_window = "ALIGN 5",
    sliding_log = "",
    sliding_counter = "",
  }) do
    local rule = "7 1000 " .. options
    t.run_script(name .. " alone-" .. name .. " , TAKE " .. rule, 0)
    t.run_script(name .. " " .. name .. " , TAKE " .. rule, 0)
    local alone = t.run_script(name .. " alone-" .. name .. " , TAKE " .. rule .. " COST 2", 3)
    t.assert_equal(
      t.run_script("multi_limit " .. name .. " , TAKE RULE " .. name .. " " .. rule .. " COST 2", 3),
      t.format_value(alone) .. " 0"
    )
    t.assert_equal(
      t.run_script(name .. " " .. name .. " , PEEK " .. rule, 4),
      t.run_script(name .. " alone-" .. name .. " , PEEK " .. rule, 4)
    )
  end
end)

test("the rule with the longest wait is named", function()
  local line = "multi_limit a b c , %s RULE fixed_window 1 1000 RULE fixed_window 1 9000 RULE fixed_window 1 5000"
  t.assert_timeline(
    line,
    { { 0, "PEEK", "1 1 0 0 0" }, { 0, "TAKE", "1 0 0 9000 0" }, { 1, "TAKE", "0 0 8999 8999 2" } }
  )
end)

test("several sets are decided in order, and a foreign key fails only its own", function()
  command("SET", "text", "hello")
  local rules = " , TAKE RULE fixed_window 5 1000 RULE token_bucket 2 1000"
  t.assert_equal(
    t.run_script("multi_limit a org b text c org d org" .. rules, 0),
    "1 1 0 1000 0 0 -1 0 0 2 1 0 0 1000 0 0 0 500 1000 2"
  )
  t.assert_equal(t.run_script("multi_limit b text" .. rules, 0), "BADSTATE text")
  t.assert_equal({ command("EXISTS", "b", "d"), command("GET", "text") }, "0 hello")
end)

test("misuse writes nothing", function()
  for line, expected_error in pairs({
    ["a , TAKE"] = "TAKE needs 1 to 16 RULE",
    ["a , TAKE RULE"] = "algorithm needs a value",
    ["a , TAKE RULE gcra 1 1"] = "algorithm must be",
    ["a b c , TAKE RULE sliding_log 1 1 RULE sliding_log 1 1"] = "TAKE takes one key per rule",
    ["a a , TAKE RULE sliding_log 1 1 RULE sliding_log 1 1"] = "a key stands twice",
    ["a b , TAKE RULE sliding_log 1 1 RULE sliding_log 1 1 COST 2"] = "rule 2: cost 2 is above",
    ["a , TAKE RULE sliding_log 1 1 BURST 2"] = "rule 1: BURST and REFILL are for",
    ["a b , TAKE RULE sliding_log 1 1 EACH COST 1"] = "ITEMS must be",
    ["a b , TAKE RULE sliding_log 1 1 EACH COST 1 ITEMS 2"] = "ITEMS must come before",
    ["a b , TAKE ITEMS 2 RULE sliding_log 1 1 EACH COST 1 2"] = "rule 1: cost 2 is above",
    ["a , RESERVE RULE sliding_log 1 1"] = "RESERVE takes one key per rule, and then",
  }) do
    t.assert_matches(t.run_script("multi_limit " .. line), "^BADARG " .. expected_error, line)
  end
  t.assert_equal(command("DBSIZE"), 0)
end)

for _, algorithm in ipairs({ "token_bucket", "fixed_window", "sliding_log", "sliding_counter" }) do
  local function call(operation, reservation, cost, at)
    local line = "multi_limit k %s , %s RULE %s 1000 3600000 COST %d"
    return t.run_script(string.format(line, reservation, operation, algorithm, cost), at)
  end

  test(algorithm .. " gets back what was not used, once", function()
    t.assert_matches(call("RESERVE", "r1", 600, 0), "^1 400 ")
    t.assert_matches(call("RESERVE", "r1", 600, 0), "^1 400 ")
    t.assert_matches(call("RESERVE", "r2", 300, 1), "^1 100 ")
    t.assert_matches(call("RESERVE", "r3", 300, 1), "^0 100 ")
    t.assert_matches(call("SETTLE", "r1", 100, 2), "^1 600 ")
    t.assert_matches(call("SETTLE", "r1", 100, 2), "^0 600 ")
    t.assert_equal(command("EXISTS", "r1", "r3"), 0)
  end)

  test(algorithm .. " turns an overrun into debt", function()
    call("RESERVE", "r", 10, 0)
    t.assert_matches(call("SETTLE", "r", 1500, 0), "^1 0 ")
    local wait_ms = call("PEEK", "", 1, 0)[3]
    t.assert_between(wait_ms, 1800000, 7200000)
    t.assert_equal({ call("PEEK", "", 1, wait_ms - 1)[1], call("PEEK", "", 1, wait_ms)[1] }, "0 1")
  end)

  test(algorithm .. " refunds nothing into a later window", function()
    call("RESERVE", "r", 1000, 0)
    call("TAKE", "", 900, 7200000)
    t.assert_matches(call("SETTLE", "r", 0, 7200000), "^1 100 ")
  end)
end

test("a reservation is bound to its keys and its time", function()
  local rules = " RULE fixed_window 9 60000 COST %d RULE fixed_window 9 60000 COST %d"
  t.run_script("multi_limit a b r , RESERVE KEEP 1000" .. rules:format(5, 5), 0)
  t.assert_between(command("PTTL", "r"), 1, 61000)
  t.assert_equal(t.run_script("multi_limit b a r , SETTLE" .. rules:format(0, 0), 1), "BADSTATE r")
  t.assert_equal(t.run_script("multi_limit a b r , SETTLE" .. rules:format(0, 0), 1000), "0 4 0 59000 0")
  command("HSET", "hash", "field", "value")
  t.assert_equal(t.run_script("multi_limit a b hash , RESERVE" .. rules:format(1, 1), 0), "BADSTATE hash")
end)

test("each set can have its own limits, costs and reservation", function()
  local rules = " ITEMS 3 RULE fixed_window 1 1000 EACH LIMIT 10 20 10 EACH COST %s RULE fixed_window 5 1000"
  t.assert_equal(
    t.run_script("multi_limit a org r1 b org r2 a org r3 , RESERVE" .. rules:format("8 18 3"), 0),
    "1 2 0 1000 0 1 2 0 1000 0 0 2 1000 1000 1"
  )
  t.assert_equal(
    t.run_script("multi_limit a org r1 a org r2 a org r1 , SETTLE" .. rules:format("9 0 0"), 0),
    "1 1 0 1000 0 0 -1 0 0 3 0 1 0 1000 0"
  )
end)
