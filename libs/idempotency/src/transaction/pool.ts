import type { DataSource } from 'typeorm';
import { Activity, ignore, LATE, within } from '../core/async.js';
import { Lease } from './lease.js';
import type { PgClient } from './pg.js';

type Connection = [PgClient, (closeBecause?: Error) => void];

interface PostgresDriver {
  master: { options: { max: number; connectionTimeoutMillis?: number }; waitingCount: number };
  obtainMasterConnection(): Promise<Connection>;
}

/** Leases connections of the data source's own pool. */
export class Pool {
  readonly size: number;
  private readonly driver: PostgresDriver;
  private readonly connectTimeoutMs: number;
  private readonly leases = new Activity();
  private freePermits: number;
  private readonly queue = new Set<(passedOn?: Lease) => void>();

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
    else {
      const passedOn = await this.waitForPermit(Math.min(patienceMs, this.connectTimeoutMs));
      if (passedOn) return passedOn;
    }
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

  /**
   * Ends a claim's transaction that has nothing to keep. If another claim is waiting and no other
   * route is, it gets the connection and sends the `ROLLBACK` along, which saves a round trip.
   */
  passOn(lease: Lease): void {
    const [next] = this.queue;
    if (!next || lease.lost || this.driver.master.waitingCount > 0) return void lease.rollBack();
    this.queue.delete(next);
    lease.owesRollback = true;
    next(lease);
  }

  idle(): Promise<void> {
    return this.leases.idle();
  }

  private waitForPermit(ms: number): Promise<Lease | undefined> {
    return new Promise((resolve, reject) => {
      const timer = setTimeout(() => {
        this.queue.delete(waiter);
        reject(noConnection());
      }, ms);
      const waiter = (passedOn?: Lease): void => {
        clearTimeout(timer);
        resolve(passedOn);
      };
      this.queue.add(waiter);
    });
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
