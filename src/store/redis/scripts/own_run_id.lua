-- Tells the run id of one node of a cluster.
-- KEYS: any key of that node
-- Replies: the run id, or nil
return run_id()
