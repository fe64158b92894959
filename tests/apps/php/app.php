<?php

// PHP's own sessions, which php-redis keeps. It is the router of PHP's built-in server.

declare(strict_types=1);

session_start();
$page = parse_url($_SERVER['REQUEST_URI'], PHP_URL_PATH);

if ($page === '/login' || $page === '/switch') {
    session_regenerate_id();
    $_SESSION = ['user' => (string) $_GET['user']];
}
if (isset($_GET['held'])) {
    // The new id goes out now, and its entry is written when the script ends.
    flush();
    $redis = new Redis();
    $redis->connect('127.0.0.1', (int) parse_url((string) ini_get('session.save_path'), PHP_URL_PORT));
    $redis->blPop('release', 60);
}
echo 'user=', $_SESSION['user'] ?? '';
