// Writes format-2-results.json: the rows that the release leaves for steps and for run().
// After `npm run build`: node build/test/format/write-format-2.js && npm run format
import { writeFile } from 'node:fs/promises';
import { LocalPostgres, queryOnce } from '../../libs/local-postgres/src/index.js';
import { RELEASE, startReleased } from '../support/released.js';

const OPTIONS = {
  clear: {},
  sealed: { encryption: { keys: [Buffer.alloc(32, 'a test key').toString('base64')] } },
};

// A hundred years, so that the rows can be loaded as they are.
const ttlMs = 100 * 365 * 86_400_000;

const fixture = { writtenBy: RELEASE };
for (const [name, options] of Object.entries(OPTIONS)) {
  const database = await LocalPostgres.start();
  const app = await startReleased({ database, options: { ...options, ttlMs } });
  await app.post('/steps', { key: 'old', body: { result: 'typed' }, headers: { 'x-fail': '1' } });
  await app.post('/result', { body: { key: 'old', result: 'typed' } });
  await app.stop();
  const tables = {};
  for (const table of ['idempotency_keys', 'idempotency_steps']) {
    const [{ rows }] = await queryOnce(database.url, `SELECT json_agg(t) AS rows FROM ${table} t`);
    tables[table] = rows;
  }
  await database.stop();
  fixture[name] = { options, tables };
}
await writeFile('test/format/format-2-results.json', JSON.stringify(fixture, null, 2));
