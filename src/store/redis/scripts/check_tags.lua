-- Says whether any of an entry's tags was invalidated since its compute began.
-- KEYS: the tag record
-- ARGV: the record's id and its latest stamp when the compute began, ms that the record must last (0 to
--       write nothing), then the tags
-- Replies: 0 if the entry is invalidated, 1 if it is current, 2 if it is marked stale
local record_id = tonumber(ARGV[1])
local began = tonumber(ARGV[2])
local members = {'id', 'floor'}
for index = 4, #ARGV do
  table.insert(members, ARGV[index])
  table.insert(members, 'stale:' .. ARGV[index])
end
local stamps = scores(KEYS[1], members)
if not (stamps[1] and stamps[2]) or -stamps[1] ~= record_id or -stamps[2] > began then
  return 0
end

local validity = 1
for index = 3, #members, 2 do
  if (stamps[index] or 0) > began then
    return 0
  elseif (stamps[index + 1] or 0) > began then
    validity = 2
  end
end
if ARGV[3] ~= '0' then
  keep_at_least(KEYS[1], ARGV[3])
end
return validity
