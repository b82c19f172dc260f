// A Prisma app and the migration tools, set up as docs/data-layers.md says.
import { readdirSync, readFileSync } from 'node:fs';
import { appendFile, mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { idempotencyTablesSql } from 'nestjs-idempotency-keys';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { QUIET_PRISMA } from '../layers/prisma-client.js';
import { startAppProcess } from '../support/app-process.js';
import { createDatabase } from '../support/database.js';
import { send } from '../support/http-client.js';
import { run } from '../support/outside-install.js';
import { PRISMA } from './stacks.js';
import { buildApp, installedPackages } from './users-app.js';

const MANUAL = readFileSync('docs/data-layers.md', 'utf8');
const TIMEOUT_MS = 600_000;

// `npm ci` fetches it where it can. Only migrations need it, and no test downloads it.
const ENGINES = resolve('node_modules/@prisma/engines');
const engine = readdirSync(ENGINES).find((name) => name.startsWith('schema-engine'));

const hasKeys = async (url) =>
  (await queryOnce(url, `SELECT to_regclass('idempotency_keys') AS found`))[0].found !== null;

export function describePrismaApp(place) {
  let folder, url;

  const prisma = (database, ...args) => {
    const PRISMA_SCHEMA_ENGINE_BINARY = engine ? join(ENGINES, engine) : process.execPath;
    const env = { ...QUIET_PRISMA, PRISMA_SCHEMA_ENGINE_BINARY, DATABASE_URL: database };
    const settings = Object.entries(env).map((pair) => pair.join('='));
    const command = ['node_modules/.bin/prisma', ...args, '--schema', 'src/schema.prisma'];
    return run(folder, 'env', ...settings, ...command);
  };
  const configure = (config) =>
    writeFile(
      join(folder, 'prisma.config.ts'),
      `import { defineConfig, env } from 'prisma/config';\n${config}`,
    );
  const MANUALS_CONFIG = /export default defineConfig[^`]*/.exec(MANUAL)[0];

  async function charge(database, ...requests) {
    const app = await startAppProcess([join(folder, 'dist/main.js')], { DATABASE_URL: database });
    const answers = [];
    try {
      for (const [key, amount] of requests)
        answers.push(await send(`${app.url}/charges`, { key, body: { amount } }));
    } finally {
      await app.server.abort();
    }
    return answers.map(({ status, replayed }) => [status, replayed]);
  }

  beforeAll(async () => {
    const { workspace, tarball } = place();
    folder = join(workspace, 'prisma');
    ({ url } = await createDatabase());
    await buildApp(folder, 'prisma-app', PRISMA, tarball, () => prisma(url, 'generate'));
  }, TIMEOUT_MS);

  beforeEach(() => configure(MANUALS_CONFIG));

  test('installs no other data layer', async () => {
    const installed = await installedPackages(folder);
    expect(installed.filter((name) => /typeorm|drizzle|kysely/.test(name))).toEqual([]);
  });

  test('commits a charge with its answer, and undoes one that is declined', async () => {
    await queryOnce(url, 'CREATE TABLE charges (id serial PRIMARY KEY, amount int NOT NULL)');
    expect(await charge(url, ['a', 5], ['a', 5], ['b', 500])).toEqual([
      [201, false],
      [201, true],
      [402, false],
    ]);
    expect(await queryOnce(url, 'SELECT amount FROM charges')).toEqual([{ amount: 5 }]);
  });

  (engine ? test : test.skip).each(['the module', 'a migration'])(
    'prisma migrate keeps the tables that %s has created, and sees no drift',
    async (creator) => {
      const { url } = await createDatabase();
      const migrations = join(folder, 'src/migrations');
      await rm(migrations, { recursive: true, force: true });
      if (creator === 'a migration') {
        await mkdir(join(migrations, '0_idempotency'), { recursive: true });
        await writeFile(join(migrations, '0_idempotency/migration.sql'), idempotencyTablesSql());
      }
      await prisma(url, 'migrate', 'dev', '--name', 'first');
      expect(await charge(url, ['a', 5])).toEqual([[201, false]]);

      const model = creator === 'a migration' ? 'Refund' : 'Payout';
      await appendFile(join(folder, 'src/schema.prisma'), `\nmodel ${model} {\n id Int @id\n}\n`);
      expect(await prisma(url, 'migrate', 'dev', '--name', 'second')).toMatch(/in sync/);
      await prisma(url, 'migrate', 'deploy');
      await prisma(url, 'db', 'push');
      expect(await charge(url, ['a', 5])).toEqual([[201, true]]);

      // Without the manual's setting, Prisma does want them gone.
      await configure(`export default defineConfig({ datasource: { url: env('DATABASE_URL') } })`);
      await expect(prisma(url, 'db', 'push')).rejects.toThrow(/drop the `idempotency_keys` table/);
    },
    TIMEOUT_MS,
  );
}

export function describeDrizzleKit() {
  test.each([
    ["keeps the tables with the manual's setting", /tablesFilter: \[.*?\]/.exec(MANUAL)[0], true],
    ['drops them without it', '', false],
  ])('push %s', async (_, setting, areKept) => {
    const { url } = await createDatabase();
    await queryOnce(url, `CREATE TABLE charges (id int); ${idempotencyTablesSql()}`);
    // Inside the checkout, so that the schema finds Drizzle.
    const folder = await mkdtemp(resolve('build/drizzle-'));
    try {
      await writeFile(
        join(folder, 'schema.ts'),
        `import { integer, pgTable } from 'drizzle-orm/pg-core';
         export const charges = pgTable('charges', { id: integer(), amount: integer() });`,
      );
      await writeFile(
        join(folder, 'drizzle.config.ts'),
        `export default { dialect: 'postgresql', schema: 'schema.ts', dbCredentials: { url: '${url}' }, ${setting} };`,
      );
      await run(folder, resolve('node_modules/.bin/drizzle-kit'), 'push');
    } finally {
      await rm(folder, { recursive: true });
    }
    expect(await queryOnce(url, 'SELECT amount FROM charges')).toEqual([]);
    expect(await hasKeys(url)).toBe(areKept);
  });
}
