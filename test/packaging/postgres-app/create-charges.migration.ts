import type { MigrationInterface, QueryRunner } from 'typeorm';

export class CreateCharges1700000000000 implements MigrationInterface {
  async up(runner: QueryRunner) {
    // The deferred constraint lets a test make the commit itself fail.
    await runner.query(`CREATE TABLE charges (
      id serial PRIMARY KEY, amount int NOT NULL UNIQUE DEFERRABLE INITIALLY DEFERRED)`);
  }

  async down(runner: QueryRunner) {
    await runner.query('DROP TABLE charges');
  }
}
