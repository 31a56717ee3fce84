-- Returns a counter of invalidations, and starts it if there is none.
-- KEYS: the counter
-- ARGV: the count to start at, ms that the counter must last, '1' to extend an existing one to that
-- Replies: the count
local count = tonumber(read('GET', KEYS[1]) or '')
if not count or count < 2 ^ 32 or count >= 2 ^ 53 then
  count = tonumber(ARGV[1])
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
elseif ARGV[3] == '1' then
  keep_at_least(KEYS[1], ARGV[2])
end
return count
