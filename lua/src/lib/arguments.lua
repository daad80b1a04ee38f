-- The parts of argument parsing that are the same in every script. The rest is generated from its header.

---@class Call The arguments of one call, each under its name in the header.
---@field operation string
---@field items integer
---@field each? table<string, any[]> the values that differ per item
---@field has_lists? boolean whether the call or one of its clauses has an EACH
---@field [string] any

--- Converts one argument. An earlier `err` is passed on, so that callers can check once after several.
---@param word string?
---@param err string?
---@param name string
---@param kind "integer"|"keys"|"text"|"choice"
---@param min any the lower bound, or the words of a choice
---@param max any
---@return any value
---@return string? err
local function parse_value(word, err, name, kind, min, max)
  if err or not word then
    return nil, err or name .. " needs a value"
  elseif kind == "text" then
    return word,
      (#word < min or #word > max) and string.format("%s must be %d to %d bytes long, not %d", name, min, max, #word)
  elseif kind == "choice" then
    local choice = string.upper(word)
    local is_valid = not string.find(choice, "|", 1, true)
      and string.find("|" .. min .. "|", "|" .. choice .. "|", 1, true)
    return choice, not is_valid and string.format("%s must be %s, not '%.40s'", name, min, word)
  end
  -- tonumber alone would accept nan, inf and 0x10. Coercion is faster, but gopher-lua reads a leading 0 as octal.
  local number = string.find(word, "^[1-9]%d*$") and word + 0 or string.find(word, "^%-?%d+$") and tonumber(word, 10)
  if number and number >= min and number <= max then
    return number + 0 -- -0 becomes 0
  end
  return nil, string.format("%s must be a whole number from %d to %d, not '%.40s'", name, min, max, word)
end

--- Parses keyword options into `call`, and returns the index of the first argument that is not one.
---@param call Call
---@param keys string[]
---@param argv string[]
---@param index integer
---@param item_count integer unless ITEMS gives another
---@param get_option fun(keyword: string, operation: string): string?, string, any, any, boolean?
---@return integer index
---@return string? err
local function parse_options(call, keys, argv, index, item_count, get_option)
  local err
  while argv[index] and not err do
    local keyword = string.upper(argv[index])
    local is_list = keyword == "EACH"
    if is_list then
      keyword = string.upper(argv[index + 1] or "")
    end
    local name, kind, min, max, is_per_item = get_option(keyword, call.operation)
    if is_list then
      local count, values = call.items or item_count, {}
      call.each, call.has_lists = call.each or {}, true
      err = not is_per_item and string.format("EACH does not apply to '%.40s'", keyword)
        or index + 1 + count > #argv and string.format("EACH %s needs %d values, one per item", keyword, count)
        or call.each[name] and "EACH " .. keyword .. " is given twice"
      for item = 1, count do
        values[item], err = parse_value(argv[index + 1 + item], err, name, kind, min, max)
      end
      call.each[name or ""] = values
      index = index + 2 + count
    elseif not name then
      break
    elseif call[name] ~= nil or call.has_lists and (name == "items" or kind == "keys") then
      err = keyword .. (call[name] ~= nil and " is given twice" or " must come before EACH")
    elseif kind == "flag" then
      call[name], index = true, index + 1
    else
      call[name], err = parse_value(argv[index + 1], nil, name, kind, min, max)
      index = index + 2
      for _ = 1, kind == "keys" and call[name] or 0 do
        item_count = item_count + 1
        keys[item_count], index = argv[index], index + 1
        err = (not keys[item_count] or item_count > max) and keyword .. " has too few or too many keys"
      end
    end
  end
  return index, err
end

--- Gives `call` the arguments of one item.
---@param call Call with an `each`
---@param item integer
local function select_item(call, item)
  for name, values in pairs(call.each) do
    call[name] = values[item]
  end
end

return { parse_value = parse_value, parse_options = parse_options, select_item = select_item }
