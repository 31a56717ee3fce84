-- Fails if Redis takes no writes.
-- KEYS: the probe
-- Replies: 1
redis.call('SET', KEYS[1], '', 'PX', 1000)
redis.call('DEL', KEYS[1])
return 1
