-- On a cluster, counts and announces invalidations that another script has made.
-- KEYS: the counter
-- ARGV: the channel of announcements, then each invalidation's message
-- Replies: {how many there are, the count after them or 0}
local messages = {unpack(ARGV, 2)}
return {#messages, announce_with_count(ARGV[1], KEYS[1], messages)}
