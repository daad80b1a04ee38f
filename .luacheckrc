std = "lua51"
read_globals = { "redis", "KEYS", "ARGV" }
max_line_length = 120
ignore = { "21./_.*" } -- an argument that an interface demands and a function does not use

-- Generated files. Joining modules can repeat a private name, and the header has long signatures.
for _, pattern in ipairs({ "lua/*.lua", "lua/library/*.lua" }) do
  files[pattern] = { max_line_length = false, ignore = { "41.", "42.", "43.", "212" } }
end

files["tests/lua"] = { read_globals = { "test", "command", "script", "REAL_SERVER" } }
