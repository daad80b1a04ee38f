-- The bytes here are what release 0.1.0 stores. Every later release must read them, so never change them.
local support = require("support")
local assert_equal, run_script, EPOCH = support.assert_equal, support.run_script, support.EPOCH

local function decode_hex(hex)
  return (string.gsub(string.gsub(hex, " ", ""), "..", function(pair)
    return string.char(tonumber(pair, 16))
  end))
end

local FENCE, NEXT_FENCE = "06 65 17 28 98 80 00", "06 65 17 28 98 80 01" -- EPOCH in microseconds, and one more
local IN_1_S, IN_3_S = "01 a3 18 5c 53 e8", "01 a3 18 5c 5b b8"

test("a string with one holder", function()
  command("SET", "k", decode_hex("f1 4c" .. IN_1_S .. FENCE .. "00000002 00000005 04 03") .. "ada\3old\2chwho")
  assert_equal(
    run_script("mutex k , SHOW", 1),
    { 1, 0, 5, 0, EPOCH + 1, { { "PERMITS", 2, EPOCH * 1000, EPOCH, EPOCH + 1000, "who" } }, {} }
  )
  assert_equal(run_script("semaphore k , RELEASE old", 1), "1 1")
  assert_equal(run_script("semaphore k , RENEW ada 1000", 1), { 1, EPOCH * 1000, 0, 0, 5 })
end)

test("a string that was released", function()
  command("SET", "k", decode_hex("f1 4c 000000000000" .. FENCE .. "77359400 00000000 00 03") .. "ada\0")
  assert_equal(run_script("mutex k , RELEASE ada", 0), "1 1")
  assert_equal(run_script("mutex k , ACQUIRE bo 1000", 0), { 1, EPOCH * 1000 + 1, 0, 0 })
end)

test("a sorted set with a holder, a waiter and a rejected token", function()
  for _, member in ipairs({
    decode_hex("41 f1 4c" .. NEXT_FENCE .. "00000001 00000002 00000001 00000003" .. IN_3_S) .. "\3old",
    "D" .. decode_hex(IN_1_S) .. "ada",
    "D" .. decode_hex(IN_3_S) .. "bo",
    "D" .. decode_hex(IN_3_S) .. "cy",
    "H" .. decode_hex(FENCE) .. "ada",
    "T\3adaH" .. decode_hex("00000002" .. FENCE .. IN_1_S .. "00000000") .. "\0first",
    "T\2boW" .. decode_hex("00000003" .. NEXT_FENCE .. IN_3_S .. "00000bb8") .. "\2chsecond",
    "T\2cyX" .. decode_hex("00000000 00000000000000" .. IN_3_S .. "00000000"),
    "W" .. decode_hex(NEXT_FENCE) .. "bo",
  }) do
    command("ZADD", "k", 0, member)
  end
  local holder = { "PERMITS", 2, EPOCH * 1000, EPOCH, EPOCH + 1000, "first" }
  local waiter = { "PERMITS", 3, 0, EPOCH, EPOCH + 3000, "second" }
  assert_equal(run_script("semaphore k , SHOW", 0), { 1, 1, 3, 1, EPOCH, { holder }, { waiter } })
  assert_equal(run_script("semaphore k , ACQUIRE cy 1000 9", 0), "0 0 0 3000 3")
  assert_equal(run_script("semaphore k , RELEASE old", 0), "1 1")
  assert_equal(run_script("semaphore k , RELEASE ada", 0), "1 1")
  assert_equal(run_script("semaphore k , RENEW bo 1000", 0), { 1, EPOCH * 1000 + 2, 0, 0, 3 })
end)

test("a later format is refused", function()
  command("SET", "k", decode_hex("f2 4c" .. IN_1_S .. FENCE .. "00000002 00000005 00 03") .. "ada\0")
  command("ZADD", "j", 0, decode_hex("41 f2 4c" .. FENCE .. "00000000 00000000 00000000 00000000 000000000000"))
  assert_equal(run_script("mutex k , ACQUIRE bo 1000"), "BADSTATE k")
  assert_equal(run_script("mutex j , ACQUIRE bo 1000"), "BADSTATE j")
end)
