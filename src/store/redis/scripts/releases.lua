-- Put in front of the scripts that release a lease.

-- Most releases have no waiter, and one command shows that. A cluster's node knows only its own listeners.
local function announce_release(lease, channel_of_all, message, is_one_server)
  local listeners = is_one_server and redis.pcall('PUBSUB', 'NUMSUB', lease, channel_of_all) or {}
  if listeners[2] ~= 0 then
    announce(lease, 'released')
  end
  if listeners[4] ~= 0 then
    announce(channel_of_all, message)
  end
end

