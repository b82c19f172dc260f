import { setMaxListeners } from 'node:events';
import { HttpException, Module, UseInterceptors } from '@nestjs/common';
import { IdempotencyModule } from 'nestjs-idempotency-keys';
import { timeout } from 'rxjs';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { inOtherTransaction, many, statuses, UNAVAILABLE } from '../faults/tools.js';
import { watchNextClaim } from '../support/claims.js';
import { logs } from '../support/app.js';
import { createDatabase } from '../support/database.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

let held;
beforeEach(() => void (held = gate()));
afterEach(() => (held.open(), closeApps()));

/** Resolves once the request is refused, or else to `{ answer }` once its handler runs. */
async function offer(t, request) {
  const runs = t.script.runs;
  let refusal;
  const answer = t.post('/run', request).then((result) => (refusal = result));
  await until(() => refusal || t.script.runs > runs);
  return refusal ?? { answer };
}

describe('maxInFlight', () => {
  test('admits a client up to nine times the free places, and logs the busiest', async () => {
    const t = await oneApp({ options: { maxInFlight: 100 } });
    t.script.handler = held.pass;
    const running = [];
    async function placesOf(client) {
      for (let places = 0; ; places++) {
        const offered = await offer(t, { client, key: `key-${places}` });
        if (!offered.answer) return { places, refusal: offered };
        running.push(offered.answer);
      }
    }
    const shares = [];
    for (const client of ['alice', 'bob', 'carol', 'dave']) shares.push(await placesOf(client));
    expect(shares.map(({ places }) => places)).toEqual([90, 9, 1, 0]);
    expect(shares[3].refusal).toMatchObject(UNAVAILABLE);
    expect(shares[3].refusal.text).not.toContain('alice');
    expect(logs.at(-1)).toMatch(/busiest client, .*alice.*, holds 90/);

    held.open();
    await Promise.all(running);
    const retry = await t.post('/run', { client: 'dave', key: 'key-0' });
    expect(retry).toMatchObject({ status: 201, replayed: false });
  });

  test('of 1 runs one key, and gives its place back however the request ends', async () => {
    const t = await oneApp({ options: { maxInFlight: 1 } });
    t.script.handler = ({ body }) => (body.fails ? Promise.reject(new Error('No')) : 'done');
    const answers = [];
    for (const [key, fails] of [['a'], ['a'], ['a', true], ['b', true], ['b', true], ['c']]) {
      answers.push(await t.post('/run', { key, body: { fails } }));
    }
    expect(statuses(answers)).toEqual([201, 201, 422, 500, 500, 201]);
  });

  test('counts a key for as long as a handler that was given up on keeps it locked', async () => {
    const impatient = { intercept: (_, next) => next.handle().pipe(timeout(50)) };
    const decorators = [UseInterceptors(impatient)];
    const t = await oneApp({ options: { maxInFlight: 2 }, decorators });
    t.script.handler = held.pass;
    for (let sent = 0; sent < 4; sent++) await t.post('/run');
    expect([t.script.runs, await t.locks()]).toEqual([2, 2]);
    held.open();
    await until(async () => (await t.post('/run')).status === 201);
  });

  test('counts a key once, however many duplicates wait for it', async () => {
    const [t, key] = [await oneApp({ options: { maxInFlight: 5 } }), newKey()];
    t.script.handler = ({ run }) => run === 1 && held.pass();
    const duplicates = many(20, () => t.post('/run', { key }));
    await held.reached.then(() => sleep(100));
    expect((await t.post('/run')).status).toBe(201);
    held.open();
    expect(statuses(await duplicates)).toEqual(Array(20).fill(201));
  });

  test.each([0, -1, 1.5, '10', NaN])('of %p stops the app from starting', async (maxInFlight) => {
    await expect(oneApp({ options: { maxInFlight } })).rejects.toThrow(/maxInFlight/);
  });

  describe('set through forRootAsync()', () => {
    class Settings {
      createIdempotencyOptions = () => Promise.resolve({ maxInFlight: 1 });
    }
    @Module({ providers: [Settings], exports: [Settings] })
    class SettingsModule {}

    test.each([
      ['useClass', { useClass: Settings }],
      ['useExisting', { imports: [SettingsModule], useExisting: Settings }],
    ])('takes effect with %s', async (_, options) => {
      const t = await oneApp({ module: IdempotencyModule.forRootAsync(options) });
      t.script.handler = held.pass;
      const { answer } = await offer(t);
      expect(await offer(t, { client: 'bob' })).toMatchObject(UNAVAILABLE);
      held.open();
      expect((await answer).status).toBe(201);
    });
  });
});

