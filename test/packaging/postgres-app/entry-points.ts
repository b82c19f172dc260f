import * as root from 'nestjs-idempotency-keys';
import * as client from 'nestjs-idempotency-keys/client';
import * as redis from 'nestjs-idempotency-keys/redis';
import * as testing from 'nestjs-idempotency-keys/testing';

// Types that fail to resolve become `any` under skipLibCheck. Then these lines stop the compiler.
export function misuse() {
  // @ts-expect-error: a number is wanted
  root.Idempotent({ ttlMs: 'a day' });
  // @ts-expect-error: the context is Nest's
  root.Idempotent({ key: (context) => context.noSuchMethod() });
  // @ts-expect-error: a client is wanted
  new redis.RedisStore('redis://127.0.0.1');
  // @ts-expect-error: an address is wanted
  new testing.MemoryStore().find(1);
  // @ts-expect-error: no such export
  client.noSuchExport();
}

const namesIn = (entryPoint: object) => Object.keys(entryPoint).sort();
console.log(JSON.stringify([root, client, redis, testing].map(namesIn)));
