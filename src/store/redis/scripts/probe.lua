-- Fails unless Redis takes writes and runs every command that the other scripts need.
-- KEYS: the probe
-- Replies: 1
local key = KEYS[1]
-- The first write shows a Redis that is full or read-only.
redis.call('SET', key, '', 'PX', 1000)
local commands = {
  {'TIME'}, {'GET', key}, {'MGET', key}, {'GETRANGE', key, 0, 0}, {'PTTL', key}, {'UNLINK', key},
  {'ZMSCORE', key, 'a'}, {'ZSCORE', key, 'a'}, {'ZCARD', key},
  {'ZREVRANGE', key, 0, 0}, {'ZRANGEBYSCORE', key, 0, 0}, {'ZREMRANGEBYSCORE', key, 0, 0},
  {'PEXPIRE', key, 1000}, {'ZREM', key, 'a'}, {'DEL', key},
  {'ZADD', key, 'LT', 0, 'a'}, {'DEL', key},
}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then
    return redis.error_reply('ERR scripts cannot run ' .. command[1] ..
      ', which needs Redis 6.2 or later and the right to use it: ' .. reply.err)
  end
end
return 1
