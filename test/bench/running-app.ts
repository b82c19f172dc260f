import assert from 'node:assert/strict';
import pg from 'pg';
import { send } from '../support/http-client.js';

export const CONNECTIONS = 32;

/** One contender's process, with a database of its own. Every load on it is checked by counting. */
export class RunningApp {
  private readonly database;

  constructor(
    readonly contender,
    private readonly process,
    databaseUrl,
    private readonly lab,
  ) {
    this.database = new pg.Pool({ connectionString: databaseUrl, max: 1, idleTimeoutMillis: 0 });
  }

  async sql(text, values) {
    return (await this.database.query(text, values)).rows;
  }

  /** Calls one of the app's own routes. */
  async ask(path) {
    const answer = await send(`${this.process.url}/${path}`);
    assert.equal(answer.status, 201, `${path}: ${answer.text}\n${this.process.server.output}`);
    return answer.json;
  }

  /** Runs a job of the load generator. `around` wraps the load alone, without the counting. */
  async load(job, around = (run) => run()) {
    const before = await this.counts();
    const result = await around(() =>
      this.lab.generator.run({ connections: CONNECTIONS, port: this.process.port, ...job }),
    ).catch((cause) => {
      throw new Error(`${this.contender.name} failed:\n${this.process.server.output}`, { cause });
    });
    const after = await this.counts();
    const actual = {
      payments: after.payments - before.payments,
      keys: after.keys - before.keys,
      replayed: result.replayed,
      keysWithTwoAnswers: this.contender.keysIn ? result.keysWithTwoAnswers : 0,
    };
    const label = (counts) => ({ contender: this.contender.name, ...counts });
    assert.deepEqual(label(actual), label(this.expectedCounts(job, result)));
    return result;
  }

  async stop() {
    await this.process.server.abort();
    await this.database.end();
  }

  private expectedCounts(job, { sent, decorated, keys: stormKeys }) {
    const { rowsEach = 1 } = job;
    const none = { payments: sent * rowsEach, keys: 0, replayed: 0, keysWithTwoAnswers: 0 };
    if (!this.contender.keysIn) return none;
    let keys = decorated;
    if (job.storm) keys = stormKeys;
    if (job.keys) keys = job.areKeysStored ? 0 : job.keys.length;
    const replayed = decorated - keys;
    return { ...none, payments: (sent - replayed) * rowsEach, keys, replayed };
  }

  private async counts() {
    const count = async (from) => (await this.sql(`SELECT count(*)::int FROM ${from}`))[0].count;
    const countKeys = {
      // Seeded keys expire within hours, so the index skips them.
      postgres: () => count(`idempotency_keys WHERE expires_at > now() + '20 hours'`),
      dbos: () => count(`dbos.workflow_status WHERE status = 'SUCCESS'`),
      redis: () => this.lab.redis.dbsize(),
    }[this.contender.keysIn];
    const payments = (await count('payments')) + (await count('slow_payments'));
    return { payments, keys: (await countKeys?.()) ?? 0 };
  }
}
