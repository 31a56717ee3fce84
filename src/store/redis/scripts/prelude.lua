-- Put in front of every script. No `#!lua` line: with one, a full Redis refuses even a release.

-- Redis's clock in microseconds, read once in a run. Give it to Redis through `digits`; `tostring`
-- would round it.
local clock
local function now()
  clock = clock or redis.call('TIME')
  return clock[1] * 1000000 + clock[2]
end

local function digits(number)
  return string.format('%.0f', number)
end

local function keep_at_least(key, millis)
  if redis.call('PTTL', key) < tonumber(millis) then
    redis.call('PEXPIRE', key, millis)
  end
end

-- Runs a read. A key of the wrong type is junk, and counts as absent.
local function read(...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then
    if string.find(reply.err, 'WRONGTYPE', 1, true) then
      return false
    end
    error(reply)
  end
  return reply
end

-- Turns what `pcall` has caught into a reply that begins with Redis's own code, such as OOM or
-- READONLY. The client learns of the server's health from that code.
local function error_reply(caught)
  return redis.error_reply(type(caught) == 'table' and caught.err or caught)
end

-- An epoch is `id:revision`.
local function id_of(epoch)
  return epoch and string.match(epoch, '^(%x+%-%d+):%d+$')
end

-- An epoch from before the namespace was last cleared counts as absent.
local function unless_cleared(epoch, generation)
  return epoch and string.sub(epoch, 1, #generation) == generation and epoch
end

-- With the time in it, a call that runs twice cannot bring a deleted epoch back.
local function new_epoch(generation, token)
  return generation .. string.sub(token, 1, 8) .. '-' .. digits(now()) .. ':0'
end

-- An ACL user may have no channels. Waiters then find out by polling.
local function announce(channel, message)
  redis.pcall('PUBLISH', channel, message)
end

-- Adds to the count of invalidations, if some process has started the counter. Returns the count or 0.
local function add_to_count(counter, number)
  local count = number == 1 and redis.pcall('INCR', counter)
  if type(count) == 'number' and count > 1 then
    return count
  elseif count == 1 then
    redis.call('DEL', counter)
    return 0
  end
  -- The user need not have the right to INCRBY, and a full Redis refuses INCR as a first write.
  count = tonumber(read('GET', counter) or '')
  local left = redis.call('PTTL', counter)
  redis.call('DEL', counter)
  if not count or left <= 0 then
    return 0
  end
  redis.call('SET', counter, digits(count + number), 'PX', digits(left))
  return count + number
end

-- Counts invalidations, and publishes them in one message with that count, which it returns.
local function announce_with_count(channel, counter, messages)
  local count = add_to_count(counter, #messages)
  announce(channel, digits(count) .. ' ' .. table.concat(messages))
  return count
end

-- Publishes invalidations, and returns their count or 0. On a cluster and behind a sharding proxy the
-- script cannot reach a counter, so each invalidation goes out alone on `single_channel`.
local function announce_invalidations(single_channel, channel, counter, messages)
  if #messages == 0 then
    return 0
  end
  if counter then
    return announce_with_count(channel, counter, messages)
  end
  for _, message in ipairs(messages) do
    announce(single_channel, message)
  end
  return 0
end

-- Returns the generation, whose record has the value `found`. Starts the record if need be.
local function keep_generation(record, found, first, millis)
  if not found or found == '' then
    redis.call('SET', record, first, 'PX', millis)
    return first
  end
  keep_at_least(record, millis)
  return found
end

-- Returns the score of each member of a sorted set, or false if it has none.
local function scores(key, members)
  local all = {}
  -- Lua cannot pass many more arguments to one command.
  for first = 1, #members, 5000 do
    local last = math.min(first + 4999, #members)
    local found = read('ZMSCORE', key, unpack(members, first, last)) or {}
    for index = first, last do
      all[index] = tonumber(found[index - first + 1] or '') or false
    end
  end
  return all
end

-- Added to the score of a variant that is in use, so that it is the last to make room for another.
local IN_USE = 2 ^ 45

-- Returns the tag record's id and its latest stamp, and makes the record last for `millis`. Creates it
-- if need be. The member `lasts` has, negated, a time in ms until which the record is known to last.
local function tag_position(record, new_id, millis)
  -- If no tag has been invalidated, these are all the members.
  local highest = read('ZREVRANGE', record, 0, 2, 'WITHSCORES') or {}
  local found = {}
  for index = 1, #highest, 2 do
    found[highest[index]] = tonumber(highest[index + 1])
  end
  local id, lasts, latest = found.id, found.lasts, tonumber(highest[2])
  if latest and not (id and lasts) then
    id, lasts = unpack(scores(record, {'id', 'lasts'}))
  end
  if not id then
    id = -new_id
    lasts = false
    latest = 0
    redis.call('DEL', record)
    redis.call('ZADD', record, digits(id), 'id', 0, 'floor')
  end
  local present = math.floor(now() / 1000)
  if not lasts or -lasts < present + millis then
    -- A little more than is needed, so that the record is seldom extended.
    local extension = math.floor(millis * 1.25)
    keep_at_least(record, digits(extension))
    redis.pcall('ZADD', record, digits(-(present + extension)), 'lasts')
  end
  return {-id, latest}
end

