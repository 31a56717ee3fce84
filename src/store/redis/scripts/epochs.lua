-- Returns the epochs that an entry depends on, and makes them last as long as that entry.
-- KEYS: the epochs
-- ARGV: ms
-- Replies: each epoch, or '' if there is none
local epochs = redis.call('MGET', unpack(KEYS))
for index, key in ipairs(KEYS) do
  if epochs[index] then
    keep_at_least(key, ARGV[1])
  else
    epochs[index] = ''
  end
end
return epochs
