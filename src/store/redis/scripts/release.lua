-- Frees a lease if it holds the token, and deletes what its holder has uploaded.
-- KEYS: the lease, the upload
-- ARGV: token, the channel of all releases, the message for it, '1' on one server
-- Replies: 1 if the lease held the token, else 0
local lease = read('GET', KEYS[1])
if not lease or string.sub(lease, 1, #ARGV[1]) ~= ARGV[1] then
  redis.pcall('UNLINK', KEYS[2])
  return 0
end
redis.call('UNLINK', KEYS[1], KEYS[2])
announce_release(KEYS[1], ARGV[2], ARGV[3], ARGV[4] == '1')
return 1
