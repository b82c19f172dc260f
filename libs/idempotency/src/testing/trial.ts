import { randomUUID } from 'node:crypto';
import { inspect } from 'node:util';
import type { Engine } from '../core/engine.js';
import { KEY_HEADER } from '../core/identity.js';
import type { Claim } from '../core/store.js';
import { withCommitHook } from './commit-hook.js';
import type { CheckedRequest, Loopback, Reply } from './loopback.js';

/** A function is called once for each check, with that check's key. */
type PerKey<T> = T | ((key: string) => T | Promise<T>);

export interface Subject {
  /** A request that succeeds. Use a function where each operation needs data of its own. */
  request: PerKey<CheckedRequest>;
  /** Counts what the request must do only once, such as the rows of a table. */
  countEffects: () => number | Promise<number>;
  /** What differs when another client sends the request; usually its `headers`. */
  otherClient?: PerKey<Partial<CheckedRequest>>;
  /** A body that the key must not be reused for. Default: a JSON body with one more member. */
  changedBody?: PerKey<object | string>;
  /** Default: `Idempotency-Key`. */
  keyHeader?: string;
}

/** One operation with a new key, and the effects that it has had so far. */
export class Trial {
  readonly key = randomUUID();
  request!: CheckedRequest;
  private effectsBefore = 0;

  constructor(
    readonly subject: Subject,
    private readonly engine: Engine,
    readonly loopback: Loopback,
  ) {}

  async begin(): Promise<this> {
    this.request = await this.resolve(this.subject.request);
    if (typeof this.request?.path !== 'string' || !this.request.path.startsWith('/')) {
      throw new TypeError('checkIdempotency(): "request" needs a path that begins with "/".');
    }
    this.effectsBefore = await this.effects();
    return this;
  }

  async resolve<T>(value: PerKey<T>): Promise<T> {
    return typeof value === 'function' ? await (value as (key: string) => T)(this.key) : value;
  }

  send(changes: Partial<CheckedRequest> = {}): Promise<Reply> {
    const { keyHeader = KEY_HEADER } = this.subject;
    const layers = [this.request.headers, changes.headers, { [keyHeader]: this.key }];
    const entries = layers.flatMap((layer) => [...new Headers(layer)]);
    return this.loopback.send({
      ...this.request,
      ...changes,
      headers: Object.fromEntries(entries),
    });
  }

  async sendWith(
    beforeCommit: (claim: Claim, rollsBack: boolean) => void | Promise<void>,
  ): Promise<Reply> {
    return withCommitHook(await this.engine.store(), this.key, beforeCommit, () => this.send());
  }

  /** Waits for requests that have lost their client, and for `afterCommit` callbacks. */
  settled(): Promise<void> {
    return this.engine.activity.idle();
  }

  async effects(): Promise<number> {
    await this.settled();
    const count = await this.subject.countEffects();
    if (Number.isFinite(count)) return count - this.effectsBefore;
    throw new TypeError(
      `checkIdempotency(): "countEffects" must give a number, not ${inspect(count, { depth: 0 })}.`,
    );
  }
}
