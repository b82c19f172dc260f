import { fork } from 'node:child_process';
import { once } from 'node:events';
import { newKey, send } from '../support/http-client.js';
import { useApp } from '../support/suite.js';
import { until } from '../support/waiting.js';

const t = useApp();
const children = [];
afterEach(() => children.splice(0).forEach((child) => child.kill('SIGKILL')));

async function startProcess(config) {
  const argument = JSON.stringify({ database: t.database, ...config });
  const child = fork('build/test/postgres/app.process.js', [argument], { execArgv: [] });
  children.push(child);
  const [url] = await once(child, 'message');
  return { child, post: (request) => send(`${url}/run`, request) };
}

/** Sends a request and waits until the business write is made. */
async function startRequest({ child, post }, key) {
  const written = once(child, 'message');
  const answer = post({ key }).catch((error) => error.code);
  await written;
  return { answer };
}

test('duplicates that race across two processes run once for each key', async () => {
  const processes = await Promise.all([startProcess({ stop: 5 }), startProcess({ stop: 5 })]);
  for (let round = 0; round < 20; round++) {
    const key = newKey();
    const answers = await Promise.all(
      Array.from({ length: 10 }, (_, i) => processes[i % 2].post({ key })),
    );
    expect(new Set(answers.map(({ status, text }) => `${status} ${text}`)).size).toBe(1);
    expect(answers.filter((answer) => !answer.replayed).map((answer) => answer.status)).toEqual([
      201,
    ]);
  }
  // The sequence also counts writes that were rolled back.
  expect(await t.sql('SELECT count(*)::int, max(id) - min(id) + 1 AS runs FROM charges')).toEqual([
    { count: 20, runs: 20 },
  ]);
});

test('kill -9 in mid-statement leaves neither write nor answer, and the retry works', async () => {
  // Postgres 13 notices a dead client only when its statement ends, which timeoutMs brings about.
  const checksClient = await t.count("pg_settings WHERE name = 'client_connection_check_interval'");
  const route = checksClient ? {} : { timeoutMs: 2000 };
  const [doomed, key] = [await startProcess({ stop: 'in mid-statement', route }), newKey()];
  const { answer } = await startRequest(doomed, key);
  await until(() =>
    t.count(
      `pg_stat_activity WHERE query = 'SELECT pg_sleep(600)' AND datname = current_database()`,
    ),
  );
  doomed.child.kill('SIGKILL');
  expect([await answer, await t.charges(), await t.records()]).toEqual(['ECONNRESET', 0, 0]);
  expect(await t.post('/run', { key })).toMatchObject({ status: 201, replayed: false });
  expect(await t.charges()).toBe(1);
});

test('on SIGTERM a running request finishes first', async () => {
  const leaving = await startProcess({ stop: 500 });
  const { answer } = await startRequest(leaving, newKey());
  leaving.child.kill('SIGTERM');
  await once(leaving.child, 'exit');
  expect([(await answer).status, await t.charges(), await t.records()]).toEqual([201, 1, 1]);
});
