-- Looks again, then takes the lease if it is free or void.
-- KEYS: the epoch, entry, lease and outcome; then on one server the generation, the counter of
--       invalidations, the tag record and the record of writes
-- ARGV: token, 'check' | 'take' | 'force', seen entry id, seen outcome, lease ms, horizon ms, the
--       generation as the caller knows it, '1' if the caller has confirmed that generation, a first
--       generation, ms that the generation must last or 0, a random id for a new tag record;
--       then for 'force': the message of its invalidation, the channel of single invalidations, the
--       channel of announcements, ms to remember a write, most writes to remember
-- Replies: {'won', epoch} | {'won', epoch, generation, tag position or {}} | {'changed'} |
--       {'ended', record, ms} | {'busy', epoch, ms} | {'free'} | {'generation'}
local keys = {epoch = KEYS[1], entry = KEYS[2], lease = KEYS[3], outcome = KEYS[4]}
local server = KEYS[5] and {generation = KEYS[5], counter = KEYS[6], tags = KEYS[7], writes = KEYS[8]}
local call = {
  token = ARGV[1],
  mode = ARGV[2],
  seen_entry = ARGV[3],
  seen_outcome = ARGV[4],
  millis = ARGV[5],
  horizon = ARGV[6],
  generation = ARGV[7],
  is_confirmed = ARGV[8] == '1',
  first_generation = ARGV[9],
  keep_generation = tonumber(ARGV[10]),
  new_record_id = ARGV[11],
}
local force = {
  message = ARGV[12],
  singles = ARGV[13],
  announcements = ARGV[14],
  write_memory = ARGV[15],
  most_writes = ARGV[16],
}

local names = {keys.epoch, keys.lease, keys.outcome}
if server then
  table.insert(names, server.generation)
end
local epoch, lease, outcome, generation = unpack(redis.call('MGET', unpack(names)))

local known = server and (generation or '') or call.generation
-- Only the generation that a clear has set is a part of the epochs.
local prefix = #known == 16 and string.match(known, '^%x+$') or ''
local epoch_id = id_of(unless_cleared(epoch, prefix))
-- A soft invalidation changes only the epoch's revision, and leaves the lease to its holder.
local lease_epoch = lease and string.sub(lease, #call.token + 2)
local is_held = epoch_id and id_of(lease_epoch) == epoch_id

-- Returns the reply if the caller has to look again or to wait.
local function obstacle()
  -- No entry is valid without an epoch, so a cold key needs no second look.
  if epoch then
    local entry = read('GETRANGE', keys.entry, 0, 19) or ''
    -- A replica of Redis 6.2 shows scripts the keys that have run out.
    if entry ~= call.seen_entry and (call.seen_entry ~= '' or redis.call('PTTL', keys.entry) ~= 0) then
      return {'changed'}
    end
  end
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

local function acquire()
  if is_held and string.sub(lease, 1, #call.token) == call.token then
    return {'won', lease_epoch}
  end

  local may_be_behind = not server and not call.is_confirmed
  if call.mode == 'force' then
    epoch_id = false
  elseif may_be_behind and not epoch_id and id_of(epoch) and id_of(lease_epoch) == id_of(epoch) then
    -- Either the lease is from before a clear, or the caller's generation is.
    return {'generation'}
  else
    local reply = obstacle()
    if reply or call.mode == 'check' then
      return reply or {'free'}
    end
  end

  if server and (known == '' or call.keep_generation > 0) then
    local millis = digits(math.max(call.keep_generation, tonumber(call.horizon)))
    generation = keep_generation(server.generation, generation, call.first_generation, millis)
  end
  if epoch_id then
    keep_at_least(keys.epoch, call.horizon)
  else
    epoch = new_epoch(prefix, call.token)
    redis.call('SET', keys.epoch, epoch, 'PX', call.horizon)
  end
  -- A script is not rolled back when it fails, so no error may end it after the lease is set.
  redis.call('SET', keys.lease, call.token .. ' ' .. epoch, 'PX', call.millis)
  if call.mode == 'force' then
    local counter = server and server.counter
    pcall(announce_invalidations, force.singles, force.announcements, counter, {force.message})
    if server then
      local written = {hex(string.sub(force.message, 2))}
      pcall(note_writes, server.writes, written, force.write_memory, force.most_writes)
    end
  end
  if not server then
    return {'won', epoch}
  end
  -- This may fail without harm, since only a value with tags needs the position.
  local has_position, position = pcall(tag_position, server.tags, call.new_record_id, call.horizon)
  return {'won', epoch, generation, has_position and position or {}}
end

local has_succeeded, reply = pcall(acquire)
return has_succeeded and reply or error_reply(reply)
