-- Replies are allowed, remaining, wait_ms, reset_ms, refused_by.
local t = require("support")

local BAN = "RULE BAN 2 10000 DURATION 5000 MAXDURATION 15000"
local TAKE = "multi_limit state ban , TAKE RULE fixed_window 1 1000 " .. BAN
local FAIL = "multi_limit ban , CHARGE " .. BAN
local PEEK = "multi_limit ban , PEEK " .. BAN

test("the refusal that reaches the threshold starts a ban, during which nothing is charged or counted", function()
  t.assert_timeline("%s", {
    { 0, TAKE, "1 0 0 1000 0" },
    { 1, TAKE, "0 0 999 999 1" },
    { 2, TAKE, "0 0 5000 5000 2" },
    { 3, TAKE, "0 0 4999 4999 2" },
    { 5001, TAKE, "0 0 1 1 2" },
    { 5002, TAKE, "1 0 0 1000 0" },
    { 5003, TAKE, "0 0 999 999 1" },
  })
end)

test("bans double up to the maximum, and start over after a period without one", function()
  for _, step in ipairs({ { 0, 5000 }, { 5000, 10000 }, { 15000, 15000 }, { 44999, 15000 }, { 74999, 5000 } }) do
    t.run_script(FAIL .. " COST 2", step[1])
    t.assert_equal(t.run_script(PEEK, step[1])[3], step[2], "the ban at " .. step[1])
  end
end)

test("violations count within a sliding period", function()
  local fail = "multi_limit ban , CHARGE RULE BAN 3 1000"
  for _, step in ipairs({ { 0, 0 }, { 900, 0 }, { 1000, 0 }, { 1899, 1000 } }) do
    t.assert_equal(t.run_script(fail, step[1])[4], step[2], "reset_ms at " .. step[1])
  end
end)

test("the wait is that of the rule, if it is longer than the ban", function()
  t.assert_timeline("multi_limit state ban , %s RULE fixed_window 1 60000 RULE BAN 1 1000", {
    { 0, "TAKE", "1 0 0 60000 0" },
    { 0, "TAKE", "0 0 60000 60000 1" },
  })
  t.assert_equal(t.run_script(PEEK, 1)[3], 999)
end)

test("PEEK, COST 0 and another rule's refusal are not violations", function()
  t.run_script(TAKE, 0)
  t.run_script("multi_limit state ban , PEEK RULE fixed_window 1 1000 " .. BAN, 0)
  t.run_script(TAKE .. " COST 0", 0)
  t.run_script("multi_limit state other ban , TAKE RULE fixed_window 1 1000 RULE fixed_window 1 1000 " .. BAN, 0)
  t.assert_equal(command("EXISTS", "ban"), 0)
end)

test("RESERVE counts refusals, SETTLE omits the ban, and SETUSED ends a ban", function()
  local rules = "RULE fixed_window 1 1000 RULE BAN 1 1000 DURATION 5000"
  t.assert_timeline("multi_limit state %s", {
    { 0, "ban first , RESERVE " .. rules, "1 0 0 1000 0" },
    { 0, "ban first , SETTLE " .. rules, "BADARG rule 2: SETTLE takes no BAN" },
    { 0, "first , SETTLE RULE fixed_window 1 1000", "1 0 0 1000 0" },
    { 0, "ban second , RESERVE " .. rules, "0 0 5000 5000 2" },
  })
  t.run_script("multi_limit ban , SETUSED RULE BAN 1 1 COST 0", 1)
  t.assert_equal(command("EXISTS", "ban"), 0)
end)

test("a ban that was written before the server's clock stepped back keeps its duration", function()
  local future_ms = (command("TIME")[1] + 86400) * 1000
  t.run_script(FAIL .. string.format(" COST 2 NOW %d", future_ms))
  t.assert_equal(t.run_script(TAKE)[3], 5000)
  t.assert_between(t.run_script(PEEK)[3], 0, 5000)
end)

test("invalid arguments and keys are refused", function()
  t.assert_matches(t.run_script("multi_limit ban , PEEK RULE BAN 1001 1000"), "BADARG.*at most 1000")
  t.assert_matches(t.run_script("multi_limit ban , PEEK RULE BAN 1 1000 MAXDURATION 999"), "BADARG.*at least DURATION")
  t.assert_matches(t.run_script("multi_limit ban , PEEK RULE fixed_window 1 1000 DURATION 5"), "BADARG.*are for BAN")
  for _, value in ipairs({ "text", "fifteen letters" }) do
    command("SET", "ban", value)
    t.assert_matches(t.run_script(TAKE, 0), "BADSTATE ban")
  end
  t.assert_equal(command("EXISTS", "state"), 0)
end)
