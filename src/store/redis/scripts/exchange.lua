-- Exchanges a process's demand for a share of a limit.
-- KEYS: shares; under the adaptive limit also its rule
-- ARGV: process, the slots that it holds, needs and wants, limit, ms that a share lasts, ms of a turn,
--       the channel that tells of a shortage; under the adaptive limit also: report, the round of the
--       caller's rule, '1' if it wants the rule anyway, ms that the limit lasts, and a decision's round
--       (0 for none), limit and rule
-- Replies: {slots, limit, processes, 1 if any process is short of slots, round, rule, reports}
-- The shares are `ROUND LIMIT LEADER `, and then for each process `NAME EXPIRY HELD DEMAND LENGTH REPORT`.
local name, holding, demand, wanted = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local is_adaptive = KEYS[2] ~= nil
local millis = math.floor(now() / 1000)

local record = read('GET', KEYS[1]) or ''
local _, at, round, limit, leader = string.find(record, '^(%d+) ([1-9]%d*) (%S+) ')
if not at or #round > 15 or #limit > 10 then
  at, round, limit, leader = #record, 0, 0, '-'
end
round = tonumber(round)
limit = tonumber(is_adaptive and round > 0 and limit or ARGV[5])

local own = {name = name, expiry = millis + ARGV[6], demand = demand, report = ARGV[9] or ''}
local processes, is_listed = {}, false
local held_by_others, was_tight, are_others_short, has_leader = 0, false, false, false
while true do
  local _, last, other, expiry, held, needed, length = string.find(record, '^(%S+) (%d+) (%d+) (%d+) (%d+) ', at + 1)
  if not last then
    break
  end
  at = math.min(last + length, #record)
  -- The clock may have stepped back. A live process calls each second, whatever its lease.
  expiry = math.min(tonumber(expiry), millis + math.max(tonumber(ARGV[6]), 3000))
  local process = {name = other, expiry = expiry, held = tonumber(held), demand = tonumber(needed)}
  process.report = string.sub(record, last + 1, at)
  if process.expiry > millis then
    was_tight = was_tight or process.demand > process.held
    if other == name then
      table.insert(processes, own)
      is_listed = true
    else
      table.insert(processes, process)
      held_by_others = held_by_others + process.held
      are_others_short = are_others_short or process.demand > process.held
      has_leader = has_leader or other == leader
    end
  end
end
if not is_listed then
  table.insert(processes, own)
end

-- A full Redis lets a script write once it has begun with a removal.
local function store(key, value, lasts)
  if redis.pcall('SET', key, value, 'PX', lasts).err then
    redis.call('DEL', key)
    redis.call('SET', key, value, 'PX', lasts)
  end
end

local rule, reports = '', {}
if is_adaptive then
  if not has_leader then
    leader = name
    for index, process in ipairs(processes) do
      reports[index] = process.report
    end
    if ARGV[13] ~= '0' and tonumber(ARGV[13]) ~= round then
      round, limit = tonumber(ARGV[13]), tonumber(ARGV[14])
      store(KEYS[2], ARGV[15], ARGV[12])
    end
  end
  if round > 0 and (leader == name or ARGV[11] == '1') and tonumber(ARGV[10]) ~= round then
    rule = read('GET', KEYS[2]) or ''
  end
end

-- Those who need less than an equal part get what they need, and the others share the rest. The
-- slots that do not divide evenly go to other processes in each turn.
local function fair_share()
  local demands = {}
  for index, process in ipairs(processes) do
    demands[index] = process.demand
  end
  table.sort(demands, function(a, b) return a > b end)
  local left = limit
  while #demands > 0 and demands[#demands] <= math.floor(left / #demands) do
    left = left - table.remove(demands)
  end
  if #demands == 0 or demand <= math.floor(left / #demands) then
    return demand
  end
  local part, remainder, place = math.floor(left / #demands), left % #demands, 0
  for _, process in ipairs(processes) do
    if process == own then
      break
    elseif process.demand > part then
      place = place + 1
    end
  end
  -- In a fixed order, computes of one length could always end in their own process's turn.
  local turn = math.floor(millis / ARGV[7]) * 40503 % 65521
  return part + ((place + turn * remainder) % #demands < remainder and 1 or 0)
end

local slots = math.max(fair_share(), are_others_short and 0 or wanted)
slots = math.max(0, math.min(slots, limit - held_by_others))
-- The caller may use what it holds until it has this reply.
own.held = math.max(holding, slots)

local parts, last_expiry = {digits(round), ' ', digits(limit), ' ', leader, ' '}, own.expiry
for _, process in ipairs(processes) do
  if process ~= own or holding + demand + wanted > 0 then
    local numbers = {digits(process.expiry), digits(process.held), digits(process.demand), #process.report}
    table.insert(parts, process.name .. ' ' .. table.concat(numbers, ' ') .. ' ' .. process.report)
    last_expiry = math.max(last_expiry, process.expiry)
  end
end
store(KEYS[1], table.concat(parts), is_adaptive and ARGV[12] or digits(last_expiry - millis))

local is_tight = are_others_short or demand > own.held
if is_tight and not was_tight then
  announce(ARGV[8], 'short')
end
return {slots, limit, #processes, is_tight and 1 or 0, round, rule, reports}
