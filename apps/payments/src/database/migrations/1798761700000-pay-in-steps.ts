import type { MigrationInterface, QueryRunner } from 'typeorm';

/** Payments and refunds are saved before the processor has given them an id. */
export class PayInSteps1798761700000 implements MigrationInterface {
  async up(runner: QueryRunner): Promise<void> {
    await runner.query(`
      ALTER TABLE payments ALTER charge_id DROP NOT NULL;
      ALTER TABLE refunds
        ALTER processor_refund_id DROP NOT NULL,
        ADD status text NOT NULL DEFAULT 'succeeded';
      ALTER TABLE simulated_processor.operations
        DROP CONSTRAINT operations_kind_check,
        ADD CONSTRAINT operations_kind_check CHECK (kind IN ('charge', 'decline', 'refund', 'void'));
    `);
  }

  /** Fails, and changes nothing, while there are rows that the earlier schema cannot hold. */
  async down(runner: QueryRunner): Promise<void> {
    await runner.query(`
      ALTER TABLE payments ALTER charge_id SET NOT NULL;
      ALTER TABLE refunds ALTER processor_refund_id SET NOT NULL, DROP status;
      ALTER TABLE simulated_processor.operations
        DROP CONSTRAINT operations_kind_check,
        ADD CONSTRAINT operations_kind_check CHECK (kind IN ('charge', 'decline', 'refund'));
    `);
  }
}
