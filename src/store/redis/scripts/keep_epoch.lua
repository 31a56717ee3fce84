-- Returns a resource's epoch, and starts one if there is none.
-- KEYS: epoch
-- ARGV: token, ms that the epoch must last, the namespace's generation
-- Replies: the epoch
local epoch = unless_cleared(read('GET', KEYS[1]), ARGV[3])
if id_of(epoch) then
  keep_at_least(KEYS[1], ARGV[2])
else
  epoch = new_epoch(ARGV[3], ARGV[1])
  redis.call('SET', KEYS[1], epoch, 'PX', ARGV[2])
end
return epoch
