-- Put in front of the scripts that need this server's run id.

-- Returns false where INFO is refused. It is sent from a script, because some proxies close the
-- connection of a client that sends it.
local function run_id()
  local info = redis.pcall('INFO', 'server')
  return type(info) == 'string' and string.match(info, 'run_id:(%x+)') or false
end

