-- Deletes a lock, if it holds the token.
-- KEYS: the lock
-- ARGV: token, channel
-- Replies: 1 if it did, else 0
if read('GET', KEYS[1]) ~= ARGV[1] then
  return 0
end
redis.call('DEL', KEYS[1])
announce(ARGV[2], 'released')
return 1
