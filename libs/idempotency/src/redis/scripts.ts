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
const NOW = `
  local time = redis.call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)`;

// These are pasted into the scripts, since Lua would make each function anew on every call.
const HEAD = `redis.call('GETRANGE', KEYS[1], '0', '79')`;
const IS_OWNER = `string.match(${HEAD}, '^claim (%S+) %d+$') == ARGV[1]`;

const holderOf = (value: string): string => `
  local owner, leaseEnd = string.match(${value}, '^claim (%S+) (%d+)$')
  local alive = owner and tonumber(leaseEnd) > now`;

/** In two parts, because `%d` has only 32 bits on some servers and `%f` is slow. */
const digits = (ms: string): string =>
  `string.format('%d%06d', math.floor((${ms}) / 1e6), (${ms}) % 1e6)`;

const CLAIM = `'claim ' .. ARGV[1] .. ' ' .. ${digits('now + ARGV[2]')}`;

// A full Redis refuses SET only as a script's first write, so a PEXPIRE before it lets it through.
// Work that has been let in thus keeps its lease and stores its answer, while new claims are refused.
const overwrite = (value: string, ttlMs: string): string => `
  local value = ${value}
  if redis.pcall('SET', KEYS[1], value, 'PX', ${ttlMs}).err then
    redis.call('PEXPIRE', KEYS[1], ${ttlMs})
    redis.call('SET', KEYS[1], value, 'PX', ${ttlMs})
  end`;

const BODIES: Record<keyof Scripts, string> = {
  claim: `${NOW}
    local value = redis.call('GET', KEYS[1])
    if value then
      ${holderOf('value')}
      if not owner then return value end
      -- ioredis sends a command again if its reply was lost with the connection.
      if owner ~= ARGV[1] and alive then return 'in_flight' end
      if owner ~= ARGV[1] and ARGV[4] ~= '1' then return 'unknown' end
    end
    redis.call('SET', KEYS[1], ${CLAIM}, 'PX', ARGV[3])
    return 'claimed'`,
  lease: `${NOW}
    if not (${IS_OWNER}) then return 0 end
    ${overwrite(CLAIM, 'ARGV[3]')}
    return 1`,
  finish: `${NOW}
    if not (${IS_OWNER}) then
      -- Sent again, the command finds the record that it has stored.
      local stored = string.match(redis.call('GET', KEYS[1]) or '', '^record %d+ (.*)')
      return stored == ARGV[3] and 1 or 0
    end
    ${overwrite(`'record ' .. ${digits('now')} .. ' ' .. ARGV[3]`, 'ARGV[2]')}
    return 1`,
  release: `
    if not (${IS_OWNER}) then return 0 end
    return redis.call('DEL', KEYS[1])`,
  find: `${NOW}${holderOf(HEAD)}
    if owner then return { alive and 'in_flight' or 'unknown' } end
    return { redis.call('GET', KEYS[1]), now + redis.call('PTTL', KEYS[1]) }`,
  forget: `
    if redis.call('TYPE', KEYS[1]).ok ~= 'string' then return 0 end
    ${NOW}${holderOf(HEAD)}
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
    client.defineCommand(command, { numberOfKeys: 1, lua: body });
    const run = (Reflect.get(client, `${command}Buffer`) as Script).bind(client);
    const batched: Script = (...args) => {
      gatherWrites(client);
      return run(...args);
    };
    return [name, batched];
  });
  return Object.fromEntries(scripts) as Scripts;
}
