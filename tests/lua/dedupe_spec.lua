local t = require("support")

local TEMPLATE = "dedupe k , %s"

test("one of many claims wins, and the others get its result", function()
  t.assert_timeline(TEMPLATE, {
    { 0, "CLAIM a 1000", "claimed 1000 " },
    { 10, "CLAIM b 1000", "running 990 " },
    { 20, "COMPLETE a 5000 RESULT paid", "1" },
    { 30, "claim b 1000", "done 4990 paid" },
    { 5019, "CLAIM b 1000", "done 1 paid" },
    { 5020, "CLAIM b 1000", "claimed 1000 " },
  })
end)

test("another fingerprint is a mismatch, while running and when done", function()
  t.assert_timeline(TEMPLATE, {
    { 0, "CLAIM a 1000 FINGERPRINT x", "claimed 1000 " },
    { 0, "CLAIM b 1000 FINGERPRINT y", "mismatch 1000 " },
    { 0, "COMPLETE a 5000 RESULT secret", "1" },
    { 0, "CLAIM b 1000", "mismatch 5000 " },
    { 0, "CLAIM b 1000 FINGERPRINT x", "done 5000 secret" },
  })
end)

test("a claim expires unless it is renewed", function()
  t.assert_timeline(TEMPLATE, {
    { 0, "CLAIM a 1000", "claimed 1000 " },
    { 999, "RENEW b 9000", "0" },
    { 999, "RENEW a 1000", "1" },
    { 1000, "RENEW a 1", "1" },
    { 1998, "CLAIM b 1000", "running 1 " },
    { 1999, "RENEW a 1000", "0" },
    { 1999, "CLAIM b 1000", "claimed 1000 " },
  })
end)

test("a late owner changes nothing of its successor's", function()
  t.assert_timeline(TEMPLATE, {
    { 0, "CLAIM a 1000", "claimed 1000 " },
    { 1000, "CLAIM b 1000", "claimed 1000 " },
    { 1000, "COMPLETE a 5000 RESULT late", "0" },
    { 1000, "RELEASE a", "0" },
    { 1000, "COMPLETE b 5000 RESULT right", "1" },
    { 1000, "COMPLETE a 5000 RESULT late", "0" },
    { 1000, "CLAIM c 1000", "done 5000 right" },
  })
end)

test("a late owner with no successor is recorded", function()
  t.run_script("dedupe k , CLAIM a 1000 FINGERPRINT x", 0)
  command("DEL", "k")
  t.assert_equal(t.run_script("dedupe k , COMPLETE a 5000 FINGERPRINT x RESULT late", 2000), 1)
  t.assert_equal(t.run_script("dedupe k , CLAIM b 1000 FINGERPRINT x", 2000), "done 5000 late")
end)

test("every resend is answered as the first send was", function()
  t.assert_timeline(TEMPLATE, {
    { 0, "CLAIM a 1000", "claimed 1000 " },
    { 5, "CLAIM a 1000", "claimed 1000 " },
    { 5, "RELEASE a", "1" },
    { 5, "RELEASE a", "1" },
    { 5, "CLAIM b 1000", "claimed 1000 " },
    { 10, "COMPLETE b 5000 RESULT first", "1" },
    { 20, "COMPLETE b 5000 RESULT second", "1" },
    { 20, "CLAIM c 1000", "done 4990 first" },
  })
end)

test("calls that arrive after their COMPLETE do not undo it", function()
  t.assert_timeline(TEMPLATE, {
    { 0, "COMPLETE a 5000 RESULT paid", "1" },
    { 0, "RENEW a 10", "0" },
    { 0, "RELEASE a", "0" },
    { 0, "CLAIM a 10", "done 5000 paid" },
  })
end)

test("a result that was too large is told from an empty one", function()
  t.assert_timeline(TEMPLATE, { { 0, "COMPLETE a 5000 OVERSIZE", "1" }, { 0, "CLAIM b 10", "oversize 5000 " } })
end)

test("a result is any bytes", function()
  local result = "\0\255\r\n" .. string.rep("x", 5000)
  script("dedupe", 1, "k", "COMPLETE", "a", 60000, "RESULT", result)
  t.assert_equal(script("dedupe", 1, "k", "CLAIM", "b", 1000)[3], result)
end)

test("a tick is won once", function()
  t.assert_timeline(TEMPLATE, {
    { 100, "TICK a 1000", "1 1800000000000 900" },
    { 200, "TICK a 1000", "1 1800000000000 800" },
    { 999, "TICK b 1000", "0 1800000000000 1" },
    { 1000, "TICK b 1000", "1 1800000001000 1000" },
    { 1000, "RELEASE b", "1" },
    { 1001, "TICK c 1000", "1 1800000001000 999" },
  })
end)

test("ticks can be aligned", function()
  t.assert_timeline(TEMPLATE, {
    { 100, "TICK a 1000 ALIGN 300", "1 1799999999300 200" },
    { 300, "TICK b 1000 ALIGN 5300", "1 1800000000300 1000" },
  })
end)

test("FROM claims only the tick that starts then", function()
  t.assert_timeline(TEMPLATE, {
    { 99, "TICK a 900 FROM 1800000000100", "0 1800000000099 0" },
    { 1000, "TICK a 900 FROM 1800000000100", "0 1800000001000 0" },
    { 100, "TICK a 900 FROM 1800000000100", "1 1800000000100 900" },
    { 999, "TICK b 900 FROM 1800000000100", "0 1800000000100 1" },
    { 1000, "TICK b 1100 FROM 1800000001000", "1 1800000001000 1100" },
    { 1000, "TICK b 1100 FROM 1800000001000 ALIGN 5", "BADARG FROM and ALIGN exclude each other" },
  })
end)

