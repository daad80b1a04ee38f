-- Helpers for the waiting room's specs.
local t = require("support")

local room = {
  KEYS = { "settings", "line", "gaps", "returned", "offers", "sessions", "roster0", "roster1", "roster2", "roster3" },
}
local STATES = { [0] = "absent", "in", "waits", "closed", "full" }
local NOTICES = { [0] = "", " missed", " paused", " early" }

--- Runs an operation at a time, in ms after the epoch of the specs.
function room.call(at, line)
  return t.run_script("waiting_room " .. table.concat(room.KEYS, " ") .. " , " .. line, at)
end

--- A ticket in words, such as "in" or "waits 2 missed".
function room.format_ticket(ticket)
  if type(ticket) == "string" then
    return ticket
  end
  return STATES[ticket[1]] .. (ticket[1] == 2 and " " .. ticket[2] or "") .. NOTICES[ticket[6]]
end

--- Returns a function that has visitors call one after another, and gives their tickets in words.
function room.create_caller(operation, configuration)
  return function(at, visitors)
    local answers = {}
    for visitor in string.gmatch(visitors, "%S+") do
      table.insert(answers, room.format_ticket(room.call(at, operation .. " " .. visitor .. " " .. configuration)))
    end
    return table.concat(answers, ", ")
  end
end

--- Has the visitors named `prefix` and 1 to `count` call, 128 at a time. Returns their tickets.
function room.call_in_batches(at, line, prefix, count)
  local tickets = {}
  for first = 1, count, 128 do
    local names = {}
    for number = first, math.min(count, first + 127) do
      table.insert(names, prefix .. number)
    end
    local reply = room.call(at, string.format("%s ITEMS %d EACH VISITOR %s", line, #names, table.concat(names, " ")))
    assert(type(reply) == "table", reply)
    local width = #reply / #names
    for start = 1, #reply, width do
      table.insert(tickets, { unpack(reply, start, start + width - 1) })
    end
  end
  return tickets
end

--- How many are inside, have an offer, and wait.
function room.get_counts(at)
  return { unpack(room.call(at, "SHOW"), 2, 4) }
end

return room
