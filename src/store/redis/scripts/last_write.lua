-- Tells how long ago the latest write to any of these things was, for `replica_lag`.
-- KEYS: the record of writes
-- ARGV: the digests of the resources and tags
-- Replies: {microseconds}, or {} if no such write is remembered
local latest = 0
for _, stamp in ipairs(scores(KEYS[1], ARGV)) do
  latest = math.max(latest, stamp or 0)
end
return latest > 0 and {math.max(now() - latest, 0)} or {}
