import { HttpException } from '@nestjs/common';
import { ClientTCP, Transport } from '@nestjs/microservices';
import {
  CreateIdempotencyKeys1798675200000,
  CreateIdempotencySteps1798761600000,
} from 'nestjs-idempotency-keys';
import { lastValueFrom } from 'rxjs';
import { DataSource } from 'typeorm';
import { freePort, queryOnce } from '../../libs/local-postgres/src/index.js';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { createDatabase } from '../support/database.js';
import { closeConsumers, consumer, startConsumers } from '../support/scripted.consumer.js';
import { closeApps, oneApp } from '../support/suite.js';
import { leaveUnfinished, stepsNamed } from './checkout.js';

afterEach(() => Promise.all([closeApps(), closeConsumers()]));

test('an app that lacks the table and may not create it runs until it calls step()', async () => {
  const database = await createDatabase();
  const url = new URL(database.directUrl);
  const role = (url.username = `app_${url.pathname.slice(1)}`);
  const migrate = async (...migrations) => {
    const options = {
      type: 'postgres',
      url: database.url,
      entities: [Charge],
      synchronize: true,
    };
    const admin = await new DataSource({ ...options, migrations }).initialize();
    await admin.runMigrations().finally(() => admin.destroy());
  };
  const grant = (table) => queryOnce(database.directUrl, `GRANT ALL ON ${table} TO ${role}`);
  await queryOnce(
    database.directUrl,
    `CREATE ROLE ${role} LOGIN PASSWORD '${url.password}'; REVOKE CREATE ON SCHEMA public FROM PUBLIC`,
  );
  await migrate(CreateIdempotencyKeys1798675200000);
  await grant('charges, charges_id_seq, idempotency_keys');

  const t = await oneApp({ database, typeorm: { url: url.href } });
  const address = { clientId: 'alice', key: 'k' };
  expect((await t.post('/run', address)).status).toBe(201);
  expect((await t.idempotency.find(address)).state).toBe('finished');
  expect([await t.idempotency.prune(), await t.idempotency.forget(address)]).toEqual([0, true]);
  expect(await t.idempotency.forgetClient('alice')).toBe(0);

  t.script.handler = stepsNamed(['a']);
  const reason = async () => {
    expect((await t.post('/run')).status).toBe(503);
    return t.outcomes.at(-1).error.message;
  };
  expect(await reason()).toContain('CreateIdempotencySteps1798761600000');
  await migrate(CreateIdempotencyKeys1798675200000, CreateIdempotencySteps1798761600000);
  expect(await reason()).toMatch(/GRANT .* ON "public".idempotency_steps/);
  await grant('idempotency_steps');
  expect(await t.records()).toBe(0);
  expect((await t.post('/run')).status).toBe(201);
});

test("the migration makes the module's table, in the data source's schema, and can be undone", async () => {
  const t = await oneApp();
  await t.sql('CREATE SCHEMA "My App"');
  const migrations = [CreateIdempotencySteps1798761600000];
  const admin = await new DataSource({
    type: 'postgres',
    url: t.database.url,
    schema: 'My App',
    migrations,
  }).initialize();
  const columnsIn = (schema) =>
    t.sql(
      `SELECT column_name, data_type, is_nullable, collation_name FROM information_schema.columns
         WHERE table_schema = $1 AND table_name = 'idempotency_steps' ORDER BY ordinal_position`,
      [schema],
    );
  await admin.runMigrations();
  expect(await columnsIn('My App')).toEqual(await columnsIn('public'));
  await admin.undoLastMigration().finally(() => admin.destroy());
  expect([(await columnsIn('My App')).length, (await columnsIn('public')).length]).toEqual([0, 11]);
});

test('a route with no steps never touches the table', async () => {
  const t = await oneApp();
  await t.dataSource.transaction(async (manager) => {
    await manager.query('LOCK idempotency_steps');
    expect((await t.post('/run', { key: 'k' })).status).toBe(201);
    expect((await t.post('/run', { key: 'k' })).replayed).toBe(true);
  });
});

test('pruning keeps unfinished operations, however old, and removes steps whose key is gone', async () => {
  const t = await oneApp();
  for (const key of ['kept', 'gone']) await leaveUnfinished(t, ['a', 'b'], key);
  await t.sql(`UPDATE idempotency_steps SET started_at = '2001-01-01', expires_at = '2001-01-02';
                 DELETE FROM idempotency_keys WHERE key = 'gone'`);
  await t.idempotency.prune();
  expect(await t.sql('SELECT DISTINCT key FROM idempotency_steps')).toEqual([{ key: 'kept' }]);
  expect(await t.idempotency.unfinished()).toMatchObject([{ key: 'kept', steps: [{}, {}] }]);
});

test('a request without a key cannot have steps', async () => {
  const t = await oneApp({ route: { required: false } });
  t.script.handler = stepsNamed(['a']);
  expect((await t.post('/run', { key: null })).status).toBe(500);
  expect(logs.join()).toContain('step() needs a key');
});

test('a message that was undone is a dead letter at once, and a settled one gets its reply', async () => {
  let undos = 0;
  const billing = consumer({
    replies: true,
    options: { key: (context) => context.switchToRpc().getData().id },
    async handler({ idempotency, data }) {
      await idempotency.step('order', () => {}, { undo: () => undos++ });
      throw new HttpException('Refused', data.status);
    },
  });
  const options = { host: '127.0.0.1', port: await freePort() };
  const t = await startConsumers({ transport: Transport.TCP, options }, [billing]);
  const client = new ClientTCP(options);
  const ask = (status) =>
    lastValueFrom(client.send('charge', { id: status, status })).catch(() => 'failed');
  const answers = [await ask(402), await ask(402), await ask(502)];
  await t.idempotency.settle((await t.idempotency.unfinished())[0], () => ({
    status: 200,
    body: { ok: 1 },
  }));
  answers.push(await ask(502));
  client.close();
  expect([answers, billing.runs, undos]).toEqual([['failed', 'failed', 'failed', { ok: 1 }], 2, 1]);
  expect(t.deadLetters).toEqual(
    Array(2).fill({ reason: 'Refused', data: { id: 402, status: 402 } }),
  );
});

test("a consumer's redelivery resumes", async () => {
  const keys = [];
  const billing = consumer({
    replies: true,
    options: { key: (context) => context.switchToRpc().getData().id },
    async handler({ idempotency, save, run }) {
      const { id } = await idempotency.step('order', save);
      await idempotency.step('charge', ({ key }) => {
        keys.push(key);
        if (run === 1) throw new Error('No answer');
      });
      return id;
    },
  });
  const options = { host: '127.0.0.1', port: await freePort() };
  const t = await startConsumers({ transport: Transport.TCP, options }, [billing]);
  const client = new ClientTCP(options);
  const ask = () => lastValueFrom(client.send('charge', { id: 'm1' })).catch(() => 'failed');
  const first = await ask();
  const unfinished = await t.idempotency.unfinished();
  const answers = [first, await ask(), await ask()];
  client.close();
  expect(unfinished).toMatchObject([{ consumer: 'Billing.handle', key: 'm1' }]);
  expect([answers, keys, await t.charges()]).toEqual([['failed', 1, 1], [keys[0], keys[0]], 1]);
});
