-- The bytes that releases have stored. Every later release must read them: add rows here, and never change one.
local t = require("support")

local function decode_hex(hex)
  return (string.gsub(hex, "..", function(pair)
    return string.char(tonumber(pair, 16))
  end))
end

-- Each is the state after TAKE 7 1000 with a cost of 3 at 0 and of 2 at 100, and its answer to PEEK at 200.
local STATES = {
  { "token_bucket", "0 3 229 515", { "fa0164505c18a3010500000000bc02000000070000000000000000" } },
  { "leaky_bucket", "0 4 86 515", { "fa0264505c18a3010500000000bc02000000070000000000000000" } },
  { "fixed_window", "0 2 800 800", { "fa0364505c18a30105000000006400000000840300000000000000" } },
  {
    "sliding_log",
    "0 2 800 900",
    { "fa0464505c18a30105000000000500000000640000000000000000", "00505c18a3010000000000", "64505c18a3010300000000" },
  },
  { "sliding_counter", "0 2 1201 1601", { "fa0564505c18a30105000000000000000000640000000000000000" } },
}

for _, state in ipairs(STATES) do
  local name, answer, stored = unpack(state)
  test(name .. " reads its stored state", function()
    for _, hex in ipairs(stored) do
      command(name == "sliding_log" and "RPUSH" or "SET", "k", decode_hex(hex))
    end
    t.assert_equal(t.run_script(name .. " k , PEEK 7 1000 COST 5", 200), answer)
  end)
end

test("a stored reservation can be settled", function()
  command("SET", "m", decode_hex("fa0300505c18a30104000000000000000000e80300000000000000"))
  command("SET", "r", decode_hex("fa066666393032656361313535343063626500505c18a301005c2605000400000000"))
  t.assert_equal(t.run_script("multi_limit m r , SETTLE RULE fixed_window 9 1000 COST 1", 200), "1 8 0 800 0")
end)
