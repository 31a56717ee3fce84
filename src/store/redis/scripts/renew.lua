-- Lengthens a lease or a lock, if the caller still owns it.
-- KEYS: the lease
-- ARGV: what it must hold, ms
-- Replies: 1 if it is still the caller's, else 0
if read('GET', KEYS[1]) ~= ARGV[1] then
  return 0
end
keep_at_least(KEYS[1], ARGV[2])
return 1
