-- Returns the namespace's generation, starts one if there is none, and makes it last.
-- KEYS: the generation
-- ARGV: a first generation, ms that the record must last
-- Replies: the generation
return keep_generation(KEYS[1], read('GET', KEYS[1]), ARGV[1], ARGV[2])
