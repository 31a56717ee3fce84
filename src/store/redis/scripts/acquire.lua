-- Looks again, then takes the lease if it is free or void.
-- KEYS: epoch, entry, lease, outcome; on one server also the generation, the counter of
--       invalidations and the tag record
-- ARGV: token, 'check' | 'take' | 'force', seen entry id, seen outcome, lease ms, horizon ms,
--       the channel of single invalidations, its message, the generation as the caller knows it,
--       a random id for a new tag record, the channel of announcements, '1' if the caller has
--       confirmed its generation, a first generation, ms that the generation must last or 0
-- Replies: {'won', epoch} | {'won', epoch, generation, tag position or {}} | {'changed'} |
--          {'ended', record, ms} | {'busy', epoch, ms} | {'free'} | {'generation'}
local token, mode, horizon = ARGV[1], ARGV[2], ARGV[6]
local generation_key, counter, tag_record = KEYS[5], KEYS[6], KEYS[7]
local records = {KEYS[1], KEYS[3], KEYS[4], generation_key}
local epoch, lease, outcome, generation = unpack(redis.call('MGET', unpack(records)))
if not generation_key then
  generation = ARGV[9]
end
-- Only the generation that a clear has set is a part of the epochs.
local prefix = generation and #generation == 16 and string.match(generation, '^%x+$') or ''
local epoch_id = id_of(unless_cleared(epoch, prefix))
-- A soft invalidation changes only the epoch's revision, and leaves the lease to its holder.
local lease_epoch = lease and string.sub(lease, #token + 2)
local held = epoch_id and id_of(lease_epoch) == epoch_id

if held and string.sub(lease, 1, #token) == token then
  return {'won', lease_epoch}
end

if mode == 'force' then
  epoch_id = false
elseif not generation_key and ARGV[12] ~= '1' and not epoch_id and id_of(epoch) and id_of(lease_epoch) == id_of(epoch) then
  -- Either the lease is from before a clear, or the caller's generation is.
  return {'generation'}
else
  local entry = read('GETRANGE', KEYS[2], 0, 19) or ''
  -- A replica of Redis 6.2 shows scripts the keys that have run out.
  if entry ~= ARGV[3] and (ARGV[3] ~= '' or redis.call('PTTL', KEYS[2]) ~= 0) then
    return {'changed'}
  end
  if outcome and outcome ~= '' and outcome ~= ARGV[4] then
    return {'ended', outcome, redis.call('PTTL', KEYS[4])}
  end
  local left = held and redis.call('PTTL', KEYS[3]) or -1
  if left >= 0 then
    -- Changes nothing, but a replica refuses it: there the holder could never fill or release.
    -- A lease that was renewed within the last second shows that this server takes writes.
    if math.abs(ARGV[5] - left) > 1000 then
      read('ZREM', KEYS[4], '')
    end
    return {'busy', lease_epoch, left}
  end
end
if mode == 'check' then
  return {'free'}
end

if generation_key and not (generation and generation ~= '' and ARGV[14] == '0') then
  local millis = digits(math.max(tonumber(ARGV[14]), tonumber(horizon)))
  generation = keep_generation(generation_key, generation, ARGV[13], millis)
end
if epoch_id then
  keep_at_least(KEYS[1], horizon)
else
  epoch = new_epoch(prefix, token)
  redis.call('SET', KEYS[1], epoch, 'PX', horizon)
end
-- A script is not rolled back when it fails, so no error may end it after the lease is set.
redis.call('SET', KEYS[3], token .. ' ' .. epoch, 'PX', ARGV[5])
if mode == 'force' then
  pcall(announce_invalidations, ARGV[7], ARGV[11], counter, {ARGV[8]})
end
if not generation_key then
  return {'won', epoch}
end
-- This may fail without harm, since only a value with tags needs the position.
local has_position, position = pcall(tag_position, tag_record, ARGV[10], horizon)
return {'won', epoch, generation, has_position and position or {}}
