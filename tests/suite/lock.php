<?php
// The common convention for a Redis lock. Usage: lock.php PORT acquire|release
[, $port, $action] = $argv;
$redis = new Redis();
$redis->connect('127.0.0.1', (int) $port);

$compareAndDelete = 'return redis.call("GET", KEYS[1]) == ARGV[1] and redis.call("DEL", KEYS[1])';
$done = $action === 'acquire'
    ? $redis->set('lock:room', 'token-of-php', ['nx', 'px' => 60000])
    : $redis->eval($compareAndDelete, ['lock:room', 'token-of-php'], 1);
echo $done ? 'yes' : 'no';
