-- Records when things were last written, where the script that invalidates them cannot.
-- KEYS: the record of writes
-- ARGV: ms that a write is remembered, most members, then the digests of the resources and tags
-- Replies: 1
note_writes(KEYS[1], {unpack(ARGV, 3)}, ARGV[1], ARGV[2])
return 1
