-- What each algorithm decides. Replies are allowed, remaining, wait_ms, reset_ms.
local t = require("support")

test("a fixed window opens with its first request", function()
  t.assert_timeline("fixed_window k , TAKE 2 1000 %s", {
    { 0, "", "1 1 0 1000" },
    { 10, "", "1 0 0 990" },
    { 20, "", "0 0 980 980" },
    { 1000, "", "1 1 0 1000" },
  })
end)

test("a refused request costs nothing", function()
  t.assert_timeline("fixed_window k , TAKE 10 60000 COST %s", {
    { 0, "8", "1 2 0 60000" },
    { 0, "5", "0 2 60000 60000" },
    { 0, "1", "1 1 0 60000" },
  })
end)

test("steady use does not keep a window open", function()
  for call = 0, 39 do
    t.assert_equal(t.run_script("fixed_window k , TAKE 10 60000", call * 30000)[1], 1, "call " .. call)
  end
end)

test("aligned windows start at the offset", function()
  t.assert_timeline("fixed_window k , TAKE 2 1000 ALIGN %s", {
    { 900, "0", "1 1 0 100" },
    { 950, "0", "1 0 0 50" },
    { 999, "0", "0 0 1 1" },
    { 1000, "0", "1 1 0 1000" },
  })
  t.assert_equal(t.run_script("fixed_window other , TAKE 2 1000 ALIGN -250", 0), "1 1 0 750")
end)

test("FROM and UNTIL define a window, and must enclose the time", function()
  local window = string.format("fixed_window k , TAKE 2 1000 FROM %d UNTIL %d", t.EPOCH, t.EPOCH + 5000)
  t.assert_equal(t.run_script(window, 100), "1 1 0 4900")
  t.assert_equal(t.run_script(window, 4999), "1 0 0 1")
  t.assert_matches(t.run_script(window, 5000), "^BADARG .* 1800000005000$")
  t.assert_matches(t.run_script("fixed_window k , TAKE 2 1000 UNTIL 5", 0), "^BADARG FROM and UNTIL go together")
end)

test("a token bucket starts full", function()
  t.assert_equal(t.run_script("token_bucket k , TAKE 10 1000", 0), "1 9 0 100")
end)

test("a token bucket refills continuously", function()
  t.assert_timeline("token_bucket k , TAKE 6 60000 %s", {
    { 0, "COST 6", "1 0 0 60000" },
    { 5000, "", "0 0 5000 55000" },
    { 9999, "", "0 0 1 50001" },
    { 10000, "", "1 0 0 60000" },
  })
end)

test("an interval bucket refills all at once", function()
  t.assert_timeline("token_bucket k , TAKE 3 60000 REFILL INTERVAL %s", {
    { 0, "COST 3", "1 0 0 60000" },
    { 20000, "", "0 0 40000 40000" },
    { 60000, "", "1 2 0 60000" },
  })
end)

test("no fraction of a token is lost", function()
  t.assert_timeline("token_bucket k , TAKE 10 1000 BURST 2 %s", {
    { 0, "COST 2", "1 0 0 200" },
    { 150, "", "1 0 0 150" },
    { 200, "", "1 0 0 200" },
  })
  t.assert_timeline("token_bucket thirds , TAKE 3 1000 %s", {
    { 0, "COST 3", "1 0 0 1000" },
    { 333, "", "0 0 1 667" },
    { 334, "", "1 0 0 1000" },
    { 667, "", "1 0 0 1000" },
    { 1000, "", "1 0 0 1000" },
  })
end)

test("a bucket of a trillion is exact", function()
  t.assert_timeline("token_bucket k , TAKE 1000000000000 2592000000 COST %s", {
    { 0, "1000000000000", "1 0 0 2592000000" },
    { 1, "385", "1 0 0 2592000000" },
    { 1, "1", "0 0 1 2592000000" },
  })
end)

test("a leaky bucket gives turns, and refuses past its queue", function()
  t.assert_timeline("leaky_bucket k , TAKE 10 1000 QUEUE 3 %s", {
    { 0, "", "1 3 0 100" },
    { 0, "", "1 2 100 200" },
    { 0, "", "1 1 200 300" },
    { 0, "", "1 0 300 400" },
    { 0, "", "0 0 100 400" },
    { 130, "", "1 0 270 370" },
  })
  t.assert_matches(t.run_script("leaky_bucket k , REFUND 10 1000"), "^BADARG the operation must be TAKE|PEEK|RESET")
end)

test("a unit in the log counts for exactly one period", function()
  t.assert_timeline("sliding_log k , TAKE 2 60000 %s", {
    { 1000, "", "1 1 0 60000" },
    { 30000, "", "1 0 0 60000" },
    { 50000, "", "0 0 11000 40000" },
    { 60999, "", "0 0 1 29001" },
    { 61000, "", "1 0 0 60000" },
  })
end)

test("the log keeps only live entries, one per millisecond", function()
  for at = 0, 29 do
    t.run_script("sliding_log k k , TAKE 100 10", at)
  end
  t.assert_equal(command("LLEN", "k"), 1 + 10)
  t.assert_equal(t.run_script("sliding_log k , PEEK 100 10 COST 87", 29), "0 80 4 10")
end)

test("the sliding counter weighs the previous window", function()
  t.assert_timeline("sliding_counter k , TAKE 7 60000 %s", {
    { 1000, "COST 5", "1 2 0 107001" },
    { 77000, "COST 3", "1 1 0 83001" },
    { 78000, "", "1 0 0 87001" },
    { 78000, "", "0 0 6001 87001" },
    { 84001, "", "1 0 0 84000" },
  })
end)
