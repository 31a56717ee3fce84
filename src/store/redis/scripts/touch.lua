-- Shows Redis that records are in use, although near copies answer all requests for them. An LRU
-- policy would otherwise evict the hottest entries first.
-- KEYS: the lists of variants, then the records
-- ARGV: for each list, a variant of it that is in use and the ms that its entry has left
-- Replies: 1, or 0 if the user may not run TOUCH
local lists = #ARGV / 2
local millis = lists > 0 and math.floor(now() / 1000)
for index = 1, lists do
  local score = digits(IN_USE + millis + ARGV[2 * index])
  redis.pcall('ZADD', KEYS[index], 'XX', 'GT', score, ARGV[2 * index - 1])
end
local touched = KEYS[lists + 1] and redis.pcall('TOUCH', unpack(KEYS, lists + 1))
return type(touched) == 'table' and 0 or 1
