local t = require("support")

local function read_changes(cursor, at)
  local reply = t.run_script("policy p , CHANGES " .. cursor, at or 0)
  return { cursor = reply[1], status = reply[2], entries = reply[3], entry_count = reply[4] }
end

test("the stored format", function()
  t.assert_equal(t.run_script("policy p , SET ENTRY plan:pro VALUE 9/s ENTRY assign:ada VALUE pro FOR 5", 0), "2")
  t.assert_equal(command("HGET", "p", "assign:ada"), "1800000000005 pro")
  t.assert_equal(command("HGET", "p", "#1"), "1-1800000000000000 plan:pro")
  t.assert_equal(command("HGET", "p", "#head"), "1 2 0")
  t.assert_equal(command("PTTL", "p"), -1)
end)

test("CHANGES follows writes and deletions, and skips writes that change nothing", function()
  t.assert_equal(t.run_script("policy p , CHANGES 0", 0), "0 current [] 0 1800000000000")
  t.run_script("policy p , SET ENTRY override:a VALUE 1/s ENTRY override:b VALUE 2/s", 0)
  local first = read_changes("0")
  t.assert_equal(first.entries, "override:a 0 1/s override:b 0 2/s")
  t.assert_equal(
    t.run_script("policy p , SET ENTRY override:a VALUE 1/s ENTRY override:a VALUE 3/s NX ENTRY override:c", 0),
    "0"
  )
  t.assert_equal(t.run_script("policy p , SET ENTRY override:b", 0), "1")
  local second = read_changes(first.cursor)
  t.assert_equal({ second.status, second.entries, second.entry_count }, "current [override:b ] 1")
  t.assert_equal(t.run_script("policy p , SCAN 0"), "0 [override:a 0 1/s]")
end)

test("a cursor from a history that was lost needs a reload, although its version exists", function()
  t.run_script("policy p , SET ENTRY override:a VALUE 1/s", 0)
  local cursor = read_changes("0").cursor
  command("DEL", "p")
  t.assert_equal(read_changes(cursor).status, "reload")
  t.run_script("policy p , SET ENTRY override:b VALUE 1/s", 1)
  t.assert_equal(read_changes(cursor).status, "reload")
end)

test("a later write deletes expired entries", function()
  t.run_script("policy p , SET ENTRY override:a VALUE 1/s FOR 10", 0)
  t.run_script("policy p , SET ENTRY override:b VALUE 1/s", 9)
  t.assert_equal(read_changes("0").entry_count, 2)
  t.run_script("policy p , SET ENTRY override:b VALUE 2/s", 10)
  t.assert_equal(t.run_script("policy p , SCAN 0"), "0 [override:b 0 2/s]")
end)

test("a grant's balance and expiry", function()
  t.assert_timeline("policy p , %s", {
    { 0, "RETURN grant:a 5", "0 0 0" },
    { 0, "GRANT grant:a 10 FOR 100", "1 10 10" },
    { 0, "GRANT grant:a 5 FOR 50", "1 5 15" },
    { 0, "DRAW grant:a 16", "0 0 15" },
    { 0, "DRAW grant:a 16 PARTIAL", "0 15 0" },
    { 99, "RETURN grant:a 4", "1 4 4" },
    { 100, "DRAW grant:a 1", "0 0 0" },
    { 100, "GRANT grant:a 7", "1 7 7" },
    { 100, "GRANT grant:a 1 FOR 1", "1 1 8" },
    { 999, "BALANCE grant:a", "1 0 8" },
  })
  t.assert_matches(t.run_script("policy p , GRANT grant:a 1000000000000"), "BADARG.*exceed")
end)

test("an invalid entry makes SET write nothing", function()
  for entry, expected in pairs({
    ["assign:ada VALUE gold"] = "no plan is named 'gold'",
    ["#head:x VALUE 1"] = "not the name of an entry",
    ["grant:ada VALUE 1e3"] = "whole number",
    ["override:b VALUE 1/s FOR 1 UNTIL 1"] = "exclude",
  }) do
    t.assert_matches(t.run_script("policy p , SET ENTRY override:a VALUE 1/s ENTRY " .. entry), "BADARG.*" .. expected)
  end
  t.assert_equal(t.run_script("policy p , SET ENTRY reset:ada"), "0")
  t.assert_equal(command("EXISTS", "p"), 0)
end)

test("a key of another type or format is left unchanged", function()
  command("SET", "text", "mine")
  command("HSET", "hash", "field", "mine")
  t.assert_matches(t.run_script("policy text , CHANGES 0"), "BADSTATE text")
  t.assert_matches(t.run_script("policy hash , SET ENTRY override:a VALUE 1/s"), "BADSTATE hash")
  t.assert_matches(t.run_script("refusals hash , ADD SUBJECT a 1"), "BADSTATE hash")
  t.assert_equal(command("HLEN", "hash"), 1)
end)

test("refusals are ranked by count", function()
  t.run_script("refusals r , ADD SUBJECT a 2 SUBJECT b 3")
  t.assert_equal(t.run_script("refusals r , ADD SUBJECT a 100000000"), "2")
  t.assert_equal(t.run_script("refusals r , TOP"), "[a 100000002 b 3]")
  t.assert_between(command("PTTL", "r"), 1, 7200000)
end)
