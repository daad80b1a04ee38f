-- Replies are pause_ms, other, age_ms, retry_ms.
local t = require("support")

test("the oldest request goes first until it yields or expires", function()
  t.assert_timeline("wait_queue k , %s", {
    { 0, "CLAIM a 100 500", "0 0 0 0" },
    { 10, "CLAIM b 50 0", "0 1 110 490" },
    { 20, "CLAIM b 900 0", "0 0 0 0" },
    { 30, "YIELD a", "0 1 910 0" },
    { 3019, "CHECK a", "0 1 3899 0" },
    { 3020, "CHECK a", "0 0 0 0" },
    { 3020, "YIELD b", "0 0 0 0" },
  })
  t.assert_equal(command("EXISTS", "k"), 0)
end)

test("a pause is never shortened, and CHECK takes several keys", function()
  command("SET", "text", "hello")
  t.assert_timeline("wait_queue %s", {
    { 0, "k , PAUSE 5000", "5000 0 0 0" },
    { 1000, "k , PAUSE 1000", "4000 0 0 0" },
    { 2000, "k text free , CHECK a", "3000 0 0 0 0 -1 0 0 0 0 0 0" },
    { 2000, "text , PAUSE 1", "BADSTATE text" },
  })
end)
