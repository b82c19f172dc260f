import {
  CreateIdempotencyKeys1798675200000,
  CreateIdempotencySteps1798761600000,
  IndexIdempotencySteps1798848000000,
} from 'nestjs-idempotency-keys';
import { DataSource, type DataSourceOptions } from 'typeorm';
import { LedgerEntry } from '../ledger/ledger-entry.entity.js';
import { Merchant } from '../merchants/merchant.entity.js';
import { Payment } from '../payments/payment.entity.js';
import { Refund } from '../refunds/refund.entity.js';
import { Client } from './client.js';
import { CreatePayments1798675300000 } from './migrations/1798675300000-create-payments.js';
import { CreateSimulatedProcessor1798675400000 } from './migrations/1798675400000-create-simulated-processor.js';
import { PayInSteps1798761700000 } from './migrations/1798761700000-pay-in-steps.js';
import { TimeProcessorCalls1798848100000 } from './migrations/1798848100000-time-processor-calls.js';

export function dataSourceOptions(url: string): DataSourceOptions {
  return {
    type: 'postgres',
    url,
    poolSize: 10,
    connectTimeoutMS: 5_000,
    extra: { Client },
    // gen_random_uuid() is built in, so the app needs no right to install extensions.
    uuidExtension: 'pgcrypto',
    installExtensions: false,
    entities: [Merchant, Payment, Refund, LedgerEntry],
    migrations: [
      CreateIdempotencyKeys1798675200000,
      CreatePayments1798675300000,
      CreateSimulatedProcessor1798675400000,
      CreateIdempotencySteps1798761600000,
      PayInSteps1798761700000,
      IndexIdempotencySteps1798848000000,
      TimeProcessorCalls1798848100000,
    ],
  };
}

/** Connects, runs the pending migrations and then `work`, and disconnects. */
export async function withMigratedDatabase(
  url: string,
  work?: (dataSource: DataSource) => Promise<void>,
): Promise<void> {
  const dataSource = await new DataSource(dataSourceOptions(url)).initialize();
  try {
    await dataSource.transaction(async (lockHolder) => {
      // TypeORM takes no lock of its own, and instances may start together.
      await lockHolder.query(`SELECT pg_advisory_xact_lock(hashtext('payments migrations'))`);
      await dataSource.runMigrations();
    });
    await work?.(dataSource);
  } finally {
    await dataSource.destroy();
  }
}
