-- Records when things were last written, for `replica_lag`. A member's score is that time.
-- KEYS: the record of writes
-- ARGV: ms that a write is remembered, then the digests of the resources and tags
-- Replies: 1
local micros = now()
-- After a first write, even a full Redis lets a script go on.
if not read('ZREMRANGEBYSCORE', KEYS[1], '-inf', digits(micros - ARGV[1] * 1000)) then
  redis.call('DEL', KEYS[1])
end
local stamped = {}
for index = 2, #ARGV do
  table.insert(stamped, digits(micros))
  table.insert(stamped, ARGV[index])
end
redis.call('ZADD', KEYS[1], unpack(stamped))
keep_at_least(KEYS[1], ARGV[1])
return 1