/** Handlers that keep their connection until `held` opens, and note the order in which they got it. */
function noteTurns(t) {
  const turns = [];
  t.script.handler = async ({ dataSource, request }) => {
    await dataSource.query('INSERT INTO charges DEFAULT VALUES');
    turns.push(request.user.id);
    await held.pass();
  };
  return turns;
}

test('requests that wait for a connection take turns by client', async () => {
  const t = await oneApp({ typeorm: { poolSize: 1 } });
  const turns = noteTurns(t);
  const answers = [];
  for (const client of [...'aaaaaabbbcc']) answers.push((await offer(t, { client })).answer);
  held.open();
  await Promise.all(answers);
  expect(turns.join('')).toBe('a' + 'abc' + 'abc' + 'ab' + 'aa');
});

test('1 200 slow requests from a client that hangs up neither pile up nor keep others out', async () => {
  let arrived = 0;
  const setUp = (app) => app.use((_, __, next) => (arrived++, next()));
  const t = await oneApp({ setUp, typeorm: { poolSize: 10 } });
  const earlier = { client: 'bob', key: newKey() };
  await t.post('/run', earlier);
  const turns = noteTurns(t);

  // In waves, to stay within the usual limit on open files.
  for (let sent = 200; sent <= 1200; sent += 200) {
    const hangUp = new AbortController();
    setMaxListeners(0, hangUp.signal);
    const wave = many(200, () => t.post('/run', { signal: hangUp.signal }).catch(() => {}));
    await until(() => arrived > sent && t.script.runs + t.outcomes.length >= sent + 2);
    hangUp.abort();
    await wave;
  }
  expect(t.script.runs).toBe(1 + 900);

  expect((await t.post('/run', earlier)).replayed).toBe(true);
  const { answer } = await offer(t, { client: 'bob' });
  held.open();
  expect((await answer).status).toBe(201);
  // Nine had a connection, and the next nine turns end in any order.
  expect(turns.indexOf('bob')).toBeLessThan(100);
  await t.close();
  expect(t.script.runs).toBe(1 + 900 + 1);
}, 300_000);

describe('shutdown', () => {
  test('starts no handler for a duplicate that was waiting', async () => {
    const [t, key] = [await oneApp({ route: { waitMs: 30_000 } }), newKey()];
    const owner = await oneApp({ database: t.database });
    owner.script.handler = () => held.pass().then(() => Promise.reject(new HttpException('', 503)));
    const first = owner.post('/run', { key });
    await held.reached;
    const { answered } = await watchNextClaim(t);
    const duplicate = t.post('/run', { key });
    await answered;
    const closed = t.close();
    await until(async () => (await t.post('/run').catch(() => UNAVAILABLE)).status === 503);
    const runs = t.script.runs;
    held.open();
    await Promise.all([first, closed]);
    expect([409, 503]).toContain((await duplicate).status);
    expect(t.script.runs).toBe(runs);
  });

  test('starts no handler for a key that was being claimed', async () => {
    const t = await oneApp();
    const observer = await oneApp({ database: t.database });
    const release = await inOtherTransaction(t, 'LOCK idempotency_keys');
    const answer = t.post('/run');
    await until(() => t.locks());
    const closed = t.close();
    await sleep(100).then(release);
    expect([await answer, t.script.runs]).toMatchObject([UNAVAILABLE, 0]);
    await closed;
    await until(async () => (await observer.locks()) === 0);
  });

  test('may be asked for twice, as by a signal handler beside enableShutdownHooks()', async () => {
    const t = await oneApp();
    await t.post('/run');
    await t.close();
    // Nest 12 logs a hook's failure, and does not reject.
    logs.length = 0;
    await t.app.close();
    expect(logs).toEqual([]);
  });

  test('closes every connection that the instance opened', async () => {
    const database = await createDatabase();
    const t = await oneApp({ database, typeorm: { url: database.directUrl, synchronize: true } });
    const others = `SELECT FROM pg_stat_activity WHERE datname = current_database()
                      AND backend_type = 'client backend' AND pid <> pg_backend_pid()`;
    const open = async () => (await queryOnce(database.directUrl, others)).length;
    await t.post('/run');
    expect(await open()).toBe(t.dataSource.driver.master.totalCount + 1);
    await t.close();
    await until(async () => (await open()) === 0, 5000);
  });
});
