-- Code generated from lua/src/token_bucket.lua. DO NOT EDIT.
-- Sluice, under the MIT licence.
--[=[
token_bucket: A steady rate, with room for a burst.

The bucket starts full and refills at limit ÷ period. No fraction of a token is ever lost.

  redis-cli --eval token_bucket.lua user:42 , TAKE 100 60000 BURST 20 COST 3

Keys
  subject
      The state of one subject. Several keys get one independent decision each, in order, and a key
      may repeat. Among several, a key that holds something else answers `0 -1 0 0` and the others
      go on.

Operations
  TAKE <limit> <period_ms> [BURST n] [REFILL CONTINUOUS|INTERVAL] [COST n] [NOW ms] [WITHTIME]
      Takes the cost, if it fits. Reply: decision. Not safe to resend. Items per call: at most 1000.
  PEEK <limit> <period_ms> [BURST n] [REFILL CONTINUOUS|INTERVAL] [COST n] [NOW ms] [WITHTIME]
      Says whether TAKE would pass. The other fields describe the state as it is. Reply: decision.
      Writes nothing. Items per call: at most 1000.
  REFUND <limit> <period_ms> [BURST n] [REFILL CONTINUOUS|INTERVAL] [COST n] [AT ms] [NOW ms]
      Returns units, never above capacity. Reply: decision. Not safe to resend. Items per call: at
      most 1000.
  RESET [NOW ms]
      Forgets the subject, and answers `1 0 0 0`. Reply: decision. Not safe to resend. Items per
      call: at most 1000.
  INSPECT <period_ms> [REFILL CONTINUOUS|INTERVAL] [NOW ms]
      Says what is used, without knowing the limit. Reply: usage. Writes nothing. Items per call: at
      most 1.

Arguments
  limit: 1 to 1000000000000; per item as EACH LIMIT ...
      Units per period. When it changes, the units already used carry over.
  period_ms: 1 to 31622400000; per item as EACH PERIOD ...
      The period, up to 366 days.
  burst: 1 to 1000000000000; per item as EACH BURST ...
      The bucket's capacity. Default: the limit. It must refill within 100 years.
  refill: CONTINUOUS|INTERVAL
      INTERVAL adds `limit` at once, each whole period after the bucket was drawn from full. Default
      CONTINUOUS.
  cost: 1 to 1000000000000; per item as EACH COST ...
      The units to take or return, at most the capacity. Default 1.
  now_ms: 0 to 9000000000000
      Unix time that replaces the server's clock for this call: for tests, simulation, and servers
      that refuse TIME. Keys then live one real minute longer.
  withtime: no value
      Appends the time of the call, once, after the last reply.
  at_ms: 0 to 9000000000000; per item as EACH AT ...
      The time of the take, from WITHTIME. Only what still counts of that take is returned. Without
      it, the latest units are.

Reply: decision
  allowed
      1 or 0. A refused request costs nothing.
  remaining
      Whole units that could be taken right now, after this call.
  wait_ms
      Refused: the least wait after which this same request passes. Allowed: how long to hold it
      first (0, but for the leaky bucket).
  reset_ms
      The least wait after which `remaining` is back at capacity.

Reply: usage
  used
      The tokens that the bucket lacks now, or the units in its queue.
  limit
      The limit that it was last written under. 0 if `used` is 0.
  reset_ms
      The wait until `used` is 0.

Cost
  One TIME and one MGET per call, and one write per changed key.
]=]

-- --------------------------------------------------------------------------------------------- grammar

-- The header above, as code.
local grammar = {
  operations = "TAKE|PEEK|REFUND|RESET|INSPECT", keys = "the keys (subject)",
  call = nil,
  items = nil,
  required = nil,
  argument = nil,
}

---@param operation string
---@return Call
function grammar.call(operation)
  return { operation = operation, limit = nil, period_ms = nil, burst = nil, refill = nil, cost = nil, now_ms = nil, withtime = nil }
end

---@param count integer of keys
---@return number? items
function grammar.items(count)
  return count / 1
end

---@param operation string
---@return integer? required arguments
---@return integer? most_items
function grammar.required(operation)
  if operation == "TAKE" or operation == "PEEK" or operation == "REFUND" then
    return 2, 1000
  elseif operation == "RESET" then
    return 0, 1000
  elseif operation == "INSPECT" then
    return 1, 1
  end
end

