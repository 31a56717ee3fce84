-- Releases the lease if it holds the token. If the lease is not void either, stores what the compute
-- left.
-- KEYS: the epoch, entry, lease, outcome, variants and upload; one entry for each write; then the
--       generation, if it is to be checked
-- ARGV: token, epoch, generation ('' not to check it), ms that the generation
--       must last or 0, '1' to remove the entry, outcome ('' for none), its ms, max variants, ms that
--       the epoch outlasts the entry, the channel of all releases, the message for it, '1' on one server;
--       then for each write, the value first: its bytes (only the id and the length, if they are in the upload), its
--       ms, and its variant ('' if it does not count)
-- Replies: 0 if the lease was void or lost, 1 if it was good, 2 if it was marked stale
local keys = {
  epoch = KEYS[1],
  entry = KEYS[2],
  lease = KEYS[3],
  outcome = KEYS[4],
  variants = KEYS[5],
  upload = KEYS[6],
}
local call = {
  token = ARGV[1],
  epoch = ARGV[2],
  generation = ARGV[3],
  keep_generation = ARGV[4],
  removes_entry = ARGV[5] == '1',
  outcome = ARGV[6],
  outcome_millis = ARGV[7],
  max_variants = ARGV[8],
  margin = ARGV[9],
  releases = ARGV[10],
  message = ARGV[11],
  is_one_server = ARGV[12] == '1',
  writes = {},
}
for first = 13, #ARGV, 3 do
  local key = KEYS[7 + #call.writes]
  table.insert(call.writes, {key = key, bytes = ARGV[first], millis = ARGV[first + 1], variant = ARGV[first + 2]})
end
keys.generation = KEYS[7 + #call.writes]

local names = {keys.epoch, keys.lease, keys.generation}
local epoch, lease, generation = unpack(redis.call('MGET', unpack(names)))

-- These are deleted last, since a full Redis lets a script store anything after its first write.
local obsolete = {keys.upload}

local function write_entry(write)
  if #write.bytes > 40 then
    redis.call('SET', write.key, write.bytes, 'PX', write.millis)
    return
  end
  local last = string.sub(write.bytes, 21) - 1
  if redis.call('GETRANGE', keys.upload, last, last) == '' then
    error({err = 'ERR a part of a large value was lost during its upload'})
  end
  redis.call('RENAME', keys.upload, write.key)
  redis.call('PEXPIRE', write.key, write.millis)
end

-- Like `keep_at_least`, in one command where Redis is 7 or later. That command is always a write.
local function extend(key, millis)
  if redis.REDIS_VERSION_NUM then
    redis.call('PEXPIRE', key, millis, 'GT')
  else
    keep_at_least(key, millis)
  end
end

local function store()
  for index, write in ipairs(call.writes) do
    if index > 1 then
      write.millis = digits(math.max(tonumber(write.millis), redis.call('PTTL', write.key)))
    end
    write_entry(write)
    extend(keys.epoch, digits(write.millis + call.margin))
  end
  if call.removes_entry then
    redis.call('DEL', keys.entry)
  end
  if call.outcome == '' then
    table.insert(obsolete, keys.outcome)
  else
    redis.call('SET', keys.outcome, call.outcome, 'PX', call.outcome_millis)
  end
end

-- Deletes so many of the listed variants with a score below `bound`, those that expire first.
-- Returns how many it deleted.
local function evict(list, entry_prefix, count, bound)
  if count <= 0 then
    return 0
  end
  local evicted = redis.call('ZRANGEBYSCORE', list, '-inf', '(' .. bound, 'LIMIT', 0, count)
  for _, variant in ipairs(evicted) do
    redis.call('ZREM', list, variant)
    redis.call('UNLINK', entry_prefix .. variant)
  end
  return #evicted
end

-- Lists the written variants, and makes room for them. A variant that was never hit replaces none
-- that is in use, so it gets an extra place while all the others are.
-- The set also names the epoch's id, with an infinite score, so that an invalidation empties it.
local function count_variants()
  local writes, variants = {}, {}
  for _, write in ipairs(call.writes) do
    if write.variant ~= '' then
      table.insert(writes, write)
      table.insert(variants, write.variant)
    end
  end
  if #writes == 0 then
    return
  end
  local list, epoch_id = keys.variants, id_of(call.epoch)
  local millis = math.floor(now() / 1000)
  local old_scores = read('ZMSCORE', list, epoch_id, unpack(variants)) or {}
  local members = {'+inf', epoch_id}
  local unused, longest = 0, 0
  for index, write in ipairs(writes) do
    local was_in_use = tonumber(old_scores[index + 1] or 0) >= IN_USE
    table.insert(members, digits(millis + write.millis + (was_in_use and IN_USE or 0)))
    table.insert(members, write.variant)
    unused = unused + (was_in_use and 0 or 1)
    longest = math.max(longest, tonumber(write.millis))
  end
  if old_scores[1] then
    redis.call('ZREM', list, unpack(variants))
    local surplus = redis.call('ZCARD', list) - 1 + #writes - call.max_variants
    if surplus > 0 then
      local prefix = string.sub(writes[1].key, 1, -#variants[1] - 1)
      surplus = surplus - redis.call('ZREMRANGEBYSCORE', list, digits(IN_USE), digits(IN_USE + millis))
      surplus = surplus - evict(list, prefix, surplus, digits(IN_USE))
      evict(list, prefix, surplus - unused, '+inf')
    end
  else
    redis.call('DEL', list)
  end
  redis.call('ZADD', list, unpack(members))
  keep_at_least(list, digits(longest))
end

local function validity_of_fill()
  if call.generation ~= '' and generation ~= call.generation then
    return 0
  end
  local epoch_id = id_of(call.epoch)
  return (epoch == call.epoch and 1) or (epoch_id and id_of(epoch) == epoch_id and 2) or 0
end

-- If the call was sent twice, the first run has released the lease. What that run stored shows it.
local function has_run_before()
  local value = call.writes[1]
  if value then
    return read('GETRANGE', value.key, 0, 19) == string.sub(value.bytes, 1, 20)
  end
  return read('GET', keys.outcome) == call.outcome
end

local function fill()
  store()
  count_variants()
end

local validity = validity_of_fill()
local reply = validity
if lease and string.sub(lease, 1, #call.token) == call.token then
  if validity > 0 then
    -- A full Redis refuses the fill, and the lease must still go.
    local has_succeeded, caught = pcall(fill)
    reply = has_succeeded and validity or error_reply(caught)
  end
  redis.call('UNLINK', keys.lease, unpack(obsolete))
  announce_release(keys.lease, call.releases, call.message, call.is_one_server)
else
  if validity > 0 and not has_run_before() then
    reply = 0
  end
  redis.pcall('UNLINK', keys.upload)
end
if generation == call.generation and call.keep_generation ~= '0' then
  keep_at_least(keys.generation, call.keep_generation)
end
return reply
