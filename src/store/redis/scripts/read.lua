-- Reads many small entries on one server. A single entry is read without a script.
-- KEYS: the generation, each epoch, each entry
-- ARGV: the length from which an entry is too large, then for each entry the last offset to read
-- Replies: for each entry {epoch, bytes, ms left}, or nil if it is too large; then the generation
local count = #ARGV - 1
local records = redis.call('MGET', unpack(KEYS, 1, count + 1))
local replies = {}
for index = 1, count do
  local epoch, entry = records[1 + index], KEYS[1 + count + index]
  local left = redis.call('PTTL', entry)
  local bytes = left ~= -2 and read('GETRANGE', entry, 0, ARGV[1 + index]) or ''
  replies[index] = #bytes < tonumber(ARGV[1]) and {epoch or '', bytes, left}
end
replies[count + 1] = records[1]
return replies
