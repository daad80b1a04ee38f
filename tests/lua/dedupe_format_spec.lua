-- The bytes that released versions have stored. Add to these, and never change one.
local t = require("support")

-- 1800000004096, which is 4,096 ms after the specs' epoch.
local ENDS_AT = "\001\163\024\092\096\000"

test("reads a claim", function()
  command("SET", "k", "\221\001" .. ENDS_AT .. "\005\002tokenfp")
  t.assert_equal(t.run_script("dedupe k , CLAIM other 10 FINGERPRINT fp", 0), "running 4096 ")
  t.assert_equal(t.run_script("dedupe k , RENEW token 10", 0), 1)
end)

test("reads finished work", function()
  command("SET", "k", "\221\002" .. ENDS_AT .. "\005\002tokenfpresult")
  t.assert_equal(t.run_script("dedupe k , CLAIM other 10 FINGERPRINT fp", 0), "done 4096 result")
end)

test("reads finished work whose result was too large", function()
  command("SET", "k", "\221\003" .. ENDS_AT .. "\005\000token")
  t.assert_equal(t.run_script("dedupe k , CLAIM other 10", 0), "oversize 4096 ")
end)

test("refuses a format that it does not know", function()
  command("SET", "k", "\221\004" .. ENDS_AT .. "\005\000token")
  t.assert_equal(t.run_script("dedupe k , CLAIM other 10", 0), "BADSTATE k")
end)