---@param operation string
---@param word string|integer a keyword, or the position of a required argument
---@return string? name, string kind, any least, any most, boolean per_item
function grammar.argument(operation, word)
  if operation == "TAKE" or operation == "PEEK" then
    if word == 1 or word == "LIMIT" then return "limit", "integer", 1, 1000000000000, true end
    if word == 2 or word == "PERIOD" then return "period_ms", "integer", 1, 31622400000, true end
    if word == "BURST" then return "burst", "integer", 1, 1000000000000, true end
    if word == "REFILL" then return "refill", "choice", "CONTINUOUS|INTERVAL", nil, false end
    if word == "COST" then return "cost", "integer", 1, 1000000000000, true end
    if word == "NOW" then return "now_ms", "integer", 0, 9000000000000, false end
    if word == "WITHTIME" then return "withtime", "flag" end
  elseif operation == "REFUND" then
    if word == 1 or word == "LIMIT" then return "limit", "integer", 1, 1000000000000, true end
    if word == 2 or word == "PERIOD" then return "period_ms", "integer", 1, 31622400000, true end
    if word == "BURST" then return "burst", "integer", 1, 1000000000000, true end
    if word == "REFILL" then return "refill", "choice", "CONTINUOUS|INTERVAL", nil, false end
    if word == "COST" then return "cost", "integer", 1, 1000000000000, true end
    if word == "AT" then return "at_ms", "integer", 0, 9000000000000, true end
    if word == "NOW" then return "now_ms", "integer", 0, 9000000000000, false end
  elseif operation == "RESET" then
    if word == "NOW" then return "now_ms", "integer", 0, 9000000000000, false end
  elseif operation == "INSPECT" then
    if word == 1 or word == "PERIOD" then return "period_ms", "integer", 1, 31622400000, true end
    if word == "REFILL" then return "refill", "choice", "CONTINUOUS|INTERVAL", nil, false end
    if word == "NOW" then return "now_ms", "integer", 0, 9000000000000, false end
  end
end

-- -------------------------------------------------------------------------------------------- lib.args

-- Reads a call's keys and arguments against the grammar that the script's header states.

local args = {
  select = nil,
  bad_argument = nil,
  bad_state = nil,
  serve = nil,
}

---@class Call The arguments of one call, each under its name in the header.
---@field operation string
---@field items integer
---@field each? table<string, any[]> the values that differ per item
---@field has_lists? boolean it has an EACH, if only within a clause
---@field [string] any

--- A caller's word, made fit for an error message.
---@param word string
---@return string
local function quoted(word)
  return "'" .. string.gsub(string.sub(word, 1, 40), "[^ -~]", "?") .. "'"
end

