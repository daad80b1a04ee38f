"""Shares a limit, a calendar quota and a lock with Go, through redis-py.

    python3 share.py take SUBJECT    one unit of the limiter "api", a token bucket of 100 per hour
    python3 share.py quota SUBJECT   one unit of the limiter "reports", a quota of 10 per day in Europe/Berlin
    python3 share.py hold NAME       holds a lock until you press Enter
"""

import os
import secrets
import sys
import threading
import time
from pathlib import Path

import redis
import redis.backoff
import redis.retry

from calendar_quota import CalendarQuota

# The output directory of `scriptctl export`.
SCRIPT_DIRECTORY = Path(os.environ.get("SLUICE_SCRIPTS", Path(__file__).parent / "../../lua"))
LEASE_MS = 3000


def register_script(client, name):
    """Returns a function that calls the script by EVALSHA, and loads it if the server answers NOSCRIPT."""
    return client.register_script((SCRIPT_DIRECTORY / f"{name}.lua").read_bytes())


def escape_text(text, characters="%{}"):
    return "".join(f"%{ord(c):02X}" if c in characters else c for c in text)


def report_decision(reply):
    allowed, remaining, wait_ms, _reset_ms = reply
    print(f"allowed, {remaining} left" if allowed else f"refused, retry in {wait_ms} ms")
    return allowed


def take_token(client, subject):
    token_bucket = register_script(client, "token_bucket")
    key = "sluice:limit:api:tb3600000:" + escape_text(subject)
    return report_decision(token_bucket([key], ["TAKE", 100, 3600000]))


def take_quota(client, subject):
    fixed_window = register_script(client, "fixed_window")
    quota = CalendarQuota(10, "day", "Europe/Berlin")
    return report_decision(quota.take(fixed_window, f"sluice:limit:reports:{quota.unit}:{escape_text(subject)}"))


def hold_lock(client, name):
    mutex = register_script(client, "mutex")
    key, token = "sluice:lock:" + escape_text(name, "%{}:"), secrets.token_hex(16)
    while True:
        # Each call keeps the queue position for another 5 s.
        held, fencing_token, _position, retry_ms = mutex([key], ["ACQUIRE", token, LEASE_MS, "WAIT", 5000])
        if held:
            break
        time.sleep(min(retry_ms, 100) / 1000)
    print(f"held, fencing token {fencing_token}", flush=True)

    work = threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1024), daemon=True)
    work.start()
    while work.is_alive():
        if not mutex([key], ["RENEW", token, LEASE_MS])[0]:
            break
        work.join(LEASE_MS / 3000)
    released, _certain = mutex([key], ["RELEASE", token])
    print("released" if released else "lost")
    return released


def main():
    commands = {"take": take_token, "quota": take_quota, "hold": hold_lock}
    if len(sys.argv) != 3 or sys.argv[1] not in commands:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        # No retries: a TAKE whose reply was lost may have been charged.
        client = redis.Redis.from_url(
            os.environ.get("REDIS_URL", "redis://localhost:6379"),
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
            socket_timeout=2,
        )
        return 0 if commands[sys.argv[1]](client, sys.argv[2]) else 1
    except (redis.RedisError, OSError, ValueError) as error:
        print(f"Redis call failed: {str(error).rstrip('.')}. Check REDIS_URL and SLUICE_SCRIPTS.", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
