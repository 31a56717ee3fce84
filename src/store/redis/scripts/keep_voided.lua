-- Stores a voided value for the processes that waited for it. Its time to live tells them its age, so
-- a second run must not start that again.
-- KEYS: where the value goes, the upload
-- ARGV: the bytes ('' if they are in the upload), ms
-- Replies: 1
if ARGV[1] ~= '' then
  redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
elseif redis.call('PTTL', KEYS[1]) == -2 then
  redis.call('RENAME', KEYS[2], KEYS[1])
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return 1
