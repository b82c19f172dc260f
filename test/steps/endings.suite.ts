import { HttpException, UseFilters, UseInterceptors } from '@nestjs/common';
import pg from 'pg';
import { catchError, retry } from 'rxjs';
import { oneApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, until } from '../support/waiting.js';
import { checkout, failOnceAt, fakeProcessor, refusal, stepsNamed } from './checkout.js';

export function endings() {
  const address = { clientId: 'alice', key: 'k' };

  test('an interceptor that calls the handler again resumes it', async () => {
    const twice = { intercept: (_, next) => next.handle().pipe(retry(1)) };
    const [t, processor] = [
      await oneApp({ decorators: [UseInterceptors(twice)] }),
      fakeProcessor(),
    ];
    t.script.handler = checkout(processor, failOnceAt('charged'));
    const { status, json } = await t.post('/run');
    expect([status, t.script.runs, processor.charges.size]).toEqual([201, 2, 1]);
    expect(await t.sql('SELECT id AS order, reference AS charge FROM charges')).toEqual([json]);
  });

  test('a step that outlasts timeoutMs saves nothing, and the retry recovers', async () => {
    const [t, held] = [await oneApp({ route: { timeoutMs: 1000 } }), gate()];
    let late;
    t.script.handler = ({ idempotency, charges }) =>
      (late = idempotency.step('a', () => charges.save({}).then(held.pass), {
        recover: () => 'recovered',
      }));
    expect(refusal(await t.post('/run', address))).toEqual([503, 'idempotency_timeout']);
    held.open();
    await expect(late).rejects.toThrow();
    expect([(await t.post('/run', address)).text, await t.charges()]).toEqual(['recovered', 0]);
  });

  test.each(['in', 'after'])(
    'an owner that lost its lock %s a step cannot end an operation that another has taken further',
    async (when) => {
      const [other, held] = [await oneApp(), gate()];
      const proxy = await TcpProxy.start(other.database.url);
      const stale = await oneApp({ database: { ...other.database, url: proxy.url } });
      const decline = () => held.pass().then(() => Promise.reject(new HttpException('No', 402)));
      stale.script.handler = ({ idempotency }) =>
        idempotency.step('a', when === 'in' ? decline : () => {}).then(decline);
      const request = { ...address, headers: { host: 'api.test' } };
      const answer = stale.post('/run', request);
      await held.reached;
      proxy.refuse();
      other.script.handler = stepsNamed(when === 'in' ? ['a'] : ['a', 'charge'], { fails: true });
      expect((await other.post('/run', request)).status).toBe(500);
      const before = await other.idempotency.unfinished();

      proxy.accept();
      held.open();
      const { status } = await answer;
      await stale.close().then(() => proxy.stop());
      expect([status, await other.idempotency.unfinished()]).toEqual([503, before]);
    },
  );

  test('storeIf has the last word on a 5xx and on a 4xx', async () => {
    const t = await oneApp({ route: { storeIf: ({ status }) => status === 500 } });
    t.script.handler = checkout(
      fakeProcessor(),
      failOnceAt('charged', new HttpException('No', 402)),
    );
    await t.post('/run', address);
    expect(await t.idempotency.find(address)).toMatchObject({ state: 'unfinished' });
    t.script.handler = checkout(fakeProcessor(), failOnceAt('charged'));
    await t.post('/run', address);
    expect(await t.post('/run', address)).toMatchObject({ status: 500, replayed: true });
  });

  test('a refused last commit, and a 5xx that is returned, leave the operation to be resumed', async () => {
    const t = await oneApp();
    await t.sql('CREATE TABLE seats (n int UNIQUE INITIALLY DEFERRED)');
    t.script.handler = async (context) => {
      await stepsNamed(['a'])(context);
      await context.charges.query(`INSERT INTO seats VALUES (1), (${context.run})`);
      if (context.run === 2) context.response.status(502);
    };
    const statuses = [];
    while (statuses.length < 3) statuses.push((await t.post('/passthrough', address)).status);
    expect([statuses, await t.count('seats')]).toEqual([[500, 502, 201], 2]);
  });

  describe('an undo follows the answer that the client would get', () => {
    const references = async (t) =>
      (await t.sql('SELECT reference FROM charges ORDER BY id')).map(({ reference }) => reference);
    const reserving = (end) => async (context) => {
      const write = (reference) => context.charges.save({ reference });
      await context.idempotency.step('stock', () => write('stock'), { undo: () => write('undo') });
      await write('last');
      return end(context);
    };

    test.each([
      ['/passthrough', ({ response }) => void response.status(402)],
      ['/res', ({ response }) => void response.status(402).json({})],
    ])('a 4xx that %s returns keeps its writes, and is undone', async (path, end) => {
      const t = await oneApp();
      t.script.handler = reserving(end);
      expect([
        (await t.post(path, address)).status,
        (await t.post(path, address)).replayed,
      ]).toEqual([402, true]);
      expect(await references(t)).toEqual(['stock', 'last', 'undo']);
    });

    test("a filter's 4xx is undone beside an interceptor's audit row, unless storeIf refuses it", async () => {
      const filter = {
        catch: ({ code }, host) => host.switchToHttp().getResponse().status(code).json({}),
      };
      const audit = (error) =>
        t.dataSource
          .query('INSERT INTO charges (reference) VALUES ($1)', [`audit ${error.code}`])
          .then(() => Promise.reject(error));
      const t = await oneApp({
        route: { storeIf: ({ status }) => status === 410 },
        decorators: [
          UseFilters(filter),
          UseInterceptors({ intercept: (_, next) => next.handle().pipe(catchError(audit)) }),
        ],
      });
      for (const code of [404, 410]) {
        t.script.handler = reserving(() =>
          Promise.reject(Object.assign(new Error('Sold out'), { code })),
        );
        expect((await t.post('/run', address)).status).toBe(code);
      }
      expect(await references(t)).toEqual(['stock', 'audit 404', 'audit 410', 'undo']);
    });
  });

  test("a handler that fails during a step's commit leaves that step finished, and the app alive", async () => {
    const audit = async (error) => {
      await holder.end();
      await t.dataSource.transaction((manager) => manager.query('INSERT INTO audit VALUES (1)'));
      await t.dataSource.query('INSERT INTO audit VALUES (2)');
      throw error;
    };
    const t = await oneApp({
      decorators: [
        UseInterceptors({ intercept: (_, next) => next.handle().pipe(catchError(audit)) }),
      ],
    });
    await t.sql(`CREATE TABLE audit (n int); CREATE TABLE gate ();
      CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN LOCK gate; RETURN NULL; END';
      CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON charges INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hold()`);
    const holder = new pg.Client(t.database.directUrl);
    await holder.connect();
    await holder.query('BEGIN; LOCK gate');
    const isCommitting = () =>
      t.count(`pg_locks WHERE relation = 'gate'::regclass AND NOT granted`);
    const save = ({ idempotency, charges }) => idempotency.step('a', () => charges.save({}));
    t.script.handler = (context) =>
      Promise.all([
        save(context),
        until(isCommitting).then(() => Promise.reject(new Error('Down'))),
      ]);
    expect((await t.post('/run', address)).status).toBeGreaterThanOrEqual(500);
    t.script.handler = save;
    expect([(await t.post('/run', address)).status, await t.charges()]).toEqual([201, 1]);
  });

  test('a retry that reads large results holds up no other key', async () => {
    const { database } = await oneApp();
    const proxy = await TcpProxy.start(database.url);
    const t = await oneApp({ database: { ...database, url: proxy.url } });
    t.script.handler = async ({ idempotency, body, run }) => {
      if (body) await idempotency.step('large', () => 'x'.repeat(3_000_000));
      if (run === 1) throw new Error('A passing fault');
    };
    await t.post('/run', { ...address, body: {} });
    const stalled = proxy.stallAfter(1_000_000);
    const retried = t.post('/run', { ...address, body: {} });
    const goOn = await stalled;
    const other = await t.post('/run').finally(goOn);
    expect([other.status, (await retried).status]).toEqual([201, 201]);
    await t.close().then(() => proxy.stop());
  });

  test('a hundred steps each commit, and each can catch a failed statement', async () => {
    const t = await oneApp();
    t.script.handler = async ({ idempotency, charges }) => {
      for (let n = 0; n < 100; n++) {
        const save = () => charges.insert({ reference: `${n}` });
        await idempotency.step(`step ${n}`, () =>
          save()
            .then(save)
            .catch(() => {}),
        );
      }
    };
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([201, 100]);
  });

  test('a session lock that is held across steps protects them all', async () => {
    const t = await oneApp();
    const isFree = async () => (await t.sql('SELECT pg_try_advisory_xact_lock(7) AS is'))[0].is;
    t.script.handler = async ({ idempotency, charges }) => {
      await charges.query('SELECT pg_advisory_lock(7)');
      await idempotency.step('a', () => charges.save({}));
      const during = await idempotency.step('b', isFree);
      const [{ unlocked }] = await charges.query('SELECT pg_advisory_unlock(7) AS unlocked');
      return { during, unlocked };
    };
    expect((await t.post('/run')).json).toEqual({ during: false, unlocked: true });
    await until(isFree);
  });
}
