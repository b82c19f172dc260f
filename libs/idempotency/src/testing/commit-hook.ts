import type { INestApplication } from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { Engine } from '../core/engine.js';
import type { Claim, IdempotencyStore } from '../core/store.js';

/** Not `app.get(Engine)`: where that finds nothing, Nest ends the process. */
export function engineOf(app: INestApplication): Engine {
  if (typeof (app as Partial<INestApplication>)?.getHttpServer !== 'function') {
    throw new TypeError('checkIdempotency() takes the Nest app itself, not its HTTP server.');
  }
  for (const module of app.get(ModulesContainer).values()) {
    const engine = module.providers.get(Engine)?.instance;
    if (engine) return engine as Engine;
  }
  throw new Error('checkIdempotency(): the app does not import IdempotencyModule.forRoot().');
}

/** While `work` runs, calls `hook` between the handler's end and the commit for `key`. */
export async function withCommitHook<T>(
  store: IdempotencyStore,
  key: string,
  hook: (claim: Claim, rollsBack: boolean) => void | Promise<void>,
  work: () => Promise<T>,
): Promise<T> {
  // eslint-disable-next-line @typescript-eslint/unbound-method -- called on the store, and put back
  const original = store.claim;
  store.claim = async (request) => {
    const result = await original.call(store, request);
    // A `key` function may add to the key, and a nested claim is a run() inside the handler.
    if (result.state === 'claimed' && !request.effects?.isNested && request.id?.key.includes(key)) {
      const { claim } = result;
      const commit = claim.commit.bind(claim);
      claim.commit = async (record) => {
        await hook(claim, !!request.effects);
        return commit(record);
      };
    }
    return result;
  };
  try {
    return await work();
  } finally {
    store.claim = original;
  }
}
