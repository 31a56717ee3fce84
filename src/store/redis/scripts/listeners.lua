-- Counts one cluster node's listeners on two channels.
-- KEYS: any key of that node
-- ARGV: the channels
-- Replies: {the listeners of each}, or {} if the user may not ask
local listeners = redis.pcall('PUBSUB', 'NUMSUB', ARGV[1], ARGV[2])
return listeners.err and {} or {listeners[2], listeners[4]}
