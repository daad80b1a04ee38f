--- Returns the quotient and remainder of (a × b + c) ÷ divisor, for integers from 0 to 2^48. They are exact although
--- the product may exceed a double's 53 bits. Only a quotient above 2^53 is approximate.
---@param a integer
---@param b integer
---@param c integer
---@param divisor integer
---@return integer quotient
---@return integer remainder
local function multiply_divide(a, b, c, divisor)
  local quotient, dividend = 0, a * b + c
  if dividend >= 2 ^ 52 then
    dividend = 0
    for digit = 11, 0, -1 do -- long multiplication by the hexadecimal digits of b
      local partial = dividend * 16 + a * (math.floor(b / 16 ^ digit) % 16)
      dividend = partial % divisor
      quotient = quotient * 16 + (partial - dividend) / divisor
    end
    dividend = dividend + c
  end
  local remainder = dividend % divisor
  return quotient + (dividend - remainder) / divisor, remainder
end

return { multiply_divide = multiply_divide }
