import { createHash } from 'node:crypto';

/** What is needed of an ioredis `Redis` or `Cluster`. */
export interface RedisClient {
  readonly status: string;
  callBuffer(command: string, ...args: (string | Buffer | number)[]): Promise<unknown>;
}

export type Script = (
  client: RedisClient,
  key: string,
  ...args: (string | Buffer | number)[]
) => Promise<unknown>;

// One string for each key, so that every script stays within one cluster slot. Its forms:
//   "claim <owner> <end of lease>"      the lease ends in ms since 1970, on Redis's clock
//   "record <created> <JSON>\n<body>"
const PRELUDE = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function claim(owner, leaseMs) return string.format('claim %s %.0f', owner, now + leaseMs) end
local function holder()
  local owner, leaseEnd = string.match(redis.call('GETRANGE', KEYS[1], 0, 79), '^claim (%S+) (%d+)$')
  return owner, owner and tonumber(leaseEnd) > now
end`;

function script(body: string): Script {
  const source = `${PRELUDE}\n${body}`;
  const sha = createHash('sha1').update(source).digest('hex');
  return (client, key, ...args) =>
    client.callBuffer('evalsha', sha, 1, key, ...args).catch((error: Error) => {
      if (!error.message.startsWith('NOSCRIPT')) throw error;
      return client.callBuffer('eval', source, 1, key, ...args);
    });
}

/** Arguments: owner, lease, expiry, "1" to take over. Returns a state's name, or the record. */
export const claimScript = script(`
local mine = claim(ARGV[1], ARGV[2])
if redis.call('SET', KEYS[1], mine, 'NX', 'PX', ARGV[3]) then return 'claimed' end
local owner, alive = holder()
if not owner then return redis.call('GET', KEYS[1]) end
-- ioredis sends a command again if its reply was lost with the connection.
if owner ~= ARGV[1] then
  if alive then return 'in_flight' end
  if ARGV[4] ~= '1' then return 'unknown' end
end
redis.call('SET', KEYS[1], mine, 'PX', ARGV[3])
return 'claimed'`);

/** Arguments: owner, lease, expiry. A lease of 0 leaves the outcome unknown. */
export const leaseScript = script(`
if holder() ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], claim(ARGV[1], ARGV[2]), 'PX', ARGV[3])
return 1`);

/** Arguments: owner, expiry, JSON and body. */
export const finishScript = script(`
if holder() ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], string.format('record %.0f ', now) .. ARGV[3], 'PX', ARGV[2])
return 1`);

/** Arguments: owner. */
export const releaseScript = script(`
if holder() ~= ARGV[1] then return 0 end
return redis.call('DEL', KEYS[1])`);

/** Returns nothing, a state's name, or the record and when it expires. */
export const findScript = script(`
local owner, alive = holder()
if owner then return { alive and 'in_flight' or 'unknown' } end
return { redis.call('GET', KEYS[1]), now + redis.call('PTTL', KEYS[1]) }`);

export const forgetScript = script(`
local _, alive = holder()
if alive then return 0 end
return redis.call('DEL', KEYS[1])`);
