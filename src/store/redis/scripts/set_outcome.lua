-- Leaves an outcome record without holding the lease, and wakes the key's waiters as a release does.
-- KEYS: the outcome
-- ARGV: the record, its ms, the lease's channel, the channel of all releases, its message
-- Replies: 1
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
announce(ARGV[3], 'released')
announce(ARGV[4], ARGV[5])
return 1
