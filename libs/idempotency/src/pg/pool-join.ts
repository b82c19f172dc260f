import { leaveScopes } from '../core/scope.js';
import type { Database, PgClient, PgPool, Requests } from '../postgres/session.js';
import { type Callback, parseCall, settle } from './query-call.js';
import { RequestClient } from './request-client.js';

/** pg-pool, with the two private members in use here. */
export interface AppPool extends PgPool {
  Client: { prototype: object };
  connect(callback?: Callback): ReturnType<PgPool['connect']>;
  query(...args: unknown[]): unknown;
  _clients: PgClient[];
  _pulseQueue(): void;
}

/** Makes everything that reaches one pool from inside a request use that request's transaction. */
export class PoolJoin {
  /** What the store uses. It is handed the pool's real clients. */
  readonly database: Database;
  private readonly leased = new WeakSet<PgClient>();
  private readonly connect: AppPool['connect'];

  constructor(private readonly pool: AppPool) {
    // A socket keeps the async context that opened it, and a waiter is served in that of a release.
    // Either would run one caller's callbacks in another's request.
    const [connect, pulse] = [pool.connect.bind(pool), pool._pulseQueue.bind(pool)];
    this.connect = (callback) => leaveScopes(() => connect(callback));
    pool._pulseQueue = () => leaveScopes(pulse);

    this.database = {
      pool,
      connect: async () => {
        const client = await this.connect();
        this.leased.add(client);
        return [
          client,
          (closeBecause) => (this.leased.delete(client), client.release(closeBecause)),
        ];
      },
    };
  }

  join(requests: Requests): void {
    const { pool, connect } = this;
    const query = pool.query.bind(pool);
    const onPool = (...args: unknown[]): Promise<unknown> => query(...args) as Promise<unknown>;

    pool.query = (...args) => {
      if (!requests.current) return query(...args);
      const call = parseCall(requests, args);
      return settle(requests.createSession().join(onPool)(call.query, call.values), call.callback);
    };

    pool.connect = (callback) => {
      if (!requests.current) return connect(callback);
      const client = new RequestClient(requests, pool.Client.prototype, connect);
      if (!callback) return Promise.resolve(client);
      return queueMicrotask(() => callback(undefined, client, client.release)) as never;
    };

    const guarded = new WeakSet<PgClient>();
    const guard = (client: PgClient): void => {
      if (guarded.has(client)) return;
      guarded.add(client);
      this.refuseInRequests(client, requests);
    };
    pool.on('acquire', guard);
    for (const client of pool._clients) guard(client);
  }

  /** The app may have begun a transaction or chosen a tenant on it, so its statements cannot move. */
  private refuseInRequests(client: PgClient, requests: Requests): void {
    const query = client.query.bind(client);
    client.query = (...args) => {
      if (this.leased.has(client) || !requests.current) return query(...args);
      const error = new Error(
        "A client that was checked out before the request cannot join the request's transaction. " +
          'Call pool.connect() in the handler or an interceptor.',
      );
      const { callback } = parseCall(requests, args);
      return settle(Promise.reject(requests.markRollbackOnly(error)), callback) as Promise<never>;
    };
  }
}
