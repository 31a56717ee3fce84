-- Puts a large entry together in a key of its own. The steps are 'begin', a 'piece' for each piece
-- but the first, in any order, and 'end' with the first piece. Each may run twice.
--
-- 'begin' makes the string at its full length, since Redis leaves spare room in a string that
-- grows. So a lost piece does not show in the length. Until 'end', byte N of the string therefore
-- says whether piece N is there, and an eviction or a failover loses that mark with the piece.
-- KEYS: the parts; for 'end' also the upload, which the fill then renames
-- ARGV: 'begin', ms, the length | 'piece', ms, its number, offset, bytes | 'end', ms, the number of pieces, bytes
-- Replies: 1, or for 'begin' 0 if the user may not run SETRANGE or RENAME
local parts, step, millis = KEYS[1], ARGV[1], ARGV[2]
local LOST = 'ERR a part of a large value was lost during its upload'

local function exists(key)
  return redis.call('PTTL', key) ~= -2
end

local function is_denied(...)
  local reply = redis.pcall(...)
  return type(reply) == 'table' and reply.err
end

if step == 'begin' then
  if exists(parts) then
    return 1
  end
  -- A Redis that takes no writes fails here, and so is not mistaken for a lack of rights.
  redis.call('SET', parts, '', 'PX', millis)
  local lacks_rights = is_denied('SETRANGE', parts, 0, '') or is_denied('RENAME', parts, parts)
  redis.call('DEL', parts)
  if lacks_rights then
    return 0
  end
  redis.call('SETRANGE', parts, digits(ARGV[3] - 1), '0')
  redis.call('PEXPIRE', parts, millis)
elseif step == 'piece' then
  if not exists(parts) then
    return redis.error_reply(LOST)
  end
  redis.call('SETRANGE', parts, ARGV[4], ARGV[5])
  redis.call('SETRANGE', parts, ARGV[3], '1')
  redis.call('PEXPIRE', parts, millis)
else
  local has_run_before = not exists(parts) and exists(KEYS[2])
  if has_run_before then
    return 1
  end
  local others = ARGV[3] - 1
  if redis.call('GETRANGE', parts, 1, digits(others)) ~= string.rep('1', others) then
    return redis.error_reply(LOST)
  end
  redis.call('SETRANGE', parts, 0, ARGV[4])
  redis.call('RENAME', parts, KEYS[2])
  redis.call('PEXPIRE', KEYS[2], millis)
end
return 1
