import { ignore, LATE, within } from '../../core/async.js';
import { sqlState } from '../errors.js';
import { Connection, ROLLBACK_TIMEOUT_MS } from '../connection/connection.js';
import { newToken } from '../tables/lock-id.js';
import { SERVER_TIMEOUT_MARGIN_MS, unlockAllBut } from './lock-statements.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import type { PgPool } from '../connection/pg.js';
import { allowPreparing } from '../connection/prepared.js';
import type { ServerInfo } from '../connection/server-info.js';

/** Well under the shortest idle timeout that we set. A gap can last two beats. */
const HEARTBEAT_MS = 300;

const SPARE_TIMEOUT_MS = 5_000;

export interface LockOwner {
  /** Every lock that the connection held under `token` is gone, or soon will be. */
  onLost(token: string): void;
  onHeartbeat(): void;
  /** The locks to keep after an error. */
  heldLocks(): string[];
}

/** A statement of the batch failed. Nothing of the batch was committed, and earlier locks stay. */
export class BatchError extends Error {
  constructor(
    readonly index: number,
    override readonly cause: unknown,
  ) {
    super('A statement on the lock connection failed');
  }
}

/**
 * The connection that holds an instance's session locks. While it holds any it stays in a chain of
 * transactions, which keeps a pooler's server connection but no snapshot and no table lock.
 */
export class LockConnection {
  /** Set while the chain lasts. */
  token?: string;
  private readonly pool: PgPool;
  private connection?: Connection;
  private heartbeat?: NodeJS.Timeout;
  private wasUsed = false;
  private wasLent = false;

  constructor(
    appPool: PgPool,
    private readonly server: ServerInfo,
    private readonly owner: LockOwner,
  ) {
    const { options } = appPool;
    this.pool = new (appPool.constructor as new (options: object) => PgPool)({
      ...options,
      // pg hides the password from a spread.
      password: options.password,
      // The second is the spare.
      max: 2,
      min: 0,
      allowExitOnIdle: true,
      application_name: 'idempotency locks',
    });
    this.pool.on('error', ignore);
    this.pool.on('connect', (client) => appPool.emit('connect', client));
  }

  /** Commits the statements. Unless `keepsLocks`, that frees every lock and ends the chain. */
  async send(statements: Statement[], keepsLocks: boolean, timeoutMs: number): Promise<Reply[]> {
    const replyTimeoutMs = timeoutMs + SERVER_TIMEOUT_MARGIN_MS;
    const connection = (this.connection ??= await this.open(replyTimeoutMs));
    const opening = this.opening();
    const idleMs = Math.min(replyTimeoutMs, this.server.idleTimeoutMs);
    const chain: Statement[] = [
      ['COMMIT AND CHAIN'],
      [`SET LOCAL idle_in_transaction_session_timeout = ${idleMs}`],
    ];
    const closing: Statement[] = keepsLocks
      ? chain
      : [['SELECT pg_advisory_unlock_all()::text'], ['COMMIT']];
    const replies: Reply[] = [];
    try {
      await connection.sendWithin(replyTimeoutMs, [...opening, ...statements, ...closing], replies);
    } catch (error) {
      const index = replies.length - opening.length;
      const isContained = sqlState(error) && index >= 0 && index < statements.length;
      if (!isContained || connection.closeBecause) return this.lose(error as Error, connection);
      const kept = unlockAllBut([this.token!, ...this.owner.heldLocks()]);
      await connection
        .sendWithin(ROLLBACK_TIMEOUT_MS, [['ROLLBACK AND CHAIN'], kept, ...chain])
        .catch(() => this.lose(error as Error, connection));
      throw new BatchError(index, error);
    }
    this.wasUsed = true;
    if (!keepsLocks) {
      this.forget();
      connection.release();
    }
    return replies.slice(opening.length, -closing.length);
  }

  /** For one request's transaction. Nothing may be sent until `onReturn` is called. */
  lend(onReturn: () => void): Connection | undefined {
    const own = this.connection;
    if (!own) return undefined;
    this.wasLent = true;
    const loan = new Connection(own.client, (closeBecause) => {
      if (closeBecause) own.destroy(closeBecause);
      onReturn();
    });
    loan.lentUnder = this.token;
    loan.hasBegun = true;
    return loan;
  }

  /** Without a pooler, a starved request can have a second connection, and holds up no claim. */
  spare(): Promise<Connection> {
    return this.connect(SPARE_TIMEOUT_MS);
  }

  drop(reason: Error): void {
    this.connection?.destroy(reason);
  }

  close(): Promise<void> {
    this.drop(new Error('The app is shutting down'));
    return this.pool.end();
  }

  private opening(): Statement[] {
    const { wasLent } = this;
    this.wasLent = false;
    // A chained transaction inherits the borrower's modes.
    if (wasLent && this.token)
      return [['SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE']];
    if (this.token) return [];
    this.token = newToken();
    const beat = (): void => {
      if (!this.wasUsed) this.owner.onHeartbeat();
      this.wasUsed = false;
    };
    this.heartbeat = setInterval(
      beat,
      Math.min(HEARTBEAT_MS, this.server.idleTimeoutMs / 5),
    ).unref();
    return [
      ['BEGIN ISOLATION LEVEL READ COMMITTED'],
      ['SELECT pg_advisory_lock($1)::text', this.token],
    ];
  }

  private async connect(replyTimeoutMs: number): Promise<Connection> {
    const connecting = this.pool.connect();
    const client = await within(replyTimeoutMs, connecting);
    if (client === LATE) {
      connecting.then((late) => late.release(), ignore);
      throw new Error('The database accepted no connection in time');
    }
    if (!this.server.isPooled) allowPreparing(client);
    return new Connection(client, (closeBecause) => client.release(closeBecause));
  }

  private async open(replyTimeoutMs: number): Promise<Connection> {
    const connection = await this.connect(replyTimeoutMs);
    connection.onLost = () => {
      const { token } = this;
      this.forget();
      if (token) this.owner.onLost(token);
    };
    return connection;
  }

  private lose(error: Error, connection: Connection): never {
    connection.destroy(error);
    throw error;
  }

  private forget(): void {
    clearInterval(this.heartbeat);
    this.connection = this.token = undefined;
  }
}
