import type { MigrationInterface, QueryRunner } from 'typeorm';

/** The simulated processor's own books. A real processor keeps these on its side. */
export class CreateSimulatedProcessor1798675400000 implements MigrationInterface {
  async up(runner: QueryRunner): Promise<void> {
    await runner.query(`
      CREATE SCHEMA simulated_processor;
      CREATE TABLE simulated_processor.operations (
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
        key text NOT NULL UNIQUE,
        request jsonb NOT NULL,
        kind text NOT NULL CHECK (kind IN ('charge', 'decline', 'refund')),
        amount integer NOT NULL,
        refunded integer NOT NULL DEFAULT 0 CONSTRAINT refunds_within_charge CHECK (refunded <= amount),
        charge_id uuid REFERENCES simulated_processor.operations
      );
    `);
  }

  async down(runner: QueryRunner): Promise<void> {
    await runner.query('DROP SCHEMA simulated_processor CASCADE');
  }
}
