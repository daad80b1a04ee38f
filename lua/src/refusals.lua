--[[
The subjects that a limiter has refused most often.

Clients count refusals in memory and add them here in batches. The key keeps the 5,000 highest counts, so a count is a
lower bound once more subjects than that were refused.

@example sluice:refusals:api:500000 , ADD SUBJECT user:42 3
@key counts: A sorted set. It expires two hours after the last ADD.
@items 1
@cost One ZINCRBY per subject.

@arg subject clause: One to 1,000 subjects.
@arg name text 1..3200: The subject.
@arg count 1..1000000000000: How many refusals to add.

@reply size
@field subject_count: How many subjects the key holds.

@reply ranking
@field counts list: Subjects and their counts, alternating, highest count first.

@clause SUBJECT name count: One subject.
@op ADD [SUBJECT] -> size (): Adds to the subjects' counts.
@op TOP -> ranking (readonly): Reads the 1,000 highest counts.
]]
local parse_arguments = require("arguments").parse_arguments
local reply_bad_argument = require("lib.errors").reply_bad_argument
local reply_bad_state = require("lib.errors").reply_bad_state

local call, err = parse_arguments(KEYS, ARGV)
if err then
  return err
end
local key = KEYS[1]
local key_type = redis.call("TYPE", key).ok
if key_type ~= "none" and key_type ~= "zset" then
  return reply_bad_state(key)
end

if call.operation == "TOP" then
  local counts = redis.call("ZREVRANGE", key, "0", "999", "WITHSCORES")
  for index = 2, #counts, 2 do
    counts[index] = tonumber(counts[index])
  end
  return { counts }
end

if not call.subject or #call.subject > 1000 then
  return reply_bad_argument("ADD needs 1 to 1,000 SUBJECT clauses")
end
for _, subject in ipairs(call.subject) do
  redis.call("ZINCRBY", key, string.format("%d", subject.count), subject.name)
end
redis.call("ZREMRANGEBYRANK", key, "0", "-5001")
redis.call("PEXPIRE", key, "7200000")
return { redis.call("ZCARD", key) }