test("MOREKEYS appends items, and marks those that cannot be processed", function()
  command("RPUSH", "list", "x")
  command("SET", "text", "an unrelated value")
  local claims = t.run_script("dedupe k , CLAIM - 1000 MOREKEYS 4 list j k text EACH TOKEN a b c d e", 0)
  t.assert_equal(claims, "claimed 1000  0 -1 0 claimed 1000  running 1000  0 -1 0")
  t.assert_equal(t.run_script("dedupe text , COMPLETE - 50 RESULT r MOREKEYS 2 j k EACH TOKEN e c x", 0), "-1 1 0")
  t.assert_equal(t.run_script("dedupe j , RELEASE a MOREKEYS 2 list k", 0), "0 -1 1")
  t.assert_equal({ command("GET", "text"), command("LLEN", "list"), command("EXISTS", "k") }, "an unrelated value 1 0")
end)

test("a repeated key gets the TTL of its last change", function()
  t.run_script("dedupe k j k , CLAIM a 1 EACH LEASE 100000 500000 900000")
  t.assert_between(command("PTTL", "k"), 870000, 900000)
  t.assert_between(command("PTTL", "j"), 470000, 500000)
end)

test("a clock that steps back grants nothing", function()
  t.assert_timeline(TEMPLATE, {
    { 5000, "TICK a 1000", "1 1800000005000 1000" },
    { 4000, "TICK b 1000", "0 1800000004000 2000" },
    { 4000, "TICK a 1000", "0 1800000004000 2000" },
    { 0, "CLAIM b 1000", "running 6000 " },
  })
end)

test("many items are answered in order, and a key may repeat", function()
  t.assert_equal(
    t.run_script("dedupe k j k , CLAIM - 1000 EACH TOKEN a b c", 0),
    "claimed 1000  claimed 1000  running 1000 "
  )
  t.assert_equal(t.run_script("dedupe k k j , COMPLETE - 50 EACH TOKEN c a b EACH RESULT 1 2 3", 0), "0 1 1")
  t.assert_equal(t.run_script("dedupe j k , CLAIM d 1000", 0), "done 50 3 done 50 2")
  t.run_script("dedupe i , CLAIM a 1000", 0)
  t.assert_equal(t.run_script("dedupe i i , RELEASE - EACH TOKEN a b", 0), "1 1")
  t.assert_equal(command("EXISTS", "i"), 0)
end)

test("keys expire with their records", function()
  t.run_script("dedupe k , CLAIM a 100000")
  t.assert_between(command("PTTL", "k"), 70000, 100000)
  t.run_script("dedupe k , COMPLETE a 900000")
  t.assert_between(command("PTTL", "k"), 870000, 900000)
  t.run_script("dedupe j , TICK a 3600000")
  t.assert_between(command("PTTL", "j"), 3570000, 7200000)
end)

test("misuse changes nothing", function()
  for _, arguments in ipairs({ "CLAIM a", "CLAIM a 0", "CLAIM a 1.5", "TICK a 0", "RELEASE a RESULT x", "FINISH a" }) do
    t.assert_matches(t.run_script(string.format(TEMPLATE, arguments)), "^BADARG ", arguments)
  end
  t.assert_matches(script("dedupe", 1, "k", "CLAIM", "", 1000), "^BADARG token")
  t.assert_matches(
    script("dedupe", 1, "k", "COMPLETE", "a", 1000, "RESULT", string.rep("x", 1048577)),
    "^BADARG result"
  )
  t.assert_equal(command("EXISTS", "k"), 0)
end)

test("a key of an unexpected type or format fails the call, and no key changes", function()
  command("SET", "text", "an unrelated value")
  command("RPUSH", "list", "x")
  for _, key in ipairs({ "text", "list" }) do
    for _, arguments in ipairs({ "CLAIM a 10", "RENEW a 10", "COMPLETE a 10", "RELEASE a", "TICK a 10" }) do
      t.assert_equal(t.run_script(string.format("dedupe k %s , %s", key, arguments)), "BADSTATE " .. key)
    end
  end
  t.assert_equal({ command("GET", "text"), command("LLEN", "list"), command("EXISTS", "k") }, "an unrelated value 1 0")
end)

test("a corrupt record gets BADSTATE or an answer", function()
  t.run_script("dedupe k , COMPLETE token 5000 FINGERPRINT print RESULT result", 0)
  local record, seed = command("GET", "k"), 7
  local function draw_integer(max)
    seed = seed * 16807 % 2147483647
    return seed % max + 1
  end
  local calls = { "CLAIM token 10", "RENEW token 10", "COMPLETE token 10", "RELEASE token", "TICK token 10" }
  for _ = 1, 100 do
    local index = draw_integer(#record)
    local bytes = string.sub(record, 1, index - 1)
      .. string.char(draw_integer(256) - 1)
      .. string.sub(record, index + 1, index + draw_integer(40))
    command("SET", "k", bytes)
    local reply = t.run_script(string.format(TEMPLATE, calls[draw_integer(#calls)]), 0)
    if type(reply) ~= "table" then
      t.assert_equal({ reply, command("GET", "k") }, { "BADSTATE k", bytes })
    end
  end
end)
