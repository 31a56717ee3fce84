-- For each call: releases the lease if it holds the token. If the lease is not void either, stores
-- what the compute left.
-- KEYS: for each call its epoch, entry, lease, outcome, variants and upload, and one entry for each
--       write; then the generation, if any call names one
-- ARGV: the channel of all releases, '1' on one server, ms that the generation must last or 0;
--       then for each call: token, epoch ('' to release only), generation ('' not to check it),
--       '1' to remove the entry, outcome ('' for none), its ms, max variants, the message of its
--       release, ms that the epoch outlasts the entry, the number of writes, and for each write its
--       bytes (only the id and the length, if they are in the upload), its ms, and its variant ('' if
--       it does not count)
-- Replies, for each call: 0 if the lease was void or lost, 1 if it was good, 2 if it was marked
--       stale, or {'error', text}
local next_key, next_arg = cursor(KEYS), cursor(ARGV)
local shared = next_arg.fields('releases', 'is_one_server', 'keep_generation')
local calls, names = {}, {}
while next_arg.has_more() do
  local call = next_arg.fields('token', 'epoch', 'generation', 'removes_entry', 'outcome',
    'outcome_millis', 'max_variants', 'message', 'margin', 'write_count')
  call.keys = next_key.fields('epoch', 'entry', 'lease', 'outcome', 'variants', 'upload')
  call.writes = {}
  for index = 1, call.write_count do
    call.writes[index] = next_arg.fields('bytes', 'millis', 'variant')
    call.writes[index].key = next_key.one()
  end
  table.insert(calls, call)
  append(names, call.keys.epoch, call.keys.lease)
end
local generation_key = next_key.one()
append(names, generation_key)
local records = get_all(names)

-- These are deleted last, since a full Redis lets a script store anything after its first write.
local obsolete = {}
local released = {}
local is_generation_used = false

local function write_entry(call, write, millis)
  if #write.bytes > 40 then
    redis.call('SET', write.key, write.bytes, 'PX', millis)
    return
  end
  local last = string.sub(write.bytes, 21) - 1
  if redis.call('GETRANGE', call.keys.upload, last, last) == '' then
    error({err = 'ERR a part of a large value was lost during its upload'})
  end
  redis.call('RENAME', call.keys.upload, write.key)
  redis.call('PEXPIRE', write.key, millis)
end

-- Like `keep_at_least`, in one command where Redis is 7 or later. That command is always a write.
local function extend(key, millis)
  if redis.REDIS_VERSION_NUM then
    redis.call('PEXPIRE', key, millis, 'GT')
  else
    keep_at_least(key, millis)
  end
end

local function store(call)
  local keys = call.keys
  for index, write in ipairs(call.writes) do
    if index > 1 then
      write.millis = digits(math.max(tonumber(write.millis), redis.call('PTTL', write.key)))
    end
    write_entry(call, write, write.millis)
    extend(keys.epoch, digits(write.millis + call.margin))
  end
  if call.removes_entry == '1' then
    redis.call('DEL', keys.entry)
  end
  if call.outcome == '' then
    append(obsolete, keys.outcome)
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
local function count_variants(call)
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
  local list, epoch_id = call.keys.variants, id_of(call.epoch)
  local millis = math.floor(now() / 1000)
  local old_scores = read('ZMSCORE', list, epoch_id, unpack(variants)) or {}
  local members = {'+inf', epoch_id}
  local unused, longest = 0, 0
  for index, write in ipairs(writes) do
    local was_in_use = tonumber(old_scores[index + 1] or 0) >= IN_USE
    append(members, digits(millis + write.millis + (was_in_use and IN_USE or 0)), write.variant)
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

local function validity_of(call)
  if call.generation ~= '' then
    if records[generation_key] ~= call.generation then
      return 0
    end
    is_generation_used = true
  end
  local current, epoch_id = records[call.keys.epoch], id_of(call.epoch)
  return (current == call.epoch and 1) or (epoch_id and id_of(current) == epoch_id and 2) or 0
end

-- If a call was sent twice, the first run has released the lease. What that run stored shows it.
local function has_run_before(call)
  local value = call.writes[1]
  if value then
    return read('GETRANGE', value.key, 0, 19) == string.sub(value.bytes, 1, 20)
  end
  return read('GET', call.keys.outcome) == call.outcome
end

local function finish(call)
  local validity = validity_of(call)
  local lease = records[call.keys.lease]
  append(obsolete, call.keys.upload)
  if not lease or string.sub(lease, 1, #call.token) ~= call.token then
    return validity > 0 and has_run_before(call) and validity or 0
  end
  -- A full Redis refuses the SET, and the lease must still go.
  append(obsolete, call.keys.lease)
  table.insert(released, call)
  if validity > 0 then
    store(call)
    count_variants(call)
  end
  return validity
end

-- Most releases have no waiter, and one command shows that. A cluster's node knows only its own listeners.
local function announce_releases()
  local channels = {shared.releases}
  for _, call in ipairs(released) do
    append(channels, call.keys.lease)
  end
  local listeners = shared.is_one_server == '1' and redis.pcall('PUBSUB', 'NUMSUB', unpack(channels)) or {}
  for index, call in ipairs(released) do
    if listeners[2 * index + 2] ~= 0 then
      announce(call.keys.lease, 'released')
    end
    if listeners[2] ~= 0 then
      announce(shared.releases, call.message)
    end
  end
end

local replies = each_apart(calls, finish)
if #released > 0 then
  redis.call('UNLINK', unpack(obsolete))
  announce_releases()
else
  redis.pcall('UNLINK', unpack(obsolete))
end
if is_generation_used and shared.keep_generation ~= '0' then
  keep_at_least(generation_key, shared.keep_generation)
end
return replies
