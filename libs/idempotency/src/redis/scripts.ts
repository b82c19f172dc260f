import type { RedisClient } from './client.js';

/** Text, on a client with `stringNumbers`. */
export type Integer = number | string;

/** Each script takes the Redis key first, and answers in bytes. */
export interface Scripts {
  /** Resolves to a state's name, or the record. */
  claim(
    key: string,
    owner: string,
    leaseMs: number,
    ttlMs: number,
    takeOver: number,
  ): Promise<Buffer>;
  /** A lease of 0 leaves the outcome unknown. */
  lease(key: string, owner: string, leaseMs: number, ttlMs: number): Promise<Integer>;
  finish(key: string, owner: string, ttlMs: number, record: Buffer | string): Promise<Integer>;
  release(key: string, owner: string): Promise<Integer>;
  /** Resolves to nothing, a state's name, or the record and when it expires. */
  find(key: string): Promise<[value: Buffer | null, expiresAt: Integer]>;
  forget(key: string): Promise<Integer>;
}

// One string for each key, so that every script stays within one cluster slot. Its forms:
//   "claim <owner> <end of lease>"      the lease ends in ms since 1970, on Redis's clock
//   "record <created> <JSON>\n<body>"
const PRELUDE = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function claim(owner, leaseMs) return string.format('claim %s %.0f', owner, now + leaseMs) end
local function holder(value)
  value = value or redis.call('GETRANGE', KEYS[1], 0, 79)
  local owner, leaseEnd = string.match(value, '^claim (%S+) (%d+)$')
  return owner, owner and tonumber(leaseEnd) > now
end
-- A full Redis refuses a script only at its first write, and never refuses PEXPIRE. So work that
-- has been let in can keep its lease and store its answer, while new claims are turned away.
local function overwrite(value, ttlMs)
  redis.call('PEXPIRE', KEYS[1], ttlMs)
  redis.call('SET', KEYS[1], value, 'PX', ttlMs)
end`;

const BODIES: Record<keyof Scripts, string> = {
  claim: `
    local value = redis.call('GET', KEYS[1])
    local owner, alive = holder(value or '')
    if value and not owner then return value end
    -- ioredis sends a command again if its reply was lost with the connection.
    if owner and owner ~= ARGV[1] then
      if alive then return 'in_flight' end
      if ARGV[4] ~= '1' then return 'unknown' end
    end
    redis.call('SET', KEYS[1], claim(ARGV[1], ARGV[2]), 'PX', ARGV[3])
    return 'claimed'`,
  lease: `
    if holder() ~= ARGV[1] then return 0 end
    overwrite(claim(ARGV[1], ARGV[2]), ARGV[3])
    return 1`,
  finish: `
    if holder() ~= ARGV[1] then
      -- Sent again, the command finds the record that it has stored.
      local stored = string.match(redis.call('GET', KEYS[1]) or '', '^record %d+ (.*)')
      return stored == ARGV[3] and 1 or 0
    end
    overwrite(string.format('record %.0f ', now) .. ARGV[3], ARGV[2])
    return 1`,
  release: `
    if holder() ~= ARGV[1] then return 0 end
    return redis.call('DEL', KEYS[1])`,
  find: `
    local owner, alive = holder()
    if owner then return { alive and 'in_flight' or 'unknown' } end
    return { redis.call('GET', KEYS[1]), now + redis.call('PTTL', KEYS[1]) }`,
  forget: `
    if redis.call('TYPE', KEYS[1]).ok ~= 'string' then return 0 end
    local owner, alive = holder()
    if alive or not (owner or redis.call('GETRANGE', KEYS[1], 0, 6) == 'record ') then return 0 end
    return redis.call('DEL', KEYS[1])`,
};

type Script = (...args: unknown[]) => unknown;

/** One write to the socket for each turn of the event loop, where ioredis makes one for each command. */
function gatherWrites({ stream }: RedisClient): void {
  if (!stream || stream.writableCorked) return;
  stream.cork();
  setImmediate(() => stream.uncork());
}

/** ioredis sends a defined command by its hash, and loads it again if Redis has forgotten it. */
export function defineScripts(client: RedisClient): Scripts {
  const scripts = Object.entries(BODIES).map(([name, body]) => {
    const command = `idempotency_${name}`;
    client.defineCommand(command, { numberOfKeys: 1, lua: PRELUDE + body });
    const run = (Reflect.get(client, `${command}Buffer`) as Script).bind(client);
    const batched: Script = (...args) => {
      gatherWrites(client);
      return run(...args);
    };
    return [name, batched];
  });
  return Object.fromEntries(scripts) as Scripts;
}
