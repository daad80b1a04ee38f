-- What all five limiters promise alike.
local t = require("support")

-- Each has a capacity of 3 under these arguments.
local RULES = {
  token_bucket = "3 60000",
  leaky_bucket = "3 60000 QUEUE 2",
  fixed_window = "3 60000",
  sliding_log = "3 60000",
  sliding_counter = "3 60000",
}

local function test_each_limiter(title, body, except)
  for name, rule in pairs(RULES) do
    if name ~= except then
      test(name .. " " .. title, function()
        body(function(operation, options, at, keys)
          return t.run_script(
            string.format("%s %s , %s %s %s", name, keys or "k", operation, rule, options or ""),
            at or 0
          )
        end, name)
      end)
    end
  end
end

test_each_limiter("peeks without writing", function(call)
  t.assert_equal(call("PEEK"), "1 3 0 0")
  t.assert_equal(command("EXISTS", "k"), 0)
  local taken = call("TAKE", "COST 3")
  local peeked = call("PEEK")
  t.assert_equal({ peeked[1], peeked[2], peeked[4] }, { 0, 0, taken[4] })
end)

test_each_limiter("passes after exactly the wait that it names", function(call)
  call("TAKE", "COST 3", 7)
  local wait_ms = call("TAKE", "COST 2", 11)[3]
  t.assert_equal(call("TAKE", "COST 2", 11 + wait_ms - 1)[1], 0)
  t.assert_equal(call("TAKE", "COST 2", 11 + wait_ms)[1], 1)
end)

test_each_limiter("resets", function(call, name)
  call("TAKE", "COST 3")
  t.assert_equal(t.run_script(name .. " k , reset"), "1 0 0 0")
  t.assert_equal(command("EXISTS", "k"), 0)
end)

test_each_limiter("refunds, but never above capacity", function(call)
  call("TAKE", "COST 2")
  t.assert_equal(call("REFUND")[2], 2)
  t.assert_equal(call("REFUND", "COST 3"), "1 3 0 0")
  t.assert_equal(command("EXISTS", "k"), 0)
  t.assert_equal(call("REFUND"), "1 3 0 0")
end, "leaky_bucket")

test_each_limiter("returns nothing of a take that no longer counts", function(call)
  call("TAKE", "COST 3", 59000)
  call("TAKE", "COST 2", 180000)
  t.assert_equal(call("REFUND", string.format("COST 3 AT %d", t.EPOCH + 59000), 180001)[2], 1)
  t.assert_equal(call("REFUND", string.format("AT %d", t.EPOCH + 180000), 180002)[2], 2)
end, "leaky_bucket")

test("a refund of the last window's units leaves the new window alone", function()
  t.assert_timeline("fixed_window k , %s", {
    { 990, "TAKE 2 1000 ALIGN 0 COST 2", "1 0 0 10" },
    { 1000, "TAKE 2 1000 ALIGN 0 COST 2", "1 0 0 1000" },
    { 1010, "REFUND 2 1000 ALIGN 0 COST 2 AT 1800000000990", "1 0 0 990" },
  })
end)

test("a refund under an old limit leaves what a higher one has refilled", function()
  for key, refill in pairs({ steady = "CONTINUOUS", stepped = "INTERVAL" }) do
    t.assert_timeline("token_bucket " .. key .. " , %s BURST 100 REFILL " .. refill, {
      { 0, "TAKE 10 1000 COST 99", "1 1 0 " .. (refill == "INTERVAL" and 10000 or 9900) },
      { 0, "TAKE 100 1000", "1 0 0 1000" },
      { 1000, "TAKE 100 1000 COST 100", "1 0 0 1000" },
      { 1000, "REFUND 10 1000 COST 99 AT 1800000000000", "1 0 0 10000" },
    })
  end
end)

test_each_limiter("grants nothing when the clock steps back", function(call)
  call("TAKE", "COST 3", 200000)
  local ahead = call("TAKE", "", 200000)
  t.assert_equal(call("TAKE", "", 0), { 0, 0, ahead[3] + 200000, ahead[4] + 200000 })
end)

test_each_limiter("carries used units over a change of limit", function(_, name)
  local queue = name == "leaky_bucket" and " QUEUE %d" or ""
  local function take(limit, cost)
    return t.run_script(string.format("%s k , TAKE %d 60000 COST %d", name, limit, cost) .. queue:format(limit - 1), 0)
  end
  take(100, 80)
  t.assert_matches(take(50, 1), "^0 0 ")
  t.assert_matches(take(200, 1), "^1 119 ")
end)

