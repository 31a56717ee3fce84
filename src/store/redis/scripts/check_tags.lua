-- Says, for each entry, whether none of its tags was invalidated since its compute began.
-- KEYS: the tag record
-- ARGV: for each entry: the record's id and latest stamp when the compute began, ms that the record
--       must last (0 to write nothing), the number of tags, the tags
-- Replies: for each entry, 0 if it is invalidated, 1 if it is current, 2 if it is marked stale
local entries = {}
local members = {'id', 'floor'}
local next_arg = cursor(ARGV)
while next_arg.has_more() do
  local entry = next_arg.fields('record', 'began', 'millis', 'tags')
  entry.first = #members + 1
  for _ = 1, entry.tags do
    local tag = next_arg.one()
    table.insert(members, tag)
    table.insert(members, 'stale:' .. tag)
  end
  entry.last = #members
  table.insert(entries, entry)
end
local stamps = scores(KEYS[1], members)

local function validity_of(entry)
  local began = tonumber(entry.began)
  if not (stamps[1] and stamps[2]) or -stamps[1] ~= tonumber(entry.record) or -stamps[2] > began then
    return 0
  end
  local validity = 1
  for index = entry.first, entry.last, 2 do
    if (stamps[index] or 0) > began then
      return 0
    elseif (stamps[index + 1] or 0) > began then
      validity = 2
    end
  end
  return validity
end

local replies = {}
local longest = 0
for index, entry in ipairs(entries) do
  replies[index] = validity_of(entry)
  if replies[index] > 0 then
    longest = math.max(longest, tonumber(entry.millis))
  end
end
if longest > 0 then
  keep_at_least(KEYS[1], digits(longest))
end
return replies
