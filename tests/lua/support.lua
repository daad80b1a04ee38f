-- Helpers for the specs. The runner provides these globals:
--   test(name, body)                       a test, which starts on an empty server
--   command(...)                           any Redis command; an error comes back as its text, nil as false
--   script(name, key_count, keys..., ...)  one of Sluice's scripts
--   REAL_SERVER                            false where the scripts run in gopher-lua
local support = { EPOCH = 1800000000000 }

function support.format_value(value)
  if type(value) ~= "table" then
    return type(value) == "number" and string.format("%d", value) or tostring(value)
  end
  local parts = {}
  for index, element in ipairs(value) do
    parts[index] = type(element) == "table" and "[" .. support.format_value(element) .. "]"
      or support.format_value(element)
  end
  return table.concat(parts, " ")
end

--- Runs a line written as for redis-cli: "token_bucket k , TAKE 3 1000". `at` adds NOW, in ms after EPOCH.
function support.run_script(line, at)
  local name, keys, arguments = string.match(line, "^(%S+)(.-),(.*)$")
  local call_arguments = {}
  for word in string.gmatch(keys, "%S+") do
    table.insert(call_arguments, word)
  end
  local key_count = #call_arguments
  for word in string.gmatch(arguments .. (at and string.format(" NOW %d", support.EPOCH + at) or ""), "%S+") do
    table.insert(call_arguments, word)
  end
  return script(name, key_count, unpack(call_arguments))
end

local function raise_failure(actual, expectation, label)
  error(string.format("%s: got %q, expected %s", label or "value", support.format_value(actual), expectation), 3)
end

function support.assert_equal(actual, expected, label)
  if support.format_value(actual) ~= support.format_value(expected) then
    raise_failure(actual, string.format("%q", support.format_value(expected)), label)
  end
end

function support.assert_matches(actual, pattern, label)
  if not string.find(support.format_value(actual), pattern) then
    raise_failure(actual, "a match of " .. pattern, label)
  end
end

function support.assert_between(actual, min, max, label)
  if type(actual) ~= "number" or actual < min or actual > max then
    raise_failure(actual, string.format("%d to %d", min, max), label)
  end
end

--- Runs steps of { at, line, reply }. `form` is a line with %s where each step's line goes.
function support.assert_timeline(form, steps)
  for index, step in ipairs(steps) do
    local line = string.format(form, step[2])
    support.assert_equal(
      support.run_script(line, step[1]),
      step[3],
      string.format("step %d, at %d, %s", index, step[1], line)
    )
  end
end

return support
