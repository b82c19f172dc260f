import type { MigrationInterface, QueryRunner } from 'typeorm';

/** The simulated processor notes until when the first call with a key runs. */
export class TimeProcessorCalls1798848100000 implements MigrationInterface {
  async up(runner: QueryRunner): Promise<void> {
    await runner.query('ALTER TABLE simulated_processor.operations ADD runs_until timestamptz');
  }

  async down(runner: QueryRunner): Promise<void> {
    await runner.query('ALTER TABLE simulated_processor.operations DROP runs_until');
  }
}
