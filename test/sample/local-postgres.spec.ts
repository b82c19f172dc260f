import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, realpath, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { LocalPostgres, queryOnce } from '../../libs/local-postgres/src/index.js';

test('data in a folder that only its owner can enter survives a crash and a stop', async () => {
  const closedFolder = await mkdtemp(join(tmpdir(), 'closed-'));
  const dataDir = join(closedFolder, 'data');
  const first = await LocalPostgres.start({ dataDir });
  await queryOnce(first.url, 'CREATE TABLE kept AS SELECT 1 AS n');
  await expect(LocalPostgres.start({ dataDir })).rejects.toThrow('Already running');
  await first.crash();
  await first.stop();

  const second = await LocalPostgres.start({ dataDir });
  expect(await queryOnce(second.url, 'TABLE kept')).toEqual([{ n: 1 }]);
  await second.stop();
  for (const folder of [await realpath(dataDir), closedFolder])
    await rm(folder, { recursive: true, force: true });
});

test('with no Postgres on the PATH the embedded one runs, and it dies with its owner', async () => {
  const program = `
    const { LocalPostgres } = await import('./build/libs/local-postgres/src/index.js');
    console.log((await LocalPostgres.start()).url);`;
  const owner = spawn(process.execPath, ['--input-type=module', '-e', program], {
    env: { PATH: '' },
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const url = String(await once(owner.stdout, 'data')).trim();
  const [server] = await queryOnce(
    url,
    `SELECT current_setting('server_version') AS version, current_setting('data_directory') AS data`,
  );
  owner.kill('SIGKILL');
  expect(server.version).toMatch(/^18\./);

  const ask = () =>
    queryOnce(url, 'SELECT 1').then(
      () => 'alive',
      (error) => error.code,
    );
  for (let tries = 0; tries < 100 && (await ask()) !== 'ECONNREFUSED'; tries++) await sleep(100);
  expect(await ask()).toBe('ECONNREFUSED');
  await rm(join(server.data, '..'), { recursive: true, maxRetries: 3 });
});
