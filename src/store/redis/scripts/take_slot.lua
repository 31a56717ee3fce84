-- Queues for one of the `max_recomputes` slots, or renews a slot or a place in the queue.
-- Running computes score 0, and the others their rank and then their time of arrival.
-- KEYS: slots, deadlines
-- ARGV: token, rank (0 running, 1 miss, 2 refresh), cap, lease ms
-- Replies: 1 if the token has a slot, else 0
local token, rank, lease = ARGV[1], tonumber(ARGV[2]), ARGV[4]
local micros = now()
local millis = math.floor(micros / 1000)
for _, key in ipairs(KEYS) do
  if not read('ZCARD', key) then
    redis.call('DEL', key)
  end
end

redis.call('ZADD', KEYS[2], millis + lease, token)
redis.call('ZADD', KEYS[1], 'LT', rank == 0 and 0 or digits((rank - 1) * 2 ^ 52 + micros), token)
local expired = redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', millis)
if expired > 0 or redis.call('ZCARD', KEYS[1]) ~= redis.call('ZCARD', KEYS[2]) then
  redis.call('ZINTERSTORE', KEYS[1], 2, KEYS[1], KEYS[2], 'WEIGHTS', 1, 0)
end
keep_at_least(KEYS[1], lease)
keep_at_least(KEYS[2], lease)

if redis.call('ZRANK', KEYS[1], token) < tonumber(ARGV[3]) then
  redis.call('ZADD', KEYS[1], 0, token)
end
return tonumber(redis.call('ZSCORE', KEYS[1], token)) == 0 and 1 or 0