---@param word string? nil when the arguments ran out
---@param name string
---@param kind "integer"|"text"|"choice"
---@param least any the lower bound, or a choice's words
---@param most any
---@return any value
---@return string? problem
local function convert(word, name, kind, least, most)
  if not word then
    return nil, name .. " needs a value"
  elseif kind == "integer" then
    -- tonumber alone would accept nan, inf and 0x10.
    local number = string.find(word, "^%-?%d+$") and tonumber(word, 10)
    if number and number >= least and number <= most then
      return number + 0 -- -0 becomes 0
    end
    return nil, string.format("%s must be a whole number from %d to %d, not %s", name, least, most, quoted(word))
  elseif kind == "text" then
    if #word >= least and #word <= most then
      return word
    end
    return nil, string.format("%s must be %d to %d bytes long, not %d", name, least, most, #word)
  end
  local choice = string.upper(word)
  if not string.find(choice, "|", 1, true) and string.find("|" .. least .. "|", "|" .. choice .. "|", 1, true) then
    return choice
  end
  return nil, name .. " must be " .. least .. ", not " .. quoted(word)
end

--- Reads `EACH <keyword> <one value per item>`, whose keyword stands at argv[index].
---@param call Call
---@param argv string[]
---@param index integer
---@param items integer
---@return string? problem
local function read_each(call, argv, index, items)
  local keyword = argv[index] or ""
  local name, kind, least, most, per_item = grammar.argument(call.operation, string.upper(keyword))
  if not per_item then
    return "EACH does not apply to " .. quoted(keyword)
  elseif index + items > #argv then
    return string.format("EACH %s needs %d values, one per item", keyword, items)
  end
  call.each = call.each or {}
  if call.each[name] then
    return "EACH " .. keyword .. " is given twice"
  end
  local values = {}
  for item = 1, items do
    local value, problem = convert(argv[index + item], name, kind, least, most)
    if problem then
      return problem
    end
    values[item] = value
  end
  call.each[name] = values
end

--- Reads the required arguments and then the options of call.operation, up to a word that is neither.
---@param call Call
---@param argv string[]
---@param index integer
---@param items integer how many the keys make, unless ITEMS says
---@return integer index of the first word not read
---@return string? problem
local function read(call, argv, index, items)
  local problem
  for position = 1, grammar.required(call.operation) do
    local name, kind, least, most = grammar.argument(call.operation, position)
    call[name], problem = convert(argv[index], name, kind, least, most)
    if problem then
      return index, problem
    end
    index = index + 1
  end
  while argv[index] and not problem do
    local keyword = string.upper(argv[index])
    local name, kind, least, most = grammar.argument(call.operation, keyword)
    if keyword == "EACH" then
      problem = read_each(call, argv, index + 1, call.items or items)
      index = index + 2 + (call.items or items)
      call.has_lists = true
    elseif not name then
      break
    elseif kind == "clause" then
      local clause = { operation = keyword }
      call[name] = call[name] or {}
      table.insert(call[name], clause)
      index, problem = read(clause, argv, index + 1, call.items or items)
      call.has_lists = call.has_lists or clause.has_lists
    elseif call[name] ~= nil then
      problem = keyword .. " is given twice"
    elseif name == "items" and call.has_lists then
      problem = "ITEMS must come before EACH"
    elseif kind == "flag" then
      call[name] = true
      index = index + 1
    else
      call[name], problem = convert(argv[index + 1], name, kind, least, most)
      index = index + 2
    end
  end
  return index, problem
end

---@param keys string[]
---@param argv string[]
---@return Call call
---@return string? problem
local function parse(keys, argv)
  local call = grammar.call(string.upper(argv[1] or ""))
  local required, most_items = grammar.required(call.operation)
  if not required or not most_items then
    return call, "the operation must be " .. grammar.operations .. ", not " .. quoted(argv[1] or "")
  end
  local items = grammar.items(#keys)
  if not items or items < 1 or items > most_items or items % 1 ~= 0 then
    local problem = "%s takes %s, for at most %d item(s), and got %d key(s)"
    return call, string.format(problem, call.operation, grammar.keys, most_items, #keys)
  end
  local index, problem = read(call, argv, 2, items)
  if not problem and argv[index] then
    problem = call.operation .. " has no option " .. quoted(argv[index])
  end
  call.items = call.items or items
  return call, problem
end

--- Gives `call` the arguments of one item. Needed only when call.each is set.
---@param call Call
---@param item integer
function args.select(call, item)
  for name, values in pairs(call.each) do
    call[name] = values[item]
  end
end

---@param problem string
---@return table reply
function args.bad_argument(problem)
  return redis.error_reply("BADARG " .. problem)
end

---@param key string
---@return table reply
function args.bad_state(key)
  return redis.error_reply("BADSTATE " .. string.gsub(key, "%c", "?"))
end

--- Answers a call: with BADARG if it does not fit the grammar, else with what `run` returns.
---@param run fun(keys: string[], call: Call): table
---@param keys string[]
---@param argv string[]
---@return table reply
function args.serve(run, keys, argv)
  local call, problem = parse(keys, argv)
  if problem then
    return args.bad_argument(problem)
  end
  return run(keys, call)
end

-- ------------------------------------------------------------------------------------------- lib.clock

-- The time of a call, and how long its keys live.
local clock = {
  now = nil,
  ttl = nil,
}

---@param call Call
---@return integer unix_ms
---@return integer microseconds within that millisecond
function clock.now(call)
  if call.now_ms then
    return call.now_ms, 0
  end
  local time = redis.call("TIME")
  local microseconds = time[2] + 0
  local rest = microseconds % 1000
  return time[1] * 1000 + (microseconds - rest) / 1000, rest
end

--- A time to live, as PX and PEXPIRE take it. Keys expire by the real clock, which runs on while NOW stands still.
---@param call Call
---@param lifetime_ms integer
---@return string
function clock.ttl(call, lifetime_ms)
  return string.format("%d", call.now_ms and lifetime_ms + 60000 or lifetime_ms)
end

-- ------------------------------------------------------------------------------------------ lib.binary

-- Packs whole numbers into fixed-width fields. A layout is "<" (little-endian) or ">" (big-endian, so that
-- bytes sort as numbers do), then one "I<bytes>" per unsigned field.

-- Real servers have `struct`, written in C. miniredis has not, and gets the two functions below.
local binary = rawget(_G, "struct")

if not binary then
  binary = {}

  ---@param layout string
  ---@param ... integer
  ---@return string
  function binary.pack(layout, ...)
    local numbers, fields = { ... }, {}
    for width in string.gmatch(layout, "%d") do
      local number, field = numbers[#fields + 1], ""
      for _ = 1, tonumber(width) do
        field = field .. string.char(number % 256)
        number = math.floor(number / 256)
      end
      fields[#fields + 1] = string.sub(layout, 1, 1) == ">" and string.reverse(field) or field
    end
    return table.concat(fields)
  end

  ---@param layout string
  ---@param bytes string
  ---@param position? integer
  ---@return integer ... the fields, then the position after them
  function binary.unpack(layout, bytes, position)
    local numbers, start = {}, position or 1
    for width in string.gmatch(layout, "%d") do
      local number, field = 0, string.sub(bytes, start, start + tonumber(width) - 1)
      field = string.sub(layout, 1, 1) == "<" and string.reverse(field) or field
      for index = 1, #field do
        number = number * 256 + string.byte(field, index)
      end
      numbers[#numbers + 1] = number
      start = start + #field
    end
    numbers[#numbers + 1] = start
    return unpack(numbers)
  end
end

-- ------------------------------------------------------------------------------------ lib.limit.record

-- One subject's state: how it is read, brought up to date and stored, whatever the algorithm.

local record = {
  new = nil,
  open = nil,
  take = nil,
  refund = nil,
  judge = nil,
  close = nil,
  is_of = nil,
  prepare = nil,
}

---@class State
---@field key string
---@field now integer the call's time, or `at` if the clock has stepped back behind it
---@field at integer the time that the other fields describe
---@field used integer units that count against the capacity
---@field remaining integer units that could be taken now; negative in debt
---@field expires_at integer the key lives at least this long; 0 if that is not known
---@field changed boolean whether it must be stored
---@field [string] any the algorithm's own fields

---@class Rule: Call
---@field limit integer
---@field period_ms integer
---@field capacity integer
---@field cost integer

---@class Algorithm
---@field format integer tells its stored state from any other
---@field first string the name of its first stored field
---@field second string the name of its second
---@field store? Store where the state is more than one string
---@field capacity fun(rule: Rule, now: integer): integer, string? also says what is wrong with the rule
---@field advance fun(state: State, rule: Rule, now: integer): integer lets time pass, and says what remains
---@field wait_ms fun(state: State, rule: Rule, units: integer): integer until `units` would pass
---@field take? fun(state: State, rule: Rule, units: integer) whatever it needs before `used` grows
---@field refund? fun(state: State, rule: Rule, units: integer, taken: integer, age_ms: integer?): integer what remains
---@field paces? boolean an admitted request waits for those before it

---@class Store
---@field fetch fun(keys: string[]): (string|false)[]
---@field write fun(state: State, bytes: string, ttl: string?)

-- format, at, used, the algorithm's two fields, and the key's least lifetime after `at`.
local LAYOUT, SIZE = "<I2I6I5I5I5I4", 27
local MOST_USED, LONGEST_LIFETIME_MS = 2 ^ 40 - 1, 2 ^ 32 - 1

-- Only debt or a lowered limit leads this far. It keeps every wait within 64-bit nanoseconds.
local LONGEST_WAIT_MS = 200 * 366 * 86400000

local pack, unpack_fields, redis_call = binary.pack, binary.unpack, redis.call

--- A state for `open` to fill. It can be used again for the next key.
---@return State
function record.new()
  return { key = "", now = 0, at = 0, used = 0, remaining = 0, expires_at = 0, changed = false, idle_ms = 0, limit = 0 }
end

--- Fills `state` from what the key holds, and lets the time since then pass.
---@param state State
---@param algorithm Algorithm
---@param rule Rule
---@param key string
---@param bytes string|false
---@param now integer
---@return boolean ours false if the key holds something else
function record.open(state, algorithm, rule, key, bytes, now)
  local format, at, used, first, second, lifetime_ms = 0, 0, 0, 0, 0, 0
  if bytes then
    if #bytes == SIZE then
      format, at, used, first, second, lifetime_ms = unpack_fields(LAYOUT, bytes)
    end
    if format ~= algorithm.format then
      return false
    elseif now < at then
      now = at
    end
  end
  state.key = key
  state.now = now
  state.at = at
  state.used = used
  state[algorithm.first] = first
  state[algorithm.second] = second
  state.expires_at = at + lifetime_ms
  state.changed = false
  state.remaining = algorithm.advance(state, rule, now)
  return true
end

--- Charges `units`, even past the capacity.
---@param state State
---@param algorithm Algorithm
---@param rule Rule
---@param units integer
function record.take(state, algorithm, rule, units)
  local used = state.used
  if used + units > MOST_USED then
    units = MOST_USED - used
  end
  if units > 0 then
    state.remaining = state.remaining - units
    if algorithm.take then
      algorithm.take(state, rule, units)
    end
    state.used = used + units
    state.changed = true
  end
end

--- Returns up to `units` of a take of `taken` units, as far as that take still counts.
---@param state State
---@param algorithm Algorithm
---@param rule Rule
---@param units integer
---@param taken integer
---@param taken_at integer? nil for the latest units
function record.refund(state, algorithm, rule, units, taken, taken_at)
  if state.remaining < rule.capacity then
    state.remaining = algorithm.refund(state, rule, units, taken, taken_at and math.max(0, state.now - taken_at))
    state.changed = true
  end
end

--- Turns a wait by the state's clock into one by the call's, which is behind it if it has stepped back.
---@param state State
---@param wait_ms integer
---@param now integer
---@return integer
local function from_now(state, wait_ms, now)
  if wait_ms <= 0 then
    return 0
  end
  wait_ms = wait_ms + state.now - now
  return wait_ms < LONGEST_WAIT_MS and wait_ms or LONGEST_WAIT_MS
end

--- Whether the rule's cost would pass; and then its turn, or else the least wait until it would.
---@param state State
---@param algorithm Algorithm
---@param rule Rule
---@param now integer
---@return boolean passes
---@return integer wait_ms
function record.judge(state, algorithm, rule, now)
  local turn_ms = algorithm.paces and from_now(state, algorithm.wait_ms(state, rule, rule.capacity), now) or 0
  local late_ms = rule.within_ms and turn_ms - rule.within_ms or 0
  if late_ms <= 0 and (rule.cost <= state.remaining or rule.cost == 0) then
    return true, turn_ms
  end
  local wait_ms = from_now(state, algorithm.wait_ms(state, rule, rule.cost), now)
  return false, wait_ms > late_ms and wait_ms or late_ms
end

--- Stores the state if it has changed, and notes in `written` what its key then holds.
---@param state State
---@param algorithm Algorithm
---@param rule Rule
---@param now integer
---@param written table<string, string|false>? nil to store nothing
---@return integer remaining
---@return integer reset_ms
function record.close(state, algorithm, rule, now, written)
  local remaining, reset_ms = state.remaining, algorithm.wait_ms(state, rule, rule.capacity)
  if remaining < 0 then
    remaining = 0
  end
  if reset_ms < 0 or reset_ms > LONGEST_WAIT_MS or state.now ~= now then
    reset_ms = from_now(state, reset_ms, now)
  end
  if not (state.changed and written) then
    return remaining, reset_ms
  end
  local key, at, expires_at = state.key, state.at, state.expires_at
  if reset_ms == 0 then
    redis_call("UNLINK", key)
    written[key] = false
    return remaining, reset_ms
  end

  -- A key gets one period more than it needs, so that most writes can leave its expiry alone.
  local spare_ms, ttl = expires_at - now - reset_ms, nil
  if spare_ms < 0 or spare_ms > rule.period_ms or rule.now_ms then
    ttl = clock.ttl(rule, reset_ms + rule.period_ms)
    expires_at = rule.now_ms and at or now + reset_ms + rule.period_ms
  end
  local lifetime_ms = expires_at - at
  if lifetime_ms > LONGEST_LIFETIME_MS or lifetime_ms < 0 then
    lifetime_ms = lifetime_ms < 0 and 0 or LONGEST_LIFETIME_MS
  end
  local bytes =
    pack(LAYOUT, algorithm.format, at, state.used, state[algorithm.first], state[algorithm.second], lifetime_ms)
  if algorithm.store then
    algorithm.store.write(state, bytes, ttl)
  elseif ttl then
    redis_call("SET", key, bytes, "PX", ttl)
  else
    redis_call("SETRANGE", key, "0", bytes)
  end
  written[key] = bytes
  return remaining, reset_ms
end

--- Whether `bytes` are a state of this algorithm.
---@param algorithm Algorithm
---@param bytes string
---@return boolean
function record.is_of(algorithm, bytes)
  return #bytes == SIZE and unpack_fields(LAYOUT, bytes) == algorithm.format
end

--- Completes a rule, and says what is wrong with it.
---@param algorithm Algorithm
---@param rule Rule
---@param now integer
---@return string? problem
function record.prepare(algorithm, rule, now)
  local capacity, problem = algorithm.capacity(rule, now)
  rule.capacity = capacity
  rule.cost = rule.cost or 1
  if not problem and rule.cost > capacity then
    return string.format("cost %d is above the capacity of %d", rule.cost, capacity)
  end
  return problem
end

-- ----------------------------------------------------------------------------------------- lib.strings

-- Reads many string keys at once.
local strings = {}

--- The value of each key: false where it is absent, and "" (which no format accepts) where it is no string.
---@param keys string[]
---@return (string|false)[]
function strings.fetch(keys)
  local values = redis.call("MGET", unpack(keys))
  local absent
  for index = 1, #keys do
    if not values[index] then
      absent = absent or {}
      absent[#absent + 1] = keys[index]
    end
  end
  -- MGET answers nil for a key of another type too, and SET would then destroy it.
  local foreign = absent and redis.call("EXISTS", unpack(absent)) or 0
  if foreign > 0 then
    for index = 1, #keys do
      if not values[index] and (foreign == #absent or redis.call("EXISTS", keys[index]) == 1) then
        values[index] = ""
      end
    end
  end
  return values
end

-- ------------------------------------------------------------------------------------ lib.limit.driver

-- Runs one algorithm over the keys of a call.

local driver = {}

---@param algorithm Algorithm
---@param call Rule
---@param now integer
---@return string? problem with the rule of any item
local function check_rules(algorithm, call, now)
  if not call.each then
    return record.prepare(algorithm, call, now)
  end
  for item = 1, call.items do
    args.select(call, item)
    local problem = record.prepare(algorithm, call, now)
    if problem then
      return problem
    end
  end
end

-- What an item answers, among several, if its key holds something else.
local FOREIGN = -1

---@param algorithm Algorithm
---@param keys string[]
---@return table reply
local function reset(algorithm, keys)
  local reply = {}
  for item, bytes in ipairs((algorithm.store or strings).fetch(keys)) do
    local foreign = bytes and not record.is_of(algorithm, bytes)
    if foreign and #keys == 1 then
      return args.bad_state(keys[1])
    elseif not foreign then
      redis.call("UNLINK", keys[item])
    end
    for field, value in ipairs({ foreign and 0 or 1, foreign and FOREIGN or 0, 0, 0 }) do
      reply[item * 4 - 4 + field] = value
    end
  end
  return reply
end

--- TAKE, PEEK and REFUND.
---@param algorithm Algorithm
---@param keys string[]
---@param call Rule
---@param now integer
---@return table reply
local function decide(algorithm, keys, call, now)
  local takes, refunds, each = call.operation == "TAKE", call.operation == "REFUND", call.each
  local open, take, close, paces = record.open, record.take, record.close, algorithm.paces
  local stored, written = (algorithm.store or strings).fetch(keys), {}
  local state, reply = record.new(), { 0, 0, 0, 0, nil }
  local passes, remaining, wait_ms, reset_ms, just_refused
  for item = 1, #keys do
    local key = keys[item]
    -- A flood on one key is decided once: a refusal changes nothing, so the next answer is the same.
    if key ~= just_refused then
      if each then
        args.select(call, item)
        call.capacity = algorithm.capacity(call, now)
      end
      local bytes = written[key]
      if bytes == nil then
        bytes = stored[item]
      end
      passes = true
      wait_ms = 0
      if open(state, algorithm, call, key, bytes, now) then
        if refunds then
          record.refund(state, algorithm, call, call.cost, call.cost, call.at_ms)
        elseif paces or call.cost > state.remaining then
          passes, wait_ms = record.judge(state, algorithm, call, now)
        end
        if passes and takes then
          take(state, algorithm, call, call.cost)
        end
        remaining, reset_ms = close(state, algorithm, call, now, (takes or refunds) and written)
      elseif #keys == 1 then
        return args.bad_state(key)
      else
        passes = false
        remaining = FOREIGN
        reset_ms = 0
      end
      just_refused = not passes and not each and key
    end
    local last = item * 4
    reply[last - 3] = passes and 1 or 0
    reply[last - 2] = remaining
    reply[last - 1] = wait_ms
    reply[last] = reset_ms
  end
  if call.withtime then
    reply[#keys * 4 + 1] = now
  end
  return reply
end

---@param algorithm Algorithm
---@param keys string[]
---@param call Rule
---@return table reply
function driver.run(algorithm, keys, call)
  if call.operation == "RESET" then
    return reset(algorithm, keys)
  end
  local now = clock.now(call)
  local problem = check_rules(algorithm, call, now)
  if problem then
    return args.bad_argument(problem)
  end
  return decide(algorithm, keys, call, now)
end

-- ------------------------------------------------------------------------------------------ lib.divide

--- (a × b + c) ÷ divisor for whole numbers from 0 to 2^48, exact although a double holds only 53 bits.
--- A quotient above 2^53 is approximate.
---@param a integer
---@param b integer
---@param c integer
---@param divisor integer
---@return integer quotient
---@return integer remainder
local function divide(a, b, c, divisor)
  local dividend = a * b + c
  if dividend < 2 ^ 52 then
    local remainder = dividend % divisor
    return (dividend - remainder) / divisor, remainder
  end
  -- Long multiplication by the hexadecimal digits of b, reduced at every step.
  local quotient, remainder = 0, 0
  for place = 11, 0, -1 do
    local partial = remainder * 16 + a * (math.floor(b / 16 ^ place) % 16)
    remainder = partial % divisor
    quotient = quotient * 16 + (partial - remainder) / divisor
  end
  local last = (remainder + c) % divisor
  return quotient + (remainder + c - last) / divisor, last
end

-- ------------------------------------------------------------------------------ lib.limit.token_bucket

-- The token bucket, refilled continuously. It lacks `used` tokens, and the next one is `progress / period_ms`
-- of the way back. `limit` is stored because time passes at the rate that held while it passed.

---@type Algorithm
local token_bucket = {
  format = 0x01FA, first = "progress", second = "limit",
  refillable = nil,
  capacity = nil,
  refill = nil,
  advance = nil,
  wait_ms = nil,
  refund = nil,
}

local LONGEST_REFILL_MS = 36525 * 86400000

---@param rule Rule
---@param capacity integer
---@return integer capacity
---@return string? problem
function token_bucket.refillable(rule, capacity)
  if capacity > rule.limit and divide(capacity, rule.period_ms, rule.limit - 1, rule.limit) > LONGEST_REFILL_MS then
    return capacity, string.format("a capacity of %d would take over 100 years to refill", capacity)
  end
  return capacity
end

---@param rule Rule
---@return integer capacity
---@return string? problem
function token_bucket.capacity(rule)
  return token_bucket.refillable(rule, rule.burst or rule.limit)
end

--- Puts tokens back, and moves the bucket to the rule's rate.
---@param state State
---@param rule Rule
---@param tokens integer
---@param progress integer
---@return integer remaining
local function refill(state, rule, tokens, progress)
  local used = state.used - tokens
  if used <= 0 then
    used = 0
    progress = 0
  end
  if state.limit ~= rule.limit then
    state.limit = rule.limit
    state.changed = used > 0
  end
  state.used = used
  state.progress = progress
  return rule.capacity - used
end
token_bucket.refill = refill

---@param state State
---@param rule Rule
---@param now integer
---@return integer remaining
function token_bucket.advance(state, rule, now)
  local idle_ms = now - state.at
  state.idle_ms = idle_ms
  state.idle_limit = state.limit
  state.at = now
  return refill(state, rule, divide(idle_ms, state.limit, state.progress, rule.period_ms))
end

---@param state State
---@param rule Rule
---@param units integer
---@return integer
function token_bucket.wait_ms(state, rule, units)
  local missing = state.used + units - rule.capacity
  if missing <= 0 then
    return 0
  end
  -- (missing × period - progress) ÷ limit, rounded up.
  local period_ms, limit = rule.period_ms, rule.limit
  return (divide(missing - 1, period_ms, period_ms - state.progress + limit - 1, limit))
end

--- The bucket may have been nearly full between the take and a later one, and does not remember. So after a
--- later write, all that was refilled since is counted as this take's own tokens coming back, at the higher
--- limit if that write had another.
---@param state State
---@param rule Rule
---@param units integer
---@param taken integer
---@param age_ms integer?
---@return integer remaining
function token_bucket.refund(state, rule, units, taken, age_ms)
  local refilling_ms = age_ms and age_ms > state.idle_ms and age_ms or 0
  local back, partly_back = divide(refilling_ms, math.max(rule.limit, state.idle_limit), 0, rule.period_ms)
  if taken - back > units then
    return refill(state, rule, units, state.progress)
  elseif taken <= back then
    return state.remaining
  end
  local borrowed = state.progress < partly_back and 1 or 0
  return refill(state, rule, taken - back - borrowed, (state.progress - partly_back) % rule.period_ms)
end

-- --------------------------------------------------------------------------- lib.limit.interval_bucket

local built_interval_bucket

---@return table
local function require_interval_bucket()
  if built_interval_bucket then
    return built_interval_bucket
  end
  -- The token bucket, refilled at intervals. Here `progress` is the time since the last refill.

  ---@type Algorithm
  local interval_bucket = {
    format = token_bucket.format,
    first = "progress",
    second = "limit",
    capacity = token_bucket.capacity,
  }

  ---@param state State
  ---@param rule Rule
  ---@param now integer
  ---@return integer remaining
  function interval_bucket.advance(state, rule, now)
    state.idle_ms = now - state.at
    state.idle_limit = state.limit
    state.at = now
    local refills, progress = divide(state.idle_ms, 1, state.progress, rule.period_ms)
    return token_bucket.refill(state, rule, refills * state.limit, progress)
  end

  ---@param state State
  ---@param rule Rule
  ---@param units integer
  ---@return integer
  function interval_bucket.wait_ms(state, rule, units)
    local missing = state.used + units - rule.capacity
    if missing <= 0 then
      return 0
    end
    return math.ceil(missing / rule.limit) * rule.period_ms - state.progress
  end

  --- As for the continuous bucket: after a later write, every refill since the take counts against it.
  ---@param state State
  ---@param rule Rule
  ---@param units integer
  ---@param taken integer
  ---@param age_ms integer?
  ---@return integer remaining
  function interval_bucket.refund(state, rule, units, taken, age_ms)
    local refills = age_ms and age_ms > state.idle_ms and math.ceil((age_ms - state.progress) / rule.period_ms) or 0
    local back = refills * math.max(rule.limit, state.idle_limit)
    return token_bucket.refill(state, rule, math.max(0, math.min(units, taken - back)), state.progress)
  end

  built_interval_bucket = interval_bucket
  return interval_bucket
end

-- ----------------------------------------------------------------------------------- lib.limit.inspect

local built_inspect

---@return table
local function require_inspect()
  if built_inspect then
    return built_inspect
  end
  -- Describes a bucket to someone who does not know its rule. Unlike a window, a bucket stores its limit.

  local inspect = {}

  ---@param bucket Algorithm
  ---@param keys string[]
  ---@param call Rule
  ---@return table reply
  function inspect.run(bucket, keys, call)
    local at_stored_limit = { format = bucket.format, first = bucket.first, second = bucket.second }
    function at_stored_limit.advance(state, rule, now)
      rule.limit = math.max(1, state.limit)
      return bucket.advance(state, rule, now)
    end
    -- What is used, and when it is back, are the same at any capacity.
    call.capacity = 0
    local state, now = record.new(), clock.now(call)
    if not record.open(state, at_stored_limit, call, keys[1], strings.fetch(keys)[1], now) then
      return args.bad_state(keys[1])
    end
    local _, reset_ms = record.close(state, bucket, call, now)
    return { state.used, state.used > 0 and call.limit or 0, reset_ms }
  end

  built_inspect = inspect
  return inspect
end

-- ---------------------------------------------------------------------------------------- token_bucket

---@param keys string[]
---@param call Rule
---@return table reply
local function run(keys, call)
  local bucket = call.refill == "INTERVAL" and require_interval_bucket() or token_bucket
  if call.operation == "INSPECT" then
    return require_inspect().run(bucket, keys, call)
  end
  return driver.run(bucket, keys, call)
end

return args.serve(run, KEYS, ARGV)
