import { Injectable, Logger, type OnApplicationShutdown } from '@nestjs/common';
import pg from 'pg';
import { Config } from '../config.js';
import {
  ProcessorKeyReusedError,
  ProcessorUnavailableError,
  RefundUnfinishedError,
} from './processor.errors.js';

/** `tok_flaky` is charged, but the first answer is lost. */
export const TEST_CARDS = ['tok_approved', 'tok_declined', 'tok_flaky'] as const;

export interface ChargeRequest {
  amount: number;
  currency: string;
  card: (typeof TEST_CARDS)[number];
  reference?: string;
}

export interface RefundRequest {
  amount: number;
  chargeId: string;
}

type Kind = 'charge' | 'decline' | 'refund';

// One statement, so that a caller frozen halfway holds no lock on these books.
const BOOK = `
  WITH booked AS (
    INSERT INTO simulated_processor.operations (key, request, kind, amount, charge_id)
    VALUES ($1, $2, $3, ($2::jsonb ->> 'amount')::integer, ($2::jsonb ->> 'chargeId')::uuid)
    ON CONFLICT (key) DO NOTHING
    RETURNING id, amount, charge_id
  ), refunded AS (
    UPDATE simulated_processor.operations charge SET refunded = charge.refunded + booked.amount
    FROM booked WHERE charge.id = booked.charge_id
  )
  SELECT id FROM booked`;

const FIND_SAME = 'SELECT id FROM simulated_processor.operations WHERE key = $1 AND request = $2';

/**
 * Stands in for a card processor's API. It has its own connections, so no rollback of ours undoes
 * what it did. Like a real one, it acts once for each key, and refuses a key whose request differs.
 */
@Injectable()
export class SimulatedProcessor implements OnApplicationShutdown {
  private readonly logger = new Logger(SimulatedProcessor.name);
  private readonly pool: pg.Pool;

  constructor({ databaseUrl }: Config) {
    this.pool = new pg.Pool({
      connectionString: databaseUrl,
      max: 5,
      connectionTimeoutMillis: 5_000,
      query_timeout: 5_000,
    });
    this.pool.on('error', (error) => this.logger.warn(`Lost a connection: ${error.message}`));
  }

  async charge(key: string, request: ChargeRequest): Promise<{ id: string; approved: boolean }> {
    const approved = request.card !== 'tok_declined';
    const { id, isNew } = await this.book(key, approved ? 'charge' : 'decline', request);
    if (isNew && request.card === 'tok_flaky') throw new ProcessorUnavailableError();
    return { id, approved };
  }

  refund(key: string, request: RefundRequest): Promise<{ id: string }> {
    return this.book(key, 'refund', request);
  }

  onApplicationShutdown(): Promise<void> {
    return this.pool.end();
  }

  private async book(
    key: string,
    kind: Kind,
    request: ChargeRequest | RefundRequest,
  ): Promise<{ id: string; isNew: boolean }> {
    const booked = await this.queryId(BOOK, [key, request, kind]);
    const id = booked ?? (await this.queryId(FIND_SAME, [key, request]));
    if (!id) throw new ProcessorKeyReusedError();
    return { id, isNew: booked !== undefined };
  }

  private async queryId(sql: string, values: unknown[]): Promise<string | undefined> {
    try {
      return (await this.pool.query<{ id: string }>(sql, values)).rows[0]?.id;
    } catch (error) {
      if (error instanceof pg.DatabaseError && error.constraint === 'refunds_within_charge') {
        throw new RefundUnfinishedError();
      }
      this.logger.error(String(error));
      throw new ProcessorUnavailableError();
    }
  }
}
