-- Tries commands.
-- KEYS: the probe
-- ARGV: a channel, then each command as words with spaces between, where `key` and `channel` stand
--       for those two
-- Replies: the names of the commands that were refused
local places = {key = KEYS[1], channel = ARGV[1]}
local missing = {}
for index = 2, #ARGV do
  local words = {}
  for word in string.gmatch(ARGV[index], '%S+') do
    table.insert(words, places[word] or word)
  end
  redis.pcall('SET', KEYS[1], '1', 'PX', 1000)
  local reply = redis.pcall(unpack(words))
  local failure = type(reply) == 'table' and reply.err
  -- Redis looks at the key only after it has allowed the command.
  if failure and not string.find(failure, 'WRONGTYPE') and not string.find(failure, 'no such key') then
    table.insert(missing, words[1])
  end
end
redis.pcall('DEL', KEYS[1])
return missing
