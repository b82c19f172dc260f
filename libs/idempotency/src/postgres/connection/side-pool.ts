import { Connection, watchClients } from './connection.js';
import type { Database, PgPool } from './pg.js';
import { allowPreparing } from './prepared.js';

const CONNECT_TIMEOUT_MS = 5_000;

/** One connection beside the app's pool, opened with the settings which that pool has at the time. */
export class SidePool {
  private pool?: PgPool;

  constructor(
    private readonly database: Database,
    private readonly isPooled: boolean,
    private readonly name: string,
  ) {}

  async connect(): Promise<Connection> {
    if (!this.pool?.totalCount) this.pool = this.copyOf(this.database.pool);
    const client = await this.pool.connect();
    // A script that never closes the app must still end.
    client.unref?.();
    if (!this.isPooled) allowPreparing(client);
    return new Connection(client, (closeBecause) => client.release(closeBecause));
  }

  async close(): Promise<void> {
    await this.pool?.end();
  }

  private copyOf(appPool: PgPool): PgPool {
    const { options } = appPool;
    const pool = new (appPool.constructor as new (options: object) => PgPool)({
      // Otherwise a NAT forgets an idle connection.
      keepAlive: true,
      keepAliveInitialDelayMillis: 30_000,
      ...options,
      // pg hides the password from a spread.
      password: options.password,
      connectionTimeoutMillis: options.connectionTimeoutMillis || CONNECT_TIMEOUT_MS,
      max: 1,
      min: 0,
      allowExitOnIdle: true,
      application_name: this.name,
    });
    watchClients(pool);
    pool.on('connect', (client) => appPool.emit('connect', client));
    return pool;
  }
}