test_each_limiter("decides many keys in order, with arguments per key", function(call)
  local reply = call("TAKE", "EACH COST 2 1 2 1 WITHTIME", 0, "a b a a")
  t.assert_equal({ #reply, reply[17] }, { 17, t.EPOCH })
  t.assert_equal(
    { reply[1], reply[2], reply[5], reply[6], reply[9], reply[10], reply[13], reply[14] },
    "1 1 1 2 0 1 1 0"
  )
end)

test_each_limiter("leaves foreign keys untouched", function(call, name)
  command("SET", "text", "hello")
  command("SET", "empty", "")
  command("HSET", "hash", "field", "value")
  command("RPUSH", "list", "element")
  t.run_script((name == "fixed_window" and "token_bucket" or "fixed_window") .. " other , TAKE 3 60000", 0)
  local other = command("GET", "other")
  for _, key in ipairs({ "text", "empty", "hash", "list", "other" }) do
    t.assert_equal(call("TAKE", "", 0, key), "BADSTATE " .. key)
    t.assert_equal(t.run_script(name .. " " .. key .. " , RESET"), "BADSTATE " .. key)
    t.assert_matches(call("TAKE", "", 0, key .. " fresh-" .. key), "^0 %-1 0 0 1 2 ")
  end
  t.assert_equal({ command("MGET", "text", "empty"), command("HGET", "hash", "field") }, "[hello ] value")
  t.assert_equal({ command("LRANGE", "list", 0, -1), command("GET", "other") }, { { "element" }, other })
end)

test_each_limiter("expires within one period of ceasing to matter", function(_, name)
  for _ = 1, 3 do
    local reset_ms = t.run_script(name .. " k , TAKE 3 60000")[4]
    t.assert_between(command("PTTL", "k"), reset_ms - 5000, reset_ms + 60000, "TTL")
  end
  local reset_ms = t.run_script(name .. " simulated , TAKE 3 10", 0)[4]
  t.assert_between(command("PTTL", "simulated"), 55000, reset_ms + 10 + 60000, "TTL under NOW")
end)

test_each_limiter("refuses misuse and writes nothing", function(_, name)
  for arguments, expected_error in pairs({
    [""] = "the operation must be",
    ["GIVE 3 1000"] = "the operation must be",
    ["TAKE"] = "limit needs a value",
    ["TAKE 3"] = "period_ms needs a value",
    ["TAKE 0 1000"] = "limit must be a whole number from 1 to 1000000000000",
    ["TAKE 1000000000001 1000"] = "limit must be",
    ["TAKE 1.5 1000"] = "limit must be",
    ["TAKE nan 1000"] = "limit must be",
    ["TAKE 0x10 1000"] = "limit must be",
    ["TAKE 1e3 1000"] = "limit must be",
    ["TAKE 3 31622400001"] = "period_ms must be",
    ["TAKE 3 1000 COST"] = "cost needs a value",
    ["TAKE 3 1000 COST -1"] = "cost must be",
    ["TAKE 3 1000 COST 5"] = "cost 5 is above the capacity",
    ["TAKE 3 1000 COST 1 COST 1"] = "COST is given twice",
    ["TAKE 3 1000 FAST"] = "TAKE has no option 'FAST'",
    ["TAKE 3 1000 AT 5"] = "TAKE has no option 'AT'",
    ["TAKE 3 1000 EACH COST 1"] = "EACH COST needs 2 values",
    ["TAKE 3 1000 EACH COST 1 1 1"] = "TAKE has no option '1'",
    ["TAKE 3 1000 EACH COST 1 9"] = "cost 9 is above the capacity",
    ["TAKE 3 1000 EACH WITHTIME 1 2"] = "EACH does not apply",
    ["RESET 3 1000"] = "RESET has no option",
  }) do
    t.assert_matches(t.run_script(name .. " a b , " .. arguments), "^BADARG " .. expected_error, arguments)
  end
  t.assert_matches(t.run_script(name .. " , TAKE 3 1000"), "^BADARG TAKE takes the keys")
  t.assert_equal(command("DBSIZE"), 0)
end)

test_each_limiter("takes a thousand keys and no more", function(call)
  local keys = {}
  for index = 1, 1000 do
    keys[index] = "k" .. index
  end
  t.assert_equal(#call("TAKE", "", 0, table.concat(keys, " ")), 4000)
  t.assert_matches(call("TAKE", "", 0, table.concat(keys, " ") .. " more"), "^BADARG .* at most 1000 ")
end)

test("words are read in any letter case, and numbers in base ten", function()
  t.assert_equal(t.run_script("token_bucket k , take 010 1000 burst 5 Refill interval each cost 2", 0), "1 3 0 1000")
end)

test("a bucket must refill within a hundred years", function()
  t.assert_matches(t.run_script("token_bucket k , TAKE 1 31622400000 BURST 100"), "^BADARG .* over 100 years")
  t.assert_matches(t.run_script("leaky_bucket k , TAKE 1 31622400000 QUEUE 100"), "^BADARG .* over 100 years")
  t.assert_equal(t.run_script("token_bucket k , TAKE 1 31622400000 BURST 99 COST 99", 0), "1 0 0 3130617600000")
end)
