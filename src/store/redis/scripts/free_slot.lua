-- Gives up a slot or a place in the queue. Under an adaptive limit, it also files the compute's report.
-- KEYS: slots, deadlines, and see limit.lua
-- ARGV: token, the report or '', the most reports to keep
-- Replies: {0}, or under an adaptive limit {0, limit, processes, review}
local token, report = ARGV[1], ARGV[2]
local running, has_queue
if adaptive then
  running, has_queue = occupancy()
end
-- A full Redis lets a script write once it has begun with a removal.
local was_held = read('ZREM', KEYS[1], token) == 1
read('ZREM', KEYS[2], token)
announce(KEYS[1], 'released')
if not adaptive then
  return {0}
end

local limit = decide()
if was_held and report ~= '' and size_of(KEYS[4]) < tonumber(ARGV[3]) then
  redis.call('ZADD', KEYS[4], digits(now()), table.concat({token, running, has_queue, report}, ' '))
  keep_at_least(KEYS[4], adaptive.limit_ms)
end
return {0, limit, size_of(KEYS[5]), review()}
