import { execFile, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { DataSource } from 'typeorm';
import { post } from '../../apps/demo/src/api-client.js';
import { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { payment } from '../../apps/demo/src/tries.js';
import { dataSourceOptions } from '../../apps/payments/src/database/data-source.js';
import { freePort, queryOnce, temporaryFolder } from '../../libs/local-postgres/src/index.js';
import { settlement } from '../chaos/operation.js';
import { createDatabase } from '../support/database.js';
import { inLongForm, IS_LONG } from '../support/long-form.js';
import { until } from '../support/waiting.js';

const MAIN = 'build/apps/payments/src/main.js';
const run = promisify(execFile);
const node = (args, env = {}) =>
  run(process.execPath, args, { env: { PATH: process.env.PATH, ...env } });

const samples = [];
afterEach(() => Promise.all(samples.splice(0).map(({ server }) => server.stop())));

async function start(env) {
  const sample = await SampleProcess.start(env, MAIN);
  samples.push(sample);
  return sample;
}

function printed({ server }, pattern) {
  const find = () => pattern.exec(server.output)[0];
  return server.ready(async () => find()).then(find);
}

test('the printed curl line pays once; Ctrl-C stops everything; the data survives', async () => {
  const folder = await temporaryFolder();
  const sample = await start({ DATA_DIR: join(folder, 'postgres') });
  const curl = async () => (await run('sh', ['-c', await printed(sample, /^curl .*/m)])).stdout;
  const bodyOf = (answer) => answer.split('\r\n\r\n')[1];
  const first = await curl();
  expect(first).toContain('201 Created');

  const databaseUrl = await printed(sample, /postgres:\/\/\S+/);
  const [{ body }] = await queryOnce(databaseUrl, 'SELECT body FROM idempotency_keys');
  expect(String(body)).not.toContain('succeeded');
  await expect(queryOnce(databaseUrl.replace(/:\w+@/, ':wrong@'), 'SELECT 1')).rejects.toThrow(
    'password',
  );
  await expect(node([MAIN], { DATA_DIR: join(folder, 'postgres') })).rejects.toThrow(
    'Already running',
  );
  const samePort = { DATABASE_URL: databaseUrl, PORT: new URL(sample.origin).port };
  await expect(node([MAIN], samePort)).rejects.toThrow('Set PORT');
  sample.server.signal('SIGINT');
  expect(await sample.server.stop('SIGINT')).toBe(0);
  await expect(queryOnce(databaseUrl, 'SELECT 1')).rejects.toThrow('ECONNREFUSED');

  await sample.restart();
  const second = await curl();
  expect(second).toMatch(/Idempotent-Replayed: true/i);
  expect(bodyOf(second)).toBe(bodyOf(first));
  await sample.server.stop();
  await rm(folder, { recursive: true });
});

test.each(['SIGTERM', ...inLongForm('SIGINT')])(
  '%s sent to npm alone stops `npm start`',
  async (signal) => {
    const [PORT, { url }] = [await freePort(), await createDatabase()];
    // The flag skips the build, which other tests are running from.
    const npm = spawn('npm', ['start', '--ignore-scripts'], {
      env: { PATH: process.env.PATH, PORT, DATABASE_URL: url, npm_config_update_notifier: false },
      detached: true,
    });
    let [output, isClosed] = ['', false];
    npm.stdout.on('data', (text) => (output += text));
    // The app shares npm's output, so this waits for both.
    const closed = once(npm, 'close').finally(() => (isClosed = true));
    try {
      await until(() => output.includes('Payments API'), 40_000);
      npm.kill(signal);
      await until(() => isClosed);
    } finally {
      if (!isClosed) process.kill(-npm.pid, 'SIGKILL');
    }
    expect(await closed).toEqual([0, null]);
    await expect(fetch(`http://127.0.0.1:${PORT}`)).rejects.toThrow('fetch failed');
  },
);

test('with DATABASE_URL, instances start together and know no demo credentials', async () => {
  const env = { DATABASE_URL: (await createDatabase()).url };
  const [{ origin }, second] = await Promise.all([start(env), start(env)]);
  expect((await post(origin, { ...payment('k'), apiKey: 'demo_key' })).status).toBe(401);
  expect((await post(origin, settlement('e', randomUUID(), 'demo_secret'))).status).toBe(503);

  const command = 'build/apps/payments/src/merchants/create-merchant.command.js';
  const apiKey = (await node([command, 'A shop'], env)).stdout.trim();
  const call = { ...payment('k'), apiKey };
  expect((await post(origin, { ...call, path: '/unprotected/payments' })).status).toBe(404);
  expect((await post(origin, call)).status).toBe(201);
  await expect(
    second.dieDuring({ ...call, key: 'k2' }, 'before the answer commits'),
  ).rejects.toThrow('lived to answer 201');
  expect((await post(origin, { path: '/demo/unfinished', body: {} })).status).toBe(404);
  expect(second.server.output).toContain('set ENCRYPTION_KEYS');
});

test.each([
  [{ DATABASE_URL: 'mysql://127.0.0.1/shop' }, 'DATABASE_URL must start with postgres://'],
  [{ DATABASE_URL: 'postgres://127.0.0.1:1/shop', PORT: 'http' }, 'PORT must be an integer'],
])('the setting %j is refused by name', async (env, message) => {
  await expect(node([MAIN], env)).rejects.toThrow(message);
});

test('the migrations match the entities, and can be reverted', async () => {
  const { url } = await createDatabase();
  const typeorm = (...args) =>
    node(['node_modules/typeorm/cli.js', '-d', 'build/ormconfig.js', ...args], {
      DATABASE_URL: url,
    });
  await typeorm('migration:run');
  expect((await typeorm('migration:generate', '--check', 'unused')).stdout).toContain('No changes');

  const dataSource = await new DataSource(dataSourceOptions(url)).initialize();
  for (let left = dataSource.migrations.length; left > 1; left--)
    await dataSource.undoLastMigration();
  await dataSource.destroy();
  const tables = await queryOnce(url, 'SELECT relname FROM pg_stat_user_tables ORDER BY 1');
  expect(tables).toEqual([{ relname: 'idempotency_keys' }, { relname: 'migrations' }]);
});

// .ci/run runs the demo as a command.
(IS_LONG ? test : test.skip)(
  'the demo finds every count right',
  async () => {
    const { stdout } = await node(['build/apps/demo/src/main.js']);
    expect(stdout.match(/^ok /gm)).toHaveLength(25);
    expect(stdout).toContain('the payment is settled');
  },
  300_000,
);
