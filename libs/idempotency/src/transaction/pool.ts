import type { DataSource } from 'typeorm';
import { Activity, deferred, ignore, LATE, within } from '../core/async.js';
import { Lease } from './lease.js';
import type { PgClient } from './pg.js';

type Connection = [PgClient, (closeBecause?: Error) => void];

interface PostgresDriver {
  master: { options: { max: number; connectionTimeoutMillis?: number } };
  obtainMasterConnection(): Promise<Connection>;
}

/** Leases connections of the data source's own pool. */
export class Pool {
  readonly size: number;
  private readonly driver: PostgresDriver;
  private readonly connectTimeoutMs: number;
  private readonly leases = new Activity();
  private freePermits: number;
  private readonly queue = new Set<() => void>();

  constructor(dataSource: DataSource) {
    this.driver = dataSource.driver as unknown as PostgresDriver;
    const { max, connectionTimeoutMillis } = this.driver.master.options;
    this.size = max;
    this.connectTimeoutMs = connectionTimeoutMillis || Infinity;
    this.freePermits = Math.max(1, max - 1);
  }

  /** For a claim. One connection is left to other routes and to what claim holders wait for. */
  async leaseForClaim(patienceMs: number): Promise<Lease> {
    const start = performance.now();
    if (this.freePermits > 0) this.freePermits--;
    else await this.waitForPermit(Math.min(patienceMs, this.connectTimeoutMs));
    try {
      return await this.lease(patienceMs - (performance.now() - start), () => this.returnPermit());
    } catch (error) {
      this.returnPermit();
      throw error;
    }
  }

  async lease(patienceMs: number, onReturn: () => void = ignore): Promise<Lease> {
    const connecting = this.driver.obtainMasterConnection();
    const connection = await within(Math.max(patienceMs, 1), connecting);
    if (connection === LATE) {
      connecting.then(([, release]) => release(), ignore);
      throw noConnection();
    }
    const [client, release] = connection;
    this.leases.begin();
    return new Lease(client, (closeBecause) => {
      release(closeBecause);
      onReturn();
      this.leases.end();
    });
  }

  idle(): Promise<void> {
    return this.leases.idle();
  }

  private async waitForPermit(ms: number): Promise<void> {
    const { promise, resolve } = deferred();
    this.queue.add(resolve);
    // A waiter that is no longer in the queue has been handed a permit, however late.
    if ((await within(ms, promise)) === LATE && this.queue.delete(resolve)) throw noConnection();
  }

  private returnPermit(): void {
    const [next] = this.queue;
    if (!next) return void this.freePermits++;
    this.queue.delete(next);
    next();
  }
}

function noConnection(): Error {
  return new Error('No database connection became free in time');
}
