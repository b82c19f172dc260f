import type { MigrationInterface, QueryRunner } from 'typeorm';

export class CreatePayments1798675300000 implements MigrationInterface {
  async up(runner: QueryRunner): Promise<void> {
    await runner.query(`
      CREATE TABLE merchants (
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
        name text NOT NULL,
        api_key_hash text NOT NULL CONSTRAINT merchants_api_key UNIQUE
      );

      CREATE TABLE payments (
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
        merchant_id uuid NOT NULL CONSTRAINT payments_merchant REFERENCES merchants,
        amount integer NOT NULL,
        refunded integer NOT NULL,
        currency text NOT NULL,
        status text NOT NULL,
        reference text,
        charge_id uuid NOT NULL CONSTRAINT payments_charge UNIQUE,
        created_at timestamptz NOT NULL DEFAULT now(),
        CONSTRAINT payments_amounts CHECK (amount > 0 AND refunded BETWEEN 0 AND amount)
      );

      CREATE TABLE refunds (
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
        payment_id uuid NOT NULL CONSTRAINT refunds_payment REFERENCES payments,
        amount integer NOT NULL CONSTRAINT refunds_amount CHECK (amount > 0),
        processor_refund_id uuid NOT NULL CONSTRAINT refunds_processor_refund UNIQUE,
        created_at timestamptz NOT NULL DEFAULT now()
      );

      CREATE TABLE ledger_entries (
        id bigserial PRIMARY KEY,
        posting_id uuid NOT NULL,
        payment_id uuid NOT NULL CONSTRAINT ledger_entries_payment REFERENCES payments,
        account text NOT NULL,
        amount integer NOT NULL,
        currency text NOT NULL,
        created_at timestamptz NOT NULL DEFAULT now()
      );
      CREATE INDEX ledger_entries_by_payment ON ledger_entries (payment_id);
    `);
  }

  async down(runner: QueryRunner): Promise<void> {
    await runner.query('DROP TABLE ledger_entries, refunds, payments, merchants');
  }
}
