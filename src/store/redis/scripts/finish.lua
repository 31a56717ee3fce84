-- Releases the lease if it holds the token. If it is not void either, stores what the compute left.
-- KEYS: epoch, entry, lease, outcome, variants, upload, then one entry for each write
-- ARGV: token, epoch ('' to release only), '1' to remove the entry, outcome ('' for none), its ms,
--       the written variant ('' if it does not count), max variants, the channel of all releases,
--       its message, ms that the epoch outlasts the entry,
--       then bytes and ms for each write (only the id and the length, if the bytes are in the upload)
-- Replies: 0 if the lease was void or lost, 1 if it was good, 2 if it was marked stale
local token, epoch, variant = ARGV[1], ARGV[2], ARGV[6]
local current, lease = unpack(redis.call('MGET', KEYS[1], KEYS[3]))
local epoch_id = id_of(epoch)
local validity = (current == epoch and 1) or (epoch_id and id_of(current) == epoch_id and 2) or 0

if not lease or string.sub(lease, 1, #token) ~= token then
  -- If this call was sent twice, the first run has released the lease. What it stored shows that.
  redis.pcall('UNLINK', KEYS[6])
  if validity == 0 then
    return 0
  elseif KEYS[7] then
    return read('GETRANGE', KEYS[7], 0, 19) == string.sub(ARGV[11], 1, 20) and validity or 0
  end
  return read('GET', KEYS[4]) == ARGV[4] and validity or 0
end

local function store()
  for index = 7, #KEYS do
    local bytes, millis = ARGV[2 * index - 3], ARGV[2 * index - 2]
    if index > 7 then
      millis = digits(math.max(tonumber(millis), redis.call('PTTL', KEYS[index])))
    end
    if #bytes > 40 then
      redis.call('SET', KEYS[index], bytes, 'PX', millis)
    else
      local last = string.sub(bytes, 21) - 1
      if redis.call('GETRANGE', KEYS[6], last, last) == '' then
        error({err = 'ERR a part of a large value was lost during its upload'})
      end
      redis.call('RENAME', KEYS[6], KEYS[index])
      redis.call('PEXPIRE', KEYS[index], millis)
    end
    keep_at_least(KEYS[1], digits(millis + ARGV[10]))
  end
  if ARGV[3] == '1' then
    redis.call('DEL', KEYS[2])
  end
  if ARGV[4] == '' then
    redis.call('DEL', KEYS[4])
  else
    redis.call('SET', KEYS[4], ARGV[4], 'PX', ARGV[5])
  end
end

-- Makes room for the written variant: those that expire first are deleted, and those in use go last.
-- The set also names the epoch's id, with an infinite score, so that an invalidation empties it.
local function count_variant()
  local millis = math.floor(now() / 1000)
  local is_of_this_epoch, old_score = unpack(read('ZMSCORE', KEYS[5], epoch_id, variant) or {})
  if not is_of_this_epoch then
    redis.call('DEL', KEYS[5])
  end
  local was_in_use = tonumber(old_score or 0) >= IN_USE
  redis.call('ZREM', KEYS[5], variant)
  local surplus = redis.call('ZCARD', KEYS[5]) - ARGV[7]
  if surplus > 0 then
    surplus = surplus - redis.call('ZREMRANGEBYSCORE', KEYS[5], digits(IN_USE), digits(IN_USE + millis))
  end
  if surplus > 0 then
    local prefix = string.sub(KEYS[7], 1, -#variant - 1)
    for _, old in ipairs(redis.call('ZRANGEBYSCORE', KEYS[5], '-inf', '(+inf', 'LIMIT', 0, surplus)) do
      redis.call('ZREM', KEYS[5], old)
      redis.call('UNLINK', prefix .. old)
    end
  end
  local score = digits(millis + ARGV[12] + (was_in_use and IN_USE or 0))
  redis.call('ZADD', KEYS[5], '+inf', epoch_id, score, variant)
  keep_at_least(KEYS[5], ARGV[12])
end

-- A full Redis refuses the SET, and the lease must still go.
local stored, refusal = pcall(function()
  if validity > 0 then
    store()
    if variant ~= '' then
      count_variant()
    end
  end
end)
redis.call('UNLINK', KEYS[3], KEYS[6])
announce(KEYS[3], 'released')
announce(ARGV[8], ARGV[9])
if not stored then
  return type(refusal) == 'table' and refusal or redis.error_reply(refusal)
end
return validity
