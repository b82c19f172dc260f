// Both libraries patch or load in ways that Jest's sandbox does not allow, so each gets a process.
import assert from 'node:assert/strict';
import { createRequire } from 'node:module';
import { ForbiddenException } from '@nestjs/common';
import { Exclude } from 'class-transformer';
import { DataSource } from 'typeorm';
import { Charge } from '../support/charge.entity.js';
import { oneApp } from '../support/suite.js';
import { sleep, until } from '../support/waiting.js';

const LIBRARIES = {
  async 'typeorm-transactional'() {
    const library = await import('typeorm-transactional');
    library.initializeTransactionalContext({ storageDriver: library.StorageDriver.AUTO });
    const setUp = (app) => void library.addTransactionalDataSource(app.get(DataSource));
    const t = await oneApp({ setUp });
    return {
      t,
      library,
      within: (propagation, work) => library.runInTransaction(work, { propagation }),
      save: (reference) => t.dataSource.getRepository(Charge).save({ reference }),
    };
  },
  async '@nestjs-cls/transactional'() {
    const { ClsModule } = await import('nestjs-cls');
    const library = await import('@nestjs-cls/transactional');
    const { TransactionalAdapterTypeOrm } =
      await import('@nestjs-cls/transactional-adapter-typeorm');
    const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: DataSource });
    const plugins = [new library.ClsPluginTransactional({ adapter })];
    const t = await oneApp({ imports: [ClsModule.forRoot({ global: true, plugins })] });
    const host = t.app.get(library.TransactionHost);
    return {
      t,
      within: (propagation, work) =>
        propagation ? host.withTransaction(propagation, work) : host.withoutTransaction(work),
      save: (reference) => host.tx.save(Charge, { reference }),
    };
  },
};
const { t, library, within, save } = await LIBRARIES[process.argv[2]]();

// The other package that the library loads by its path, which each build does in its own way.
assert.match(import.meta.resolve('nestjs-idempotency-keys'), new RegExp(`/${process.argv[3]}/`));
class Card {
  brand = 'visa';
  @Exclude() number = '4242';
}
const { result } = await t.idempotency.run({ consumer: 'cards', key: 1 }, () => new Card());
assert.deepEqual({ ...result }, { brand: 'visa' });

const decline = () => Promise.reject(new ForbiddenException());
const rows = async () =>
  (await t.sql('SELECT reference FROM charges ORDER BY 1')).map((row) => row.reference);

async function check(path, handler, expected, label) {
  await t.reset();
  t.script.handler = handler;
  const { status } = await t.post(path);
  assert.deepEqual([status, ...(await rows())], expected, `${label} on ${path}`);
}

const audit = (propagation) => within(propagation, () => save('audit'));
const declinedWithAudit = (propagation) =>
  within('REQUIRED', async () => {
    await save('payment');
    await audit(propagation);
    await decline();
  });

for (const path of ['/plain', '/run']) {
  for (const wish of ['REQUIRES_NEW', 'NOT_SUPPORTED']) {
    await check(path, () => declinedWithAudit(wish), [403, 'audit'], wish);
    await check(path, () => declinedWithAudit(wish).catch(() => {}), [201, 'audit'], wish);
  }
  await check(path, () => declinedWithAudit('SUPPORTS'), [403], 'SUPPORTS');
  const failingAudit = () =>
    within('REQUIRED', async () => {
      await save('payment');
      await within('REQUIRES_NEW', () => save('audit').then(decline)).catch(() => {});
    });
  await check(path, failingAudit, [201, 'payment'], 'a failing REQUIRES_NEW');
  const twoDeep = () =>
    within('REQUIRED', () => within('REQUIRES_NEW', () => declinedWithAudit('REQUIRES_NEW')));
  await check(path, twoDeep, [403, 'audit'], 'REQUIRES_NEW in REQUIRES_NEW');
}
for (const content of ['REQUIRED', 'SUPPORTS']) {
  await check('/run', () => audit(content).then(decline), [403], `an outermost ${content}`);
}

if (library) await checkHooks();
else {
  for (const wish of ['REQUIRES_NEW', 'NOT_SUPPORTED', 'NEVER', undefined]) {
    await check('/run', () => audit(wish).then(decline), [403, 'audit'], `an outermost ${wish}`);
  }
  const loaded = Object.keys(createRequire(import.meta.url).cache);
  assert.ok(!loaded.some((file) => file.includes('node_modules/typeorm-transactional/')));
}
await t.close();
console.log('kept');

async function checkHooks() {
  let heard;
  const listen = () => {
    library.runOnTransactionCommit(() => heard.push(rows().then((all) => `commit: ${all}`)));
    library.runOnTransactionRollback((error) => heard.push(`rollback: ${!!error}`));
    library.runOnTransactionComplete((error) => heard.push(`complete: ${!!error}`));
  };
  const pay = () => within('REQUIRED', () => (listen(), save('payment'))).then(() => sleep(50));
  const hears = async (path, handler, expected, events) => {
    heard = [];
    await check(path, handler, expected, 'hooks');
    await until(() => heard.length >= 2);
    assert.deepEqual(await Promise.all(heard), events);
  };
  const undone = ['rollback: true', 'complete: true'];

  for (const path of ['/plain', '/run']) {
    await hears(path, pay, [201, 'payment'], ['commit: payment', 'complete: false']);
    const fail = () => within('REQUIRED', () => (listen(), decline())).catch(() => {});
    await hears(path, fail, [201], undone);
    const audited = () =>
      within('REQUIRED', () =>
        within('REQUIRES_NEW', () => (listen(), save('audit'))).then(decline),
      );
    await hears(path, audited, [403, 'audit'], ['commit: audit', 'complete: false']);

    await t.reset();
    t.script.handler = () =>
      within('REQUIRED', async () => library.runOnTransactionCommit(() => save('receipt')));
    assert.equal((await t.post(path)).status, 201);
    await until(async () => (await rows()).includes('receipt'));
  }
  await hears('/run', () => pay().then(decline), [403], undone);
}
