import type { Claim, IdempotencyStore, Operation, RecordId } from '../core/store.js';

/** A request that has claimed its key. */
export interface Running {
  rollsBack: boolean;
  /** Ends it as a crash would: what has not committed is undone. */
  fail: () => Promise<never>;
}

/** The moments at which a check can watch, delay or stop a request. */
export interface Hooks {
  afterClaim?: (id: RecordId) => void;
  beforeStep?: (operation: Operation) => void;
  beforeStepCommit?: (running: Running, step: string) => unknown;
  afterStepCommit?: (running: Running, step: string) => unknown;
  /** Between the handler's end and the commit. */
  beforeCommit?: (running: Running) => unknown;
}

/** Puts hooks on the claims of chosen keys, until it is removed from the store. */
export class ClaimHooks {
  readonly remove: () => void;
  private readonly byKey = new Map<string, Hooks>();

  constructor(store: IdempotencyStore) {
    // eslint-disable-next-line @typescript-eslint/unbound-method -- called on the store, and put back
    const original = store.claim;
    this.remove = () => void (store.claim = original);
    store.claim = async (request) => {
      const result = await original.call(store, request);
      if (result.state !== 'claimed') return result;
      for (const [key, hooks] of this.byKey) {
        // A `key` function or a mutation's field may add to the key.
        if (!request.id?.key.includes(key)) continue;
        attach(hooks, result.claim, !!request.unitOfWork);
        hooks.afterClaim?.(request.id);
        // A later claim is a run() inside the handler.
        this.byKey.delete(key);
      }
      return result;
    };
  }

  async during<T>(key: string, hooks: Hooks, work: () => Promise<T>): Promise<T> {
    this.byKey.set(key, hooks);
    try {
      return await work();
    } finally {
      this.byKey.delete(key);
    }
  }
}

function attach(hooks: Hooks, claim: Claim, rollsBack: boolean): void {
  const running: Running = {
    rollsBack,
    async fail() {
      if (rollsBack) await claim.abandon();
      throw new Error('checkIdempotency() made this request fail on purpose');
    },
  };
  const commit = claim.commit.bind(claim);
  claim.commit = async (record) => {
    await hooks.beforeCommit?.(running);
    return commit(record);
  };

  const { steps } = claim;
  if (!steps) return;
  const [start, finish] = [steps.start.bind(steps), steps.finish.bind(steps)];
  let step: string;
  steps.start = (operation, position, name, refusal) => {
    hooks.beforeStep?.(operation);
    return start(operation, position, (step = name), refusal);
  };
  steps.finish = async (...args) => {
    await hooks.beforeStepCommit?.(running, step);
    await finish(...args);
    await hooks.afterStepCommit?.(running, step);
  };
}
