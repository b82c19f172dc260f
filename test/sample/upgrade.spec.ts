import { execFile } from 'node:child_process';
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import ts from 'typescript';
import { post } from '../../apps/demo/src/api-client.js';
import { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { payment } from '../../apps/demo/src/tries.js';
import { settlement } from '../chaos/operation.js';
import { createDatabase } from '../support/database.js';
import { buildRelease, RELEASE } from '../support/released.js';
import { until } from '../support/waiting.js';
import { openShop, refund } from './shop.js';

const run = promisify(execFile);

/** Compiles the released sample in `folder`, where it gets the released library. */
async function buildReleasedSample(folder) {
  const archive = join(folder, 'source.tar');
  await run('git', ['archive', '--output', archive, RELEASE, 'apps/payments', 'tsconfig.json']);
  await run('tar', ['-xf', archive, '-C', folder]);
  const { compilerOptions } = ts.readConfigFile(
    join(folder, 'tsconfig.json'),
    ts.sys.readFile,
  ).config;
  for (const file of ts.sys.readDirectory(folder, ['.ts'])) {
    const code = ts.transpile(await readFile(file, 'utf8'), {
      ...compilerOptions,
      module: 'es2022',
    });
    await writeFile(file.replace(/ts$/, 'js'), code);
  }
  return join(folder, 'apps/payments/src');
}

const cleanUps = [];
afterEach(async () => {
  while (cleanUps.length > 0) await cleanUps.pop()();
});

test('what the released sample stored is replayed, refunded and settled, and what it left ends', async () => {
  const folder = await mkdtemp(join(await buildRelease(), 'sample-'));
  cleanUps.push(() => rm(folder, { recursive: true }));
  const source = await buildReleasedSample(folder);
  const database = await createDatabase();
  const env = { DATABASE_URL: database.url };
  const command = [join(source, 'merchants/create-merchant.command.js'), 'Old shop'];
  const apiKey = (await run(process.execPath, command, { env })).stdout.trim();

  const released = await SampleProcess.start(env, join(source, 'main.js'));
  cleanUps.push(() => released.server.abort());
  const paying = { ...payment('old'), apiKey };
  const paid = await post(released.origin, paying);
  const { id, chargeId } = JSON.parse(paid.text);
  const refunding = { ...refund(id, 'old-refund', 1000), apiKey };
  const refunded = await post(released.origin, refunding);
  expect([paid.status, refunded.status]).toEqual([201, 201]);

  const flaky = (key) => ({ ...payment(key, { card: 'tok_flaky' }), apiKey });
  for (const key of ['retried', 'left'])
    expect((await post(released.origin, flaky(key))).status).toBe(502);

  const shop = await openShop({}, database);
  cleanUps.push(() => shop.close());
  expect(await shop.send(paying)).toMatchObject({ ...paid, replayed: true });
  expect(await shop.send(refunding)).toMatchObject({ ...refunded, replayed: true });
  expect((await shop.send({ ...refund(id, 'too-much', 1000), apiKey })).status).toBe(409);
  expect((await shop.send({ ...refund(id, 'new-refund', 900), apiKey })).status).toBe(201);
  expect((await shop.send(settlement('event', chargeId))).status).toBe(204);
  // The released process still works, on the migrated tables.
  const last = await post(released.origin, { ...refund(id, 'last-refund', 99), apiKey });
  expect(last.status).toBe(201);
  expect(await shop.get(id, apiKey)).toMatchObject({ status: 'settled', refunded: 1999 });

  const once = { orders: 1, charges: 1, booked: 1 };
  expect((await shop.send(flaky('retried'))).status).toBe(201);
  const settler = await SampleProcess.start({ ...shop.env, RESUME_AFTER_MS: '200' });
  cleanUps.push(() => settler.server.abort());
  await until(async () => (await shop.count('left')).booked);
  expect(await shop.send(flaky('left'))).toMatchObject({ status: 201, replayed: true });
  expect([await shop.count('retried'), await shop.count('left')]).toEqual([once, once]);
  expect(await shop.unfinished()).toEqual([]);
  expect(await shop.brokenRules()).toEqual([]);
});
