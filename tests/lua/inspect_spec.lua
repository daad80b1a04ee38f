local t = require("support")

test("INSPECT follows a token bucket at the limit that it was written under", function()
  t.assert_timeline("token_bucket k , %s", {
    { 0, "INSPECT 60000", "0 0 0" },
    { 0, "TAKE 6 60000 BURST 9 COST 8", "1 1 0 80000" },
    { 0, "INSPECT 60000", "8 6 80000" },
    { 25000, "INSPECT 60000", "6 6 55000" },
    { 80000, "INSPECT 60000", "0 0 0" },
    { 25000, "PEEK 6 60000 BURST 9", "1 3 0 55000" },
  })
end)

test("INSPECT follows an interval bucket and a leaky bucket", function()
  t.assert_timeline("%s", {
    { 0, "token_bucket i , TAKE 3 60000 REFILL INTERVAL COST 3", "1 0 0 60000" },
    { 40000, "token_bucket i , INSPECT 60000 REFILL INTERVAL", "3 3 20000" },
    { 0, "leaky_bucket q , TAKE 10 1000 COST 4", "1 7 0 400" },
    { 150, "leaky_bucket q , INSPECT 1000", "3 10 250" },
  })
end)

test("INSPECT refuses a key that holds something else", function()
  t.run_script("fixed_window k , TAKE 1 1000", 0)
  t.assert_matches(t.run_script("token_bucket k , INSPECT 1000", 0), "^BADSTATE")
end)
