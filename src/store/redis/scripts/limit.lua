-- Put in front of the two scripts for slots. Under an adaptive limit they have four more keys, and
-- eight more arguments before their own, which this takes off.
-- KEYS: slots, deadlines, limit, reports, processes, reviewed
-- ARGV: process, process ms, last limit, limit ms, review pause ms, and then a decision: the version
--       that it replaces, the time of its review, and the new record or ''
local adaptive = KEYS[3] and {}
if adaptive then
  for _, name in ipairs({'process', 'process_ms', 'last_limit', 'limit_ms', 'pause', 'replaces', 'reviewed_at', 'record'}) do
    adaptive[name] = table.remove(ARGV, 1)
  end
end

-- Returns the size of a sorted set, and deletes a key of another type.
local function size_of(key)
  return read('ZCARD', key) or redis.call('DEL', key) * 0
end

-- Returns how many computes run, and 1 if others queue, else 0.
local function occupancy()
  local running = read('ZCOUNT', KEYS[1], 0, 0) or 0
  return running, size_of(KEYS[1]) > running and 1 or 0
end

-- A record is `version limit state`. Returns the first two, or nothing for junk.
local function parse(record)
  local version, limit = string.match(record or '', '^([1-9]%d*) ([1-9]%d*) ')
  if version and #version < 20 and #limit < 10 then
    return version, tonumber(limit)
  end
end

-- Stores the caller's decision if it is still due, and returns the limit.
local function decide()
  local version, limit = parse(read('GETRANGE', KEYS[3], 0, 63))
  if adaptive.record ~= '' and (not version or version == adaptive.replaces) then
    read('ZREMRANGEBYSCORE', KEYS[4], '-inf', adaptive.reviewed_at)
    redis.call('SET', KEYS[3], adaptive.record, 'PX', adaptive.limit_ms)
    local _, new_limit = parse(adaptive.record)
    if new_limit > (limit or 0) then
      announce(KEYS[1], 'released')
    end
    limit = new_limit
  end
  return limit or tonumber(adaptive.last_limit)
end

-- Returns {now, running, 1 if others queue, record, reports with their times}, or {} if another
-- call has had that within the pause.
local function review()
  if adaptive.pause ~= '0' and not redis.call('SET', KEYS[6], '1', 'NX', 'PX', adaptive.pause) then
    -- A key without an expiry is not ours, and would end all reviews.
    if redis.call('PTTL', KEYS[6]) == -1 then
      redis.call('DEL', KEYS[6])
    end
    return {}
  end
  local running, has_queue = occupancy()
  local record = read('GET', KEYS[3])
  local reports = read('ZRANGEBYSCORE', KEYS[4], '-inf', '+inf', 'WITHSCORES') or {}
  local micros = now()
  -- Reports from a clock that was ahead of this one would be reviewed again and again.
  read('ZREMRANGEBYSCORE', KEYS[4], '(' .. digits(micros), '+inf')
  return {micros, running, has_queue, parse(record) and record or '', reports}
end

