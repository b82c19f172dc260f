import { ignore } from '../../core/async.js';
import { leaveScopes } from '../../core/scope.js';
import { Connection } from '../connection/connection.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import type { ServerInfo } from '../connection/server-info.js';
import type { SidePool } from '../connection/side-pool.js';
import { sqlState } from '../errors.js';
import { newToken } from '../tables/lock-id.js';
import {
  endSession,
  SERVER_TIMEOUT_MARGIN_MS,
  SILENCE_MS,
  unlockAllBut,
} from './lock-statements.js';

/** Well under the shortest idle timeout that we set. A gap can last two beats. */
const HEARTBEAT_MS = 300;

/** How often an idle instance tries to get its connection back. */
const REOPEN_MS = 1_000;

export interface LockOwner {
  /** Every lock that the connection held under `token` is gone, or soon will be. */
  onLost(token: string): void;
  onHeartbeat(): void;
  /** The locks to keep after an error. */
  heldLocks(): string[];
}

/**
 * The connection that holds an instance's session locks. While it holds any it stays in a chain of
 * transactions, which keeps a pooler's server connection but no snapshot and no table lock. It stays
 * open when idle, since the server may have no room for it later.
 */
export class LockConnection {
  /** Set while the chain lasts. */
  token?: string;
  private connection?: Connection;
  private opening?: Promise<Connection>;
  /** Of a session that we have lost, and that the server may still keep with its locks. */
  private lostToken?: string;
  private heartbeat?: NodeJS.Timeout;
  private reopening?: NodeJS.Timeout;
  private wasUsed = false;
  private wasLent = false;
  private isClosed = false;

  constructor(
    private readonly pool: SidePool,
    private readonly server: ServerInfo,
    private readonly owner: LockOwner,
  ) {}

  /** Goes on trying in the background if it fails. */
  open(): Promise<Connection> {
    clearTimeout(this.reopening);
    return (this.opening ??= this.connect().catch((error: unknown) => {
      this.reopenLater();
      throw error;
    }));
  }

  /**
   * Runs the statements. Unless `keepsLocks`, it then frees every lock and ends the chain. If one of
   * them fails, the chain and the earlier locks stay.
   */
  async send(statements: Statement[], keepsLocks: boolean, timeoutMs: number): Promise<Reply[]> {
    const connection = this.connection ?? (await this.open());
    if (connection.lost) throw connection.lost;
    const opening = this.beginChain();
    const idleMs = Math.min(timeoutMs + SERVER_TIMEOUT_MARGIN_MS, this.server.idleTimeoutMs);
    const chain: Statement[] = [
      ['COMMIT AND CHAIN'],
      [`SET LOCAL idle_in_transaction_session_timeout = ${idleMs}`],
    ];
    const closing: Statement[] = keepsLocks
      ? chain
      : [['SELECT pg_advisory_unlock_all()::text'], ['COMMIT']];
    const replies: Reply[] = [];
    try {
      await connection.sendWithin(SILENCE_MS, [...opening, ...statements, ...closing], replies);
    } catch (error) {
      const index = replies.length - opening.length;
      const isContained = sqlState(error) && index >= 0 && index < statements.length;
      if (isContained && !connection.closeBecause) {
        const kept = unlockAllBut([this.token!, ...this.owner.heldLocks()]);
        await connection
          .sendWithin(SILENCE_MS, [['ROLLBACK AND CHAIN'], kept, ...chain])
          .catch(() => connection.destroy(error as Error));
      } else connection.destroy(error as Error);
      throw error;
    }
    this.wasUsed = true;
    if (!keepsLocks) this.endChain();
    return replies.slice(opening.length, -closing.length);
  }

  /** For one request's transaction. Nothing may be sent until `onReturn` is called. */
  lend(onReturn: () => void): Connection | undefined {
    const own = this.connection;
    if (!own || !this.token) return undefined;
    this.wasLent = true;
    const loan = new Connection(own.client, (closeBecause) => {
      if (closeBecause) own.destroy(closeBecause);
      onReturn();
    });
    loan.lentUnder = this.token;
    loan.hasBegun = true;
    return loan;
  }

  /** Only the next batch opens another, since one opened now may reach the same wrong server. */
  drop(reason: Error): void {
    this.connection?.destroy(reason);
    clearTimeout(this.reopening);
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.opening?.catch(ignore);
    this.drop(new Error('The app is shutting down'));
    await this.pool.close();
  }

  private beginChain(): Statement[] {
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

  private endChain(): void {
    clearInterval(this.heartbeat);
    this.token = undefined;
  }

  private async connect(): Promise<Connection> {
    const connection = await this.pool.connect();
    // Without the right to end it, that session keeps its keys until its idle timeout.
    if (this.lostToken)
      await connection.sendWithin(SILENCE_MS, [endSession(this.lostToken)]).catch(ignore);
    if (connection.lost) throw connection.lost;
    this.lostToken = undefined;
    connection.onLost = () => {
      const token = (this.lostToken = this.token);
      this.endChain();
      this.reopenLater();
      if (token) this.owner.onLost(token);
    };
    return (this.connection = connection);
  }

  private reopenLater(): void {
    this.connection = this.opening = undefined;
    const reopen = (): void => void (this.isClosed || this.open().catch(ignore));
    this.reopening = leaveScopes(() => setTimeout(reopen, REOPEN_MS).unref());
  }
}
