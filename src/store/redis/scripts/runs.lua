-- Notes a failover if a primary has a run id that the record lacks. The record holds the run ids, a
-- semicolon, and the times of the latest failovers.
-- KEYS: the record
-- ARGV: ms that it must last, the run ids that the caller saw last, on a cluster the present ones
-- Replies: {the present run ids, ms left, the time, then the time of each failover}, or {} without ids
local MAX_FAILOVERS = 16
local present = ARGV[3] or run_id()
if not present or present == '' then
  return {}
end

local record = read('GET', KEYS[1])
local known, listed = string.match(record or '', '^([%x ]+);([%d ]*)$')
local times = {}
for time in string.gmatch(listed or '', '%d+') do
  table.insert(times, time)
end

local function has_new_id(old_ids)
  for id in string.gmatch(present, '%x+') do
    if not string.find(old_ids, id, 1, true) then
      return true
    end
  end
  return false
end

local old_ids = known or ARGV[2]
local has_failed_over = old_ids ~= '' and has_new_id(old_ids)
if has_failed_over then
  table.insert(times, digits(now()))
end
if #times > MAX_FAILOVERS then
  table.remove(times, 1)
end
if has_failed_over or not known then
  local millis = math.max(tonumber(ARGV[1]), redis.call('PTTL', KEYS[1]))
  -- After a first write, even a full Redis lets a script go on.
  redis.call('DEL', KEYS[1])
  redis.call('SET', KEYS[1], present .. ';' .. table.concat(times, ' '), 'PX', digits(millis))
else
  -- A server that takes no writes still tells what it knows.
  pcall(keep_at_least, KEYS[1], ARGV[1])
end

local reply = {present, redis.call('PTTL', KEYS[1]), now()}
for _, time in ipairs(times) do
  table.insert(reply, tonumber(time))
end
return reply
