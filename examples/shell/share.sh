#!/usr/bin/env bash
# Shares a limit and a lock with Go, through redis-cli alone. (scriptctl does both in one line.)
set -euo pipefail

USAGE='share.sh take SUBJECT    one unit of the limiter "api", a token bucket of 100 per hour
share.sh hold NAME       holds a lock until you press Enter'

# The output directory of `scriptctl export`.
SCRIPT_DIRECTORY=${SLUICE_SCRIPTS:-$(dirname "$0")/../../lua}
LEASE_MS=3000

call_redis() { redis-cli --no-auth-warning -u "${REDIS_URL:-redis://localhost:6379}" "$@"; }

# call_script SCRIPT KEY ARGUMENT... stores the reply in the array `reply`.
call_script() {
  local file=$SCRIPT_DIRECTORY/$1.lua sha output
  sha=$({ sha1sum || shasum; } <"$file" 2>/dev/null)
  output=$(call_redis EVALSHA "${sha%% *}" 1 "${@:2}") || exit 3
  if [[ $output == NOSCRIPT* ]]; then
    output=$(call_redis EVALSHA "$(call_redis -x SCRIPT LOAD <"$file")" 1 "${@:2}") || exit 3
  fi
  [[ $output == [01]* ]] || { echo "$output" >&2 && exit 3; }
  read -r -a reply <<<"${output//$'\n'/ }"
}

escape_text() { printf %s "$1" | sed 's/%/%25/g; s/{/%7B/g; s/}/%7D/g'; }

take_token() {
  call_script token_bucket "sluice:limit:api:tb3600000:$(escape_text "$1")" TAKE 100 3600000
  [ "${reply[0]}" = 1 ] || { echo "refused, retry in ${reply[2]} ms" && return 1; }
  echo "allowed, ${reply[1]} left"
}

hold_lock() {
  local key token reader_pid
  key=sluice:lock:$(escape_text "$1" | sed 's/:/%3A/g')
  token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
  # Each call keeps the queue position for another 5 s.
  while call_script mutex "$key" ACQUIRE "$token" $LEASE_MS WAIT 5000 && [ "${reply[0]}" = 0 ]; do
    sleep 0.1
  done
  echo "held, fencing token ${reply[1]}"

  head -n 1 <&0 >/dev/null &
  reader_pid=$!
  while kill -0 $reader_pid 2>/dev/null && [ "${reply[0]}" = 1 ]; do
    sleep 1
    call_script mutex "$key" RENEW "$token" $LEASE_MS
  done
  kill $reader_pid 2>/dev/null || true
  call_script mutex "$key" RELEASE "$token"
  [ "${reply[0]}" = 1 ] || { echo lost && return 1; }
  echo released
}

case "$#:${1:-}" in
2:take) take_token "$2" ;;
2:hold) hold_lock "$2" ;;
*) echo "$USAGE" >&2 && exit 2 ;;
esac
