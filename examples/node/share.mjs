// Shares a limit, a calendar quota and a lock with Go, through node-redis.
import { hash, randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { createClient } from "redis";
import { CalendarQuota } from "./calendar-quota.mjs";

const USAGE = `node share.mjs take SUBJECT    one unit of the limiter "api", a token bucket of 100 per hour
node share.mjs quota SUBJECT   one unit of the limiter "reports", a quota of 10 per day in Europe/Berlin
node share.mjs hold NAME       holds a lock until you press Enter`;

// The output directory of `scriptctl export`.
const SCRIPT_DIRECTORY = process.env.SLUICE_SCRIPTS ?? `${import.meta.dirname}/../../lua`;
const LEASE_MS = 3000;
const TIMEOUT_MS = 2000;

/** Returns a function that calls the script with one key. */
async function registerScript(client, name) {
  const source = await readFile(`${SCRIPT_DIRECTORY}/${name}.lua`, "utf8");
  const sha = hash("sha1", source);
  return async (key, ...args) => {
    const call = { keys: [key], arguments: args.map(String) };
    try {
      return await client.evalSha(sha, call);
    } catch (error) {
      // Only this error proves that the script did not run.
      if (!error.message.startsWith("NOSCRIPT")) throw error;
      await client.scriptLoad(source);
      return client.evalSha(sha, call);
    }
  };
}

const escapeSubject = (subject) => subject.replace(/[%{}]/g, encodeURIComponent);

function reportDecision([allowed, remaining, waitMs]) {
  console.log(allowed ? `allowed, ${remaining} left` : `refused, retry in ${waitMs} ms`);
  return allowed;
}

async function takeToken(client, subject) {
  const tokenBucket = await registerScript(client, "token_bucket");
  const key = "sluice:limit:api:tb3600000:" + escapeSubject(subject);
  return reportDecision(await tokenBucket(key, "TAKE", 100, 3600000));
}

async function takeQuota(client, subject) {
  const fixedWindow = await registerScript(client, "fixed_window");
  const quota = new CalendarQuota(10, "day", "Europe/Berlin");
  return reportDecision(await quota.take(fixedWindow, `sluice:limit:reports:${quota.unit}:${escapeSubject(subject)}`));
}

async function holdLock(client, name) {
  const mutex = await registerScript(client, "mutex");
  const key = "sluice:lock:" + name.replace(/[%{}:]/g, encodeURIComponent);
  const token = randomUUID();
  for (;;) {
    // Each call keeps the queue position for another 5 s.
    const [held, fencingToken, , retryMs] = await mutex(key, "ACQUIRE", token, LEASE_MS, "WAIT", 5000);
    if (held) {
      console.log(`held, fencing token ${fencingToken}`);
      break;
    }
    await sleep(Math.min(retryMs, 100));
  }

  const work = Promise.race([once(process.stdin, "data"), once(process.stdin, "end")]);
  while ((await Promise.race([work, sleep(LEASE_MS / 3, "renew")])) === "renew") {
    const [held] = await mutex(key, "RENEW", token, LEASE_MS);
    if (!held) break;
  }
  const [released] = await mutex(key, "RELEASE", token);
  console.log(released ? "released" : "lost");
  return released;
}

function exitWithError(error) {
  // A failed connection to a host with several addresses is an AggregateError, which has a code and no message.
  console.error(`Redis call failed: ${error.message || error.code}. Check REDIS_URL and SLUICE_SCRIPTS.`);
  process.exit(3);
}

const COMMANDS = { take: takeToken, quota: takeQuota, hold: holdLock };
const [command, argument] = process.argv.slice(2);
if (!argument || !Object.hasOwn(COMMANDS, command)) {
  console.error(USAGE);
  process.exit(2);
}
try {
  const socket = { reconnectStrategy: false, connectTimeout: TIMEOUT_MS, socketTimeout: TIMEOUT_MS };
  const client = await createClient({ url: process.env.REDIS_URL, socket }).on("error", exitWithError).connect();
  process.exit((await COMMANDS[command](client, argument)) ? 0 : 1);
} catch (error) {
  exitWithError(error);
}
