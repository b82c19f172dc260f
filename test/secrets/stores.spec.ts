import { inspect } from 'node:util';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { logs, startApp } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { erasureTests, stepErasureTests } from './erasure.suite.js';
import { rawRecordsOf, TOKEN, useFleet } from './fleet.js';
import { interruptAfterStep, sealedStepTests, sealingTests } from './sealing.suite.js';

function allTests(fleet, records) {
  sealingTests(fleet, records);
  sealedStepTests(fleet);
  erasureTests(fleet);
  stepErasureTests(fleet);
}

describe('on MemoryStore', () => {
  const memory = new MemoryStore();
  const store = () => memory;
  allTests(useFleet(store), rawRecordsOf(store));
});

describe('on Postgres', () => {
  const fleet = useFleet();
  const sql = (text, values) => fleet.off.sql(text, values);
  const THIS_KEY = 'idempotency_keys WHERE client_id = $1 AND key = $2';

  allTests(fleet, {
    async read({ clientId, key }) {
      const [row] = await sql(`SELECT * FROM ${THIS_KEY}`, [clientId, key]);
      return { fingerprint: row.fingerprint, answer: row };
    },
    async write({ clientId, key }, { fingerprint, answer: { status, headers, body } }) {
      await sql(`DELETE FROM ${THIS_KEY}`, [clientId, key]);
      await sql(
        `INSERT INTO idempotency_keys VALUES ($1, $2, $3, $4, $5, $6, now(), now() + '1 day')`,
        [clientId, key, fingerprint, status, headers, body],
      );
    },
  });

  test("neither table holds an unfinished operation's result or fingerprint", async () => {
    async function rowsLeftBy(app) {
      const { key } = await interruptAfterStep(fleet, { app });
      return sql(
        `SELECT k::text AS row FROM idempotency_keys k WHERE key = $1
           UNION ALL SELECT s::text FROM idempotency_steps s WHERE key = $1`,
        [key],
      ).then(JSON.stringify);
    }
    const [clear, sealed] = [await rowsLeftBy(fleet.off), await rowsLeftBy(fleet.old)];
    const fingerprint = /x([0-9a-f]{64})\b/.exec(clear)[1];
    for (const secret of [Buffer.from(TOKEN).toString('hex'), fingerprint]) {
      expect([clear.includes(secret), sealed.includes(secret)]).toEqual([true, false]);
    }
  });

  test("a step's result that is copied from another operation is refused", async () => {
    const theirs = await interruptAfterStep(fleet);
    const { key, ran } = await interruptAfterStep(fleet, { client: 'mallory' });
    await sql(
      `UPDATE idempotency_steps SET result = (SELECT result FROM idempotency_steps WHERE key = $1)
         WHERE key = $2`,
      [theirs.key, key],
    );
    const { status } = await fleet.old.post('/run', { client: 'mallory', key });
    expect([status, ran]).toEqual([503, ['token']]);
  });

  test('forgetClient() leaves no row, expired or not, and commits in bounded batches', async () => {
    const client = newKey();
    await interruptAfterStep(fleet, { client });
    // A version without steps leaves them behind when it forgets a key.
    const orphan = await interruptAfterStep(fleet, { client });
    await sql(`DELETE FROM ${THIS_KEY}`, [client, orphan.key]);
    await sql(
      `INSERT INTO idempotency_keys SELECT $1, n, '', 200, '{}', '', now(),
           now() + (n % 2) * interval '1 day' FROM generate_series(1, 2500) n`,
      [client],
    );
    await sql(`
        CREATE TABLE deletions (transaction bigint DEFAULT txid_current());
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
          AS 'BEGIN INSERT INTO deletions DEFAULT VALUES; RETURN NULL; END';
        CREATE TRIGGER note AFTER DELETE ON idempotency_keys FOR EACH ROW EXECUTE FUNCTION note()`);
    expect(await fleet.off.idempotency.forgetClient(client)).toBe(2_501);
    for (const table of ['idempotency_keys', 'idempotency_steps']) {
      expect(await fleet.off.count(`${table} WHERE client_id = $1`, [client])).toBe(0);
    }
    const batches = await sql('SELECT count(*)::int FROM deletions GROUP BY transaction');
    expect(Math.max(...batches.map(({ count }) => count))).toBeLessThanOrEqual(1_000);
  });

  test.each([
    ['a malformed key', { keys: ['hunter2-hunter2'] }, 'encryption.keys[0]'],
    ['a key in place of the options', 'hunter2-hunter2', 'encryption'],
  ])('%s stops the app, and is printed nowhere', async (_, encryption, named) => {
    const { database } = fleet.off;
    const error = await startApp({ database, options: { encryption } }).catch((error) => error);
    expect(error.message).toContain(named);
    expect(inspect([error, logs])).not.toContain('hunter2');
  });
});
