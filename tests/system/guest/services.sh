#!/usr/bin/env bash
# Install Limen's package and the shipped units as the manual says, and put the units through their lives.
#
# usage: services.sh PACKAGE EXAMPLES
set -euxo pipefail
trap 'journalctl --no-pager --lines=15 --unit "limen-*"' ERR

# The disk has no compiler, which only `limen cc` needs.
dpkg --force-depends --install "$1"
install -D -m 644 -t /etc/limen "$2"/*.toml
install -m 644 "$2"/*.service /etc/systemd/system/
sed -i 's|^pid .*|pid /run/nginx/nginx.pid;|' /etc/nginx/nginx.conf

property() { systemctl show --value --property "$2" "$1"; }

eventually() {
	for _ in $(seq 300); do
		if "$@"; then return; fi
		sleep 1
	done
	return 1
}

stops_cleanly() {
	systemctl stop "$1"
	[ "$(property "$1" Result)" = success ]
	[ "$(property "$1" ActiveState)" = inactive ]
}

loaded_for_nobody() { setpriv --reuid=nobody --regid=nogroup --clear-groups limen load --list; }

systemctl enable --now limen-load
loaded_for_nobody | grep limen_walk
stops_cleanly limen-load
[[ $(loaded_for_nobody) != *limen_walk* ]]

redis_has() { [ "$(redis-cli get "$1")" = "$2" ]; }
redis_has_saved() { redis-cli info persistence | grep -q '^rdb_changes_since_last_save:0'; }

# The unit is of Type=notify, so Redis answers as soon as this returns.
systemctl enable --now limen-redis
[ "$(redis-cli set early 1)" = OK ]
redis-cli bgsave
eventually redis_has_saved
# Redis saves this one as it stops.
[ "$(redis-cli set late 2)" = OK ]
stops_cleanly limen-redis
systemctl start limen-redis
redis_has early 1
redis_has late 2
systemctl kill --kill-whom=main --signal=KILL limen-redis
eventually redis_has late 2
[ "$(property limen-redis NRestarts)" = 1 ]
stops_cleanly limen-redis

status_of() { curl --silent --output /dev/null --write-out '%{http_code}' "http://127.0.0.1$1"; }
answers() { [ "$(status_of "$1")" = "$2" ]; }

head -c 1M /dev/urandom >/var/www/html/large
mkdir /srv/private
echo secret >/srv/private/file
ln -s /srv/private/file /var/www/html/outside

systemctl enable --now limen-nginx
eventually answers / 200
curl --silent --fail 'http://[::1]/large' | cmp - /var/www/html/large
# To try_files, a file that it cannot reach is a missing one.
answers /outside 404
sed -i 's|^\tlocation / {|\tlocation /new { return 204; }\n&|' /etc/nginx/sites-available/default
systemctl reload limen-nginx
eventually answers /new 204
stops_cleanly limen-nginx
grep -F 'GET /large' /var/log/nginx/access.log

# It was the sandbox that refused the file: Debian's own unit serves it.
sed -i 's|^pid .*|pid /run/nginx.pid;|' /etc/nginx/nginx.conf
systemctl start nginx
answers /outside 200
