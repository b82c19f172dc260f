// Middleware, guards and exception filters run outside the transaction, and must not trip over it.
import { BadRequestException } from '@nestjs/common';
import { logs, PLATFORMS } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';

afterEach(closeApps);

describe.each(PLATFORMS)('on %s', (platform) => {
  test('middleware that answers during a guard: the handler does not run, and the key is free', async () => {
    const held = gate();
    let giveUp = (response) => held.reached.then(() => response.writeHead(503).end());
    const t = await oneApp({
      platform,
      setUp(app) {
        app.use((_, response, next) => (void giveUp?.(response), next()));
        app.useGlobalGuards({ canActivate: () => held.pass().then(() => true) });
      },
    });
    expect((await t.post('/run', { key: 'k' })).status).toBe(503);
    giveUp = undefined;
    held.open();
    expect(await t.post('/run', { key: 'k' })).toMatchObject({ status: 201, replayed: false });
    expect([t.script.runs, await t.charges()]).toEqual([1, 1]);
    expect(logs.join()).not.toContain('ERR_HTTP_HEADERS_SENT');
  });

  test('a filter may write to a row that the failed handler had locked', async () => {
    const filter = {
      async catch(_, host) {
        await t.dataSource.manager.update(Charge, 1, { reference: 'failed' });
        host.switchToHttp().getResponse().status(400).send('marked');
      },
    };
    const setUp = (app) => app.useGlobalFilters(filter);
    const t = await oneApp({ platform, route: { timeoutMs: 5_000 }, setUp });
    await t.sql('INSERT INTO charges DEFAULT VALUES');
    t.script.handler = ({ charges }) =>
      charges.update(1, { amount: 5 }).then(() => Promise.reject(new BadRequestException()));
    await t.post('/run', { key: 'k' });
    expect(await t.post('/run', { key: 'k' })).toMatchObject({ text: 'marked', replayed: true });
    expect(await t.sql('SELECT amount, reference FROM charges')).toEqual([
      { amount: 0, reference: 'failed' },
    ]);
  });

  test("middleware's finish listener may write after a rollback", async () => {
    const audit = () => t.dataSource.manager.insert(Charge, {}).catch(() => {});
    const setUp = (app) => app.use((_, response, next) => (response.on('finish', audit), next()));
    const t = await oneApp({ platform, setUp });
    t.script.handler = ({ response }) => void response.status(502).send('down');
    expect((await t.post('/res')).status).toBe(502);
    await until(async () => (await t.charges()) === 1);
  });
});

test('a user with neither id nor sub: the log names its members, and not their values', async () => {
  const passport = {
    canActivate: (context) => !!(context.switchToHttp().getRequest().user = { userId: 'secret' }),
  };
  const t = await oneApp({ setUp: (app) => app.useGlobalGuards(passport) });
  expect((await t.post('/run')).json.code).toBe('idempotency_client_missing');
  expect(logs.join()).toContain('neither id nor sub, only userId');
  expect(logs.join()).not.toContain('secret');
});

// A pooler keeps its own connection open, which is why it forbids session state.
(process.env.TEST_PGBOUNCER ? describe.skip : describe)("the session's state", () => {
  test('a lock that an aborted transaction could not free does not stay in the pool', async () => {
    const t = await oneApp();
    t.script.handler = async ({ dataSource }) => {
      await dataSource.query('SELECT pg_advisory_lock(42)');
      await dataSource
        .query('SELECT 1 / 0')
        .finally(() => dataSource.query('SELECT pg_advisory_unlock(42)'));
    };
    expect((await t.post('/run')).status).toBe(500);
    await until(async () => (await t.locks()) === 0);
  });

  test('a plain SET does not reach the next request', async () => {
    const t = await oneApp({ typeorm: { poolSize: 1 } });
    t.script.handler = ({ dataSource }) => dataSource.query('SET search_path TO tenant');
    expect((await t.post('/run')).status).toBe(201);
    expect(await t.dataSource.query('SHOW search_path')).toEqual([
      { search_path: '"$user", public' },
    ]);
  });
});
