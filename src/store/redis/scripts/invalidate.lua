-- Makes invalidations, and announces them.
-- KEYS: the record of replays; the counter and the record of writes, if this script can reach them;
--       then the records of each invalidation: the epoch and the plain entry, or the tag record, or
--       the generation, or none
-- ARGV: '1' if there is a counter, the channel of single messages, the channel of announcements,
--       most tag stamps, a new generation, its ms, ms to remember a replay, ms to remember a write,
--       then each invalidation's message, followed by its old count if it is a replay
-- Replies: {how many were made, the count after them or 0}
local MESSAGE_LEN = 21
local counter = ARGV[1] == '1' and KEYS[2]
local last_key = counter and 3 or 1

local function next_key()
  last_key = last_key + 1
  return KEYS[last_key]
end

-- Ends a resource's epoch, which voids all its entries and leases. To mark them stale, it keeps the
-- epoch's id and counts the revision up.
local function invalidate_resource(epoch_key, entry_key, is_soft)
  if is_soft then
    local id, revision = string.match(read('GET', epoch_key) or '', '^(%x+%-%d+):(%d+)$')
    local left = id and redis.call('PTTL', epoch_key) or 0
    if left > 0 then
      -- After a first write, even a full Redis lets a script go on.
      redis.call('DEL', epoch_key)
      redis.call('SET', epoch_key, id .. ':' .. digits(revision + 1), 'PX', digits(left))
      return
    end
  end
  redis.call('UNLINK', epoch_key, entry_key)
end

-- Records when tags were invalidated. The record is one sorted set, so Redis evicts all of it or
-- nothing. A tag's score is that time. The members `id` and `floor` have their value negated.
local function stamp_tags(record, members)
  if not read('ZSCORE', record, 'id') then
    -- Without a record every tagged entry is invalid already. A replica refuses this write.
    redis.call('DEL', record)
    return
  end
  local last = tonumber(redis.call('ZREVRANGE', record, 0, 0, 'WITHSCORES')[2])
  -- The clock keeps stamps growing through a failover that lost the latest ones.
  local stamp = digits(math.max(last + 1, now()))
  local stamped = {}
  for _, member in ipairs(members) do
    table.insert(stamped, stamp)
    table.insert(stamped, member)
  end
  if type(redis.pcall('ZADD', record, unpack(stamped))) == 'table' then
    -- After a first write, even a full Redis lets a script go on.
    redis.call('ZREM', record, members[1])
    redis.call('ZADD', record, unpack(stamped))
  end
  local surplus = redis.call('ZCARD', record) - 2 - ARGV[4]
  if surplus > 0 then
    local newest = redis.call('ZRANGEBYSCORE', record, '(0', '+inf', 'WITHSCORES', 'LIMIT', surplus - 1, 1)
    redis.call('ZADD', record, digits(-newest[2]), 'floor')
    redis.call('ZREMRANGEBYSCORE', record, '(0', newest[2])
  end
end

local function clear(generation_key)
  -- After a first write, even a full Redis lets a script go on.
  redis.call('DEL', generation_key)
  redis.call('SET', generation_key, ARGV[5], 'PX', ARGV[6])
end

local function was_replayed(item)
  return #item > MESSAGE_LEN and read('ZSCORE', KEYS[1], item)
end

local messages, replays, written = {}, {}, {}
local tag_record, tags = nil, {}
for index = 9, #ARGV do
  local item = ARGV[index]
  local kind, digest = string.sub(item, 1, 1), string.sub(item, 2, MESSAGE_LEN)
  local is_due = not was_replayed(item)
  if kind == 'r' or kind == 's' then
    local epoch_key, entry_key = next_key(), next_key()
    if is_due then
      invalidate_resource(epoch_key, entry_key, kind == 's')
    end
  elseif kind == 't' or kind == 'g' then
    tag_record = next_key()
    if is_due then
      table.insert(tags, (kind == 'g' and 'stale:' or '') .. hex(digest))
    end
  elseif kind == 'c' then
    local generation_key = next_key()
    if is_due then
      clear(generation_key)
    end
  end
  if is_due then
    table.insert(messages, kind .. digest)
    if kind ~= 'x' then
      table.insert(written, hex(digest))
    end
    if #item > MESSAGE_LEN then
      table.insert(replays, 0)
      table.insert(replays, item)
    end
  end
end
if #tags > 0 then
  stamp_tags(tag_record, tags)
end
if counter and #written > 0 then
  -- The invalidations have been made, so no error may keep them from being announced.
  pcall(note_writes, KEYS[3], written, ARGV[8], ARGV[4])
end
-- Only now, since a script that fails halfway is not rolled back.
if #replays > 0 then
  redis.pcall('ZADD', KEYS[1], unpack(replays))
  redis.pcall('PEXPIRE', KEYS[1], ARGV[7])
end
return {#messages, announce_invalidations(ARGV[2], ARGV[3], counter, messages)}
