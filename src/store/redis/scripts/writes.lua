-- Put in front of the scripts that add to the record of writes, which `replica_lag` reads.

-- The member that stands for the whole namespace.
local EVERYTHING = string.rep('0', 40)

local function hex(bytes)
  return string.format(string.rep('%02x', #bytes), string.byte(bytes, 1, -1))
end

-- Gives each member the present time as its score. The record keeps it for `millis`. Beyond `most`
-- members, the oldest give way to one write of everything.
local function note_writes(record, members, millis, most)
  local micros = now()
  -- After a first write, even a full Redis lets a script go on.
  if not read('ZREMRANGEBYSCORE', record, '-inf', digits(micros - millis * 1000)) then
    redis.call('DEL', record)
  end
  local stamp, stamped = digits(micros), {}
  for _, member in ipairs(members) do
    table.insert(stamped, stamp)
    table.insert(stamped, member)
  end
  redis.call('ZADD', record, unpack(stamped))
  redis.call('PEXPIRE', record, millis)
  local surplus = redis.call('ZCARD', record) - most
  if surplus > 0 then
    local newest = redis.call('ZRANGEBYSCORE', record, '-inf', '+inf', 'WITHSCORES', 'LIMIT', surplus, 1)
    local floor = digits(newest[2])
    redis.call('ZREMRANGEBYSCORE', record, '-inf', floor)
    redis.call('ZADD', record, 'NX', floor, EVERYTHING)
  end
end

