import { randomUUID } from 'node:crypto';
import { inspect } from 'node:util';
import type { Engine } from '../core/engine.js';
import { messageOf } from '../core/exception.js';
import { KEY_HEADER } from '../core/identity.js';
import type { RecordId } from '../core/store.js';
import { resume } from '../core/take-over.js';
import type { ClaimHooks, Hooks } from './claim-hooks.js';
import type { CheckedRequest, Loopback, Reply } from './loopback.js';
import { asMutationReply, isMutation } from './mutation.js';

/** A function is called once for each new key, with that key. */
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
  /** A request to another route that shares a queue or a limiter with this one. It must succeed. */
  alongside?: PerKey<CheckedRequest>;
  race?: Race;
  /** How long a commit waits for the requests with other keys to catch up. Default: 500. */
  commitDelayMs?: number;
}

/** Requests with different keys that compete for one thing, such as a balance. */
export interface Race {
  /** Default: the request of the other checks. */
  request?: PerKey<CheckedRequest>;
  /** Whether the data is still right. It must hold before the race too. */
  invariant: (race: { successes: number }) => boolean | Promise<boolean>;
}

/** What all the trials of one app share. */
interface Rig {
  engine: Engine;
  loopback: Loopback;
  hooks: ClaimHooks;
}

/** One operation with a new key, and the effects that it has had so far. */
export class Trial {
  readonly key = randomUUID();
  request!: CheckedRequest;
  private effectsBefore = 0;

  constructor(
    readonly subject: Subject,
    private readonly rig: Rig,
  ) {}

  async begin(request = this.subject.request): Promise<this> {
    this.request = await this.resolve(request);
    if (typeof this.request?.path !== 'string' || !this.request.path.startsWith('/')) {
      throw new TypeError('checkIdempotency(): "request" needs a path that begins with "/".');
    }
    this.effectsBefore = await this.effects();
    return this;
  }

  another(request?: PerKey<CheckedRequest>): Promise<Trial> {
    return new Trial(this.subject, this.rig).begin(request);
  }

  async resolve<T>(value: PerKey<T>): Promise<T> {
    return typeof value === 'function' ? await (value as (key: string) => T)(this.key) : value;
  }

  async send(changes: Partial<CheckedRequest> = {}): Promise<Reply> {
    const { keyHeader = KEY_HEADER } = this.subject;
    const layers = [this.request.headers, changes.headers, { [keyHeader]: this.key }];
    const entries = layers.flatMap((layer) => [...new Headers(layer)]);
    const reply = await this.rig.loopback.send({
      ...this.request,
      ...changes,
      headers: Object.fromEntries(entries),
    });
    return isMutation(this.request) ? asMutationReply(reply) : reply;
  }

  sendWith(hooks: Hooks): Promise<Reply> {
    return this.rig.hooks.during(this.key, hooks, () => this.send());
  }

  /** Resolves to why the operation stays unfinished, if it does. */
  async resume(id: RecordId): Promise<string | undefined> {
    const result = await resume(this.rig.engine, id);
    return result && !result.stored ? messageOf(result.error) : undefined;
  }

  hangUp(): void {
    this.rig.loopback.hangUp();
  }

  /** Waits for requests that have lost their client, and for `afterCommit` callbacks. */
  settled(): Promise<void> {
    return this.rig.engine.activity.idle();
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
