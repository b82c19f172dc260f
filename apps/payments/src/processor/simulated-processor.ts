import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable, Logger, type OnApplicationShutdown } from '@nestjs/common';
import pg from 'pg';
import { Config } from '../config.js';
import { Client } from '../database/client.js';
import { sign, SIGNATURE_HEADER } from '../webhooks/signature.js';
import {
  CANCELED,
  type ChargeRequest,
  ProcessorError,
  type RefundRequest,
  type Verdict,
} from './processor.types.js';

const SLOW_CARD_MS = 1_000;
const TIMEOUT_MS = 5_000;

interface Booking {
  id: string;
  kind: 'charge' | 'decline' | 'refund' | 'void';
  isNew: boolean;
  isSameRequest?: boolean;
  isRunning?: boolean;
}

// One statement, so that a caller frozen halfway holds no lock on these books.
const BOOK = `
  WITH booked AS (
    INSERT INTO simulated_processor.operations (key, request, kind, amount, charge_id, runs_until)
    VALUES ($1, $2, $3, ($2::jsonb ->> 'amount')::integer, ($2::jsonb ->> 'chargeId')::uuid,
      now() + $4 * interval '1 millisecond')
    ON CONFLICT (key) DO NOTHING
    RETURNING id, kind, amount, charge_id
  ), refunded AS (
    UPDATE simulated_processor.operations charge SET refunded = charge.refunded + booked.amount
    FROM booked WHERE charge.id = booked.charge_id
  )
  SELECT id, kind, true AS "isNew" FROM booked`;

const FIND = `
  SELECT id, kind, false AS "isNew", request = $2 AS "isSameRequest",
    runs_until > now() AS "isRunning"
  FROM simulated_processor.operations WHERE key = $1`;

function unavailable(cause?: unknown): ProcessorError {
  const advice = 'Send the same request with the same Idempotency-Key.';
  const message = `The card processor did not answer. ${advice}`;
  return new ProcessorError(502, 'processor_unavailable', message, cause);
}

/**
 * Stands in for a card processor's API. It has its own connections, so no rollback of ours undoes
 * what it did. Like a real one, it takes its time, acts once for each key, and refuses a key whose
 * request differs or whose first call still runs.
 */
@Injectable()
export class SimulatedProcessor implements OnApplicationShutdown {
  private readonly logger = new Logger(SimulatedProcessor.name);
  private readonly pool: pg.Pool;

  constructor(private readonly config: Config) {
    this.pool = new pg.Pool({
      Client,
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
    const kind = card === 'tok_declined' ? 'decline' : 'charge';
    const booking = await this.book(key, kind, request, card === 'tok_slow' ? SLOW_CARD_MS : 0);
    if (booking.isNew) {
      if (card === 'tok_flaky') throw unavailable();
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

  /** A first call runs for `workMs` more once it is booked, whatever becomes of its caller. */
  private async book(
    key: string,
    kind: Booking['kind'],
    request: object,
    workMs = 0,
  ): Promise<Booking> {
    await this.travel();
    const [booked] = await this.query(BOOK, [key, request, kind, workMs]);
    const booking = booked ?? (await this.query(FIND, [key, request]))[0];
    if (booked && workMs > 0) await sleep(workMs);
    await this.travel();
    if (booked || kind === 'void' || booking.kind === 'void') return booking;
    if (!booking.isSameRequest) {
      throw new ProcessorError(400, 'key_reused', `The key ${key} was used with other parameters.`);
    }
    if (!booking.isRunning) return booking;
    throw new ProcessorError(409, 'key_in_use', `The first call with the key ${key} still runs.`);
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
      throw unavailable(error);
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
