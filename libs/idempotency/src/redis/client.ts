import type { Writable } from 'node:stream';
import { LATE, within } from '../core/async.js';

/** What is needed of a connection to one server. */
export interface RedisNode {
  info(section: string): Promise<string>;
  scan(
    cursor: string,
    match: 'MATCH',
    pattern: string,
    count: 'COUNT',
    size: number,
  ): Promise<[cursor: string, keys: string[]]>;
}

/** What is needed of an ioredis `Redis` or `Cluster`. */
export interface RedisClient extends RedisNode {
  readonly status: string;
  readonly options: { keyPrefix?: string };
  defineCommand(name: string, definition: { numberOfKeys: number; lua: string }): void;
  ping(): Promise<unknown>;
  duplicate(): RedisClient;
  disconnect(): void;
  on(event: 'error', listener: () => void): unknown;
  /** The socket. A cluster has none. */
  readonly stream?: Pick<Writable, 'cork' | 'uncork' | 'writableCorked'>;
  /** A cluster's servers. */
  nodes?(role: 'master'): RedisNode[];
  /** For each slot of a cluster, the addresses that serve it, the master's first. */
  readonly slots?: string[][];
}

/** ioredis queues commands while it reconnects; nobody is kept waiting longer than this. */
export const REPLY_TIMEOUT_MS = 5_000;

export function inTime<T>(reply: Promise<T>, timeoutMs = REPLY_TIMEOUT_MS): Promise<T> {
  return within(Math.max(timeoutMs, 0), reply).then(unlessLate);
}

function unlessLate<T>(result: T | typeof LATE): T {
  if (result === LATE) throw new Error('Redis did not answer in time');
  return result;
}

/** The servers that take writes. A cluster knows them only once it has connected. */
export async function mastersOf(client: RedisClient): Promise<RedisNode[]> {
  if (!client.nodes) return [client];
  if (client.status !== 'ready') await inTime(client.ping());
  return client.nodes('master');
}

/** Yields the keys that begin with `start`, a batch at a time, named as commands take them. */
export async function* keysFrom(client: RedisClient, start: string): AsyncGenerator<string[]> {
  const masters = await mastersOf(client);
  // ioredis drops a server that it cannot reach from its list, and its keys would be passed over.
  if (masters.length < new Set(client.slots?.map(([master]) => master)).size) {
    throw new Error('A master of the Redis cluster is not connected');
  }
  // ioredis puts its own prefix before keys, but neither adds it to patterns nor strips it.
  const { keyPrefix = '' } = client.options;
  const pattern = `${(keyPrefix + start).replace(/[\\*?[\]]/g, '\\$&')}*`;
  for (const master of masters) {
    let cursor = '0';
    do {
      const [next, keys] = await inTime(master.scan(cursor, 'MATCH', pattern, 'COUNT', 1_000));
      yield keys.map((key) => key.slice(keyPrefix.length));
      cursor = next;
    } while (cursor !== '0');
  }
}
