-- For each call: looks again, then takes the lease if it is free or void.
-- KEYS: for each call its epoch, entry, lease and outcome; then on one server the generation, the
--       counter of invalidations, the tag record and the record of writes
-- ARGV: the channel of single invalidations, the channel of announcements, a random id for a new tag
--       record, a first generation, ms that the generation must last or 0, horizon ms, ms to remember
--       a write, most writes to remember;
--       then for each call: token, 'check' | 'take' | 'force', seen entry id, seen outcome, lease ms,
--       the message of its invalidation, the generation as the caller knows it, '1' if the caller
--       has confirmed that generation
-- Replies, for each call: {'won', epoch} | {'won', epoch, generation, tag position or {}} |
--       {'changed'} | {'ended', record, ms} | {'busy', epoch, ms} | {'free'} | {'generation'} |
--       {'error', text}
local next_key, next_arg = cursor(KEYS), cursor(ARGV)
local shared = next_arg.fields('singles', 'announcements', 'new_id', 'first', 'keep_generation', 'horizon',
  'write_memory', 'most_writes')
local calls, names = {}, {}
while next_arg.has_more() do
  local call = next_arg.fields(
    'token', 'mode', 'seen_entry', 'seen_outcome', 'millis', 'message', 'generation', 'is_confirmed')
  call.keys = next_key.fields('epoch', 'entry', 'lease', 'outcome')
  table.insert(calls, call)
  append(names, call.keys.epoch, call.keys.lease, call.keys.outcome)
end
local server = next_key.fields('generation', 'counter', 'tags', 'writes')
append(names, server.generation)
local records = get_all(names)
local generation = server.generation and records[server.generation]
local is_generation_kept = not server.generation or (generation and generation ~= '' and shared.keep_generation == '0')

-- Returns the reply if the caller has to look again or to wait.
local function obstacle(call, is_held, lease_epoch)
  local keys = call.keys
  -- No entry is valid without an epoch, so a cold key needs no second look.
  if records[keys.epoch] then
    local entry = read('GETRANGE', keys.entry, 0, 19) or ''
    -- A replica of Redis 6.2 shows scripts the keys that have run out.
    if entry ~= call.seen_entry and (call.seen_entry ~= '' or redis.call('PTTL', keys.entry) ~= 0) then
      return {'changed'}
    end
  end
  local outcome = records[keys.outcome]
  if outcome and outcome ~= '' and outcome ~= call.seen_outcome then
    return {'ended', outcome, redis.call('PTTL', keys.outcome)}
  end
  local left = is_held and redis.call('PTTL', keys.lease) or -1
  if left >= 0 then
    -- Changes nothing, but a replica refuses it: there the holder could never fill or release.
    -- A lease that was renewed within the last second shows that this server takes writes.
    if math.abs(call.millis - left) > 1000 then
      read('ZREM', keys.outcome, '')
    end
    return {'busy', lease_epoch, left}
  end
end

local new_wins = {}

local function acquire(call)
  local keys, token = call.keys, call.token
  local epoch, lease = records[keys.epoch], records[keys.lease]
  local known = server.generation and (generation or '') or call.generation
  -- Only the generation that a clear has set is a part of the epochs.
  local prefix = #known == 16 and string.match(known, '^%x+$') or ''
  local epoch_id = id_of(unless_cleared(epoch, prefix))
  -- A soft invalidation changes only the epoch's revision, and leaves the lease to its holder.
  local lease_epoch = lease and string.sub(lease, #token + 2)
  local is_held = epoch_id and id_of(lease_epoch) == epoch_id
  if is_held and string.sub(lease, 1, #token) == token then
    return {'won', lease_epoch}
  end

  local may_be_behind = not server.generation and call.is_confirmed ~= '1'
  if call.mode == 'force' then
    epoch_id = false
  elseif may_be_behind and not epoch_id and id_of(epoch) and id_of(lease_epoch) == id_of(epoch) then
    -- Either the lease is from before a clear, or the caller's generation is.
    return {'generation'}
  else
    local reply = obstacle(call, is_held, lease_epoch)
    if reply or call.mode == 'check' then
      return reply or {'free'}
    end
  end

  if not is_generation_kept then
    local millis = digits(math.max(tonumber(shared.keep_generation), tonumber(shared.horizon)))
    generation = keep_generation(server.generation, generation, shared.first, millis)
    is_generation_kept = true
  end
  if epoch_id then
    keep_at_least(keys.epoch, shared.horizon)
  else
    epoch = new_epoch(prefix, token)
    redis.call('SET', keys.epoch, epoch, 'PX', shared.horizon)
  end
  -- A script is not rolled back when it fails, so no error may end it after the lease is set.
  redis.call('SET', keys.lease, token .. ' ' .. epoch, 'PX', call.millis)
  if call.mode == 'force' then
    pcall(announce_invalidations, shared.singles, shared.announcements, server.counter, {call.message})
    if server.writes then
      local written = {hex(string.sub(call.message, 2))}
      pcall(note_writes, server.writes, written, shared.write_memory, shared.most_writes)
    end
  end
  local reply = {'won', epoch}
  table.insert(new_wins, reply)
  return reply
end

local replies = each_apart(calls, acquire)
if server.generation and #new_wins > 0 then
  -- This may fail without harm, since only a value with tags needs the position.
  local has_position, position = pcall(tag_position, server.tags, shared.new_id, shared.horizon)
  for _, reply in ipairs(new_wins) do
    append(reply, generation, has_position and position or {})
  end
end
return replies
