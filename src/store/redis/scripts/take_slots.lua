-- Takes slots for as many tokens as fit, and queues the first token that does not. It also renews a
-- slot or a place in the queue. Running computes score 0, and queued ones their rank and then their
-- time of arrival.
-- KEYS: slots, deadlines, and see limit.lua
-- ARGV: rank (0 running, 1 miss, 2 refresh), delay in microseconds, cap, lease ms, then the tokens
-- Replies: {how many of the tokens have a slot}, and under an adaptive limit also the limit, the
--          number of processes, and a review if no token has a slot
local rank, delay, cap, lease = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local micros = now()
local millis = math.floor(micros / 1000)
local is_uneven = size_of(KEYS[1]) ~= size_of(KEYS[2])
if redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', millis) > 0 or is_uneven then
  redis.call('ZINTERSTORE', KEYS[1], 2, KEYS[1], KEYS[2], 'WEIGHTS', 1, 0)
end

local limit
if adaptive then
  limit = decide()
  cap = math.min(cap, limit)
end

local granted = 0
for index = 5, #ARGV do
  local token = ARGV[index]
  redis.call('ZADD', KEYS[2], millis + lease, token)
  redis.call('ZADD', KEYS[1], 'LT', rank == 0 and 0 or digits((rank - 1) * 2 ^ 52 + micros + delay), token)
  if redis.call('ZRANK', KEYS[1], token) < cap then
    redis.call('ZADD', KEYS[1], 0, token)
  elseif tonumber(redis.call('ZSCORE', KEYS[1], token)) ~= 0 then
    break
  end
  granted = granted + 1
end
keep_at_least(KEYS[1], lease)
keep_at_least(KEYS[2], lease)
if not adaptive then
  return {granted}
end

if size_of(KEYS[5]) > 0 then
  redis.call('ZREMRANGEBYSCORE', KEYS[5], '-inf', millis)
end
redis.call('ZADD', KEYS[5], millis + adaptive.process_ms, adaptive.process)
keep_at_least(KEYS[5], adaptive.process_ms)
return {granted, limit, size_of(KEYS[5]), granted == 0 and review() or {}}
