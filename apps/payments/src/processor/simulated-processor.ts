import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable, Logger, type OnApplicationShutdown } from '@nestjs/common';
import pg from 'pg';
import { ApiError } from '../api-error.js';
import { Config } from '../config.js';
import { sign, SIGNATURE_HEADER } from '../webhooks/signature.js';
import {
  CANCELED,
  type ChargeRequest,
  type RefundRequest,
  type Verdict,
} from './processor.types.js';

const SLOW_CARD_MS = 1_000;
const TIMEOUT_MS = 5_000;

interface Booking {
  id: string;
  kind: 'charge' | 'decline' | 'refund' | 'void';
  isNew: boolean;
  isSameRequest: boolean;
}

// One statement, so that a caller frozen halfway holds no lock on these books.
const BOOK = `
  WITH booked AS (
    INSERT INTO simulated_processor.operations (key, request, kind, amount, charge_id)
    VALUES ($1, $2, $3, ($2::jsonb ->> 'amount')::integer, ($2::jsonb ->> 'chargeId')::uuid)
    ON CONFLICT (key) DO NOTHING
    RETURNING id, kind, amount, charge_id
  ), refunded AS (
    UPDATE simulated_processor.operations charge SET refunded = charge.refunded + booked.amount
    FROM booked WHERE charge.id = booked.charge_id
  )
  SELECT id, kind, true AS "isNew", true AS "isSameRequest" FROM booked`;

const FIND = `
  SELECT id, kind, false AS "isNew", request = $2 AS "isSameRequest"
  FROM simulated_processor.operations WHERE key = $1`;

/** The money may or may not have moved. Only a retry with the same key can tell. */
class ProcessorUnavailableError extends ApiError {
  constructor(cause?: unknown) {
    super(
      502,
      'processor_unavailable',
      'The card processor did not answer. Send the same request with the same Idempotency-Key.',
    );
    this.cause = cause;
  }
}

/**
 * Stands in for a card processor's API. It has its own connections, so no rollback of ours undoes
 * what it did. Like a real one, it takes its time, acts once for each key, and refuses a key whose
 * request differs.
 */
@Injectable()
export class SimulatedProcessor implements OnApplicationShutdown {
  private readonly logger = new Logger(SimulatedProcessor.name);
  private readonly pool: pg.Pool;

  constructor(private readonly config: Config) {
    this.pool = new pg.Pool({
      connectionString: config.databaseUrl,
      application_name: 'simulated processor',
      max: 5,
      connectionTimeoutMillis: TIMEOUT_MS,
      query_timeout: TIMEOUT_MS,
    });
    this.pool.on('error', (error) => this.logger.warn(`Lost a connection: ${error.message}`));
  }

  async charge(key: string, request: ChargeRequest): Promise<Verdict> {
    const { card, paymentId } = request;
    const booking = await this.book(key, card === 'tok_declined' ? 'decline' : 'charge', request);
    if (booking.isNew) {
      if (card === 'tok_flaky') throw new ProcessorUnavailableError();
      if (card === 'tok_slow') await sleep(SLOW_CARD_MS);
      if (card === 'tok_webhook_first') await this.announceSettlement(booking.id, paymentId);
    }
    return verdictOf(booking);
  }

  async refund(key: string, request: RefundRequest): Promise<Verdict> {
    try {
      return verdictOf(await this.book(key, 'refund', request));
    } catch (error) {
      const { cause } = error as Error;
      if (cause instanceof pg.DatabaseError && cause.constraint === 'refunds_within_charge') {
        return { status: 'declined', id: null };
      }
      throw error;
    }
  }

  /** Tells what a key has done. A key that has done nothing is voided, so a late call cannot use it. */
  async findOrVoid(key: string): Promise<Verdict> {
    return verdictOf(await this.book(key, 'void', { amount: 0 }));
  }

  onApplicationShutdown(): Promise<void> {
    return this.pool.end();
  }

  private async book(key: string, kind: Booking['kind'], request: object): Promise<Booking> {
    await this.travel();
    const [booked] = await this.query(BOOK, [key, request, kind]);
    const booking = booked ?? (await this.query(FIND, [key, request]))[0];
    await this.travel();
    if (booking.isSameRequest || kind === 'void' || booking.kind === 'void') return booking;
    throw new Error(`The processor refused the key ${key}: it was used with other parameters.`);
  }

  /** The way to the processor, or back. */
  private async travel(): Promise<void> {
    if (this.config.processorLatencyMs > 0) await sleep(this.config.processorLatencyMs / 2);
  }

  private async query(sql: string, values: unknown[]): Promise<Booking[]> {
    try {
      return (await this.pool.query<Booking>(sql, values)).rows;
    } catch (error) {
      this.logger.error(String(error));
      throw new ProcessorUnavailableError(error);
    }
  }

  /** Delivers the event to this app, once. A real processor would repeat a delivery that fails. */
  private async announceSettlement(chargeId: string, paymentId?: string): Promise<void> {
    const { origin, webhookSecret } = this.config;
    if (!webhookSecret) return;
    const event = { id: `evt_${chargeId}`, type: 'charge.settled', chargeId, paymentId };
    const body = JSON.stringify(event);
    try {
      const response = await fetch(`${origin}/webhooks/processor`, {
        method: 'POST',
        headers: {
          'Content-Type': 'application/json',
          [SIGNATURE_HEADER]: sign(webhookSecret, body),
        },
        body,
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      if (!response.ok) throw new Error(await response.text());
    } catch (error) {
      this.logger.warn(`Could not deliver ${event.id}: ${String(error)}`);
    }
  }
}

function verdictOf({ id, kind }: Booking): Verdict {
  if (kind === 'void') return CANCELED;
  return { status: kind === 'decline' ? 'declined' : 'succeeded', id };
}
