-- Packs unsigned integers. A layout is "<" (little-endian) or ">" (big-endian), then "I<bytes>" for each field.

-- Redis provides `struct`. miniredis does not, and gets this subset.
local struct = rawget(_G, "struct")
  or {
    pack = function(layout, ...)
      local numbers, fields = { ... }, {}
      for width in string.gmatch(layout, "%d") do
        local field = ""
        for byte = 0, width - 1 do
          field = field .. string.char(math.floor(numbers[#fields + 1] / 256 ^ byte) % 256)
        end
        fields[#fields + 1] = string.find(layout, ">") and string.reverse(field) or field
      end
      return table.concat(fields)
    end,
    unpack = function(layout, bytes, position)
      local numbers, index = {}, position or 1
      for width in string.gmatch(layout, "%d") do
        local number = 0
        for byte = 0, width - 1 do
          number = number
            + string.byte(bytes, index + byte) * 256 ^ (string.find(layout, ">") and width - 1 - byte or byte)
        end
        numbers[#numbers + 1], index = number, index + width
      end
      numbers[#numbers + 1] = index
      return unpack(numbers)
    end,
  }

return { struct = struct }
