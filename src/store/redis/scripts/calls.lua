-- Put in front of the scripts that make several calls in one run.

-- Goes through KEYS or ARGV from the front.
local function cursor(list)
  local position = 0
  local function one()
    position = position + 1
    return list[position]
  end
  -- Returns a table that has the next items under these names.
  local function fields(...)
    local named = {}
    for _, name in ipairs({...}) do
      named[name] = one()
    end
    return named
  end
  local function has_more()
    return position < #list
  end
  return {one = one, fields = fields, has_more = has_more}
end

-- Adds the items up to the first nil.
local function append(list, ...)
  for _, item in ipairs({...}) do
    table.insert(list, item)
  end
end

-- Returns the value of each key by its name, or false if it has none.
local function get_all(keys)
  local values = {}
  for index, value in ipairs(redis.call('MGET', unpack(keys))) do
    values[keys[index]] = value
  end
  return values
end

-- Returns the reply of `work` for each call, or {'error', text}, so that one failure spares the others.
-- If all fail, returns the error itself, from which the client learns of the server's health.
local function each_apart(calls, work)
  local replies = {}
  local has_any_succeeded = false
  for index, call in ipairs(calls) do
    local has_succeeded, reply = pcall(work, call)
    if has_succeeded then
      has_any_succeeded = true
      replies[index] = reply
    else
      replies[index] = {'error', type(reply) == 'table' and reply.err or reply}
    end
  end
  return has_any_succeeded and replies or redis.error_reply(replies[1][2])
end

