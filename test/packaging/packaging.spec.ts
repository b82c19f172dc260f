import { mkdir, readdir, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { startAppProcess } from '../support/app-process.js';
import { createDatabase } from '../support/database.js';
import { newKey, send } from '../support/http-client.js';
import {
  copyCheckout,
  install,
  LIBRARY,
  nestPackages,
  outsideFolder,
  pack,
  run,
} from '../support/outside-install.js';
import { startRedis } from '../support/redis.js';
import { GRAPHQL, NEST_10, NEST_11, NEST_12, PG_NATIVE, REDIS_ONLY } from './stacks.js';
import { describeDrizzleKit, describePrismaApp } from './data-layers.suite.js';
import { describeRunningApp } from './running-app.suite.js';
import { describeTarball } from './tarball.suite.js';
import { buildApp, installedPackages } from './users-app.js';

const INSTALL_TIMEOUT_MS = 600_000;

let workspace, checkout, tarball;

async function exportedNames(entryPoint) {
  return Object.keys(await import(LIBRARY + entryPoint)).sort();
}

beforeAll(async () => {
  workspace = await outsideFolder();
  checkout = await copyCheckout(join(workspace, 'checkout'));
  // What an incremental build leaves behind when a source file is deleted.
  await mkdir(join(checkout, 'dist/esm'), { recursive: true });
  await writeFile(join(checkout, 'dist/esm/stale.js'), '');
  tarball = await pack(checkout);
}, INSTALL_TIMEOUT_MS);

afterAll(() => rm(workspace, { recursive: true }), INSTALL_TIMEOUT_MS);

describe('the tarball', () => describeTarball(() => tarball));

describe.each([NEST_10, NEST_11, NEST_12])('$name', (stack) => {
  let folder;

  beforeAll(() => {
    folder = join(workspace, stack.name.replace(/\W+/g, '-'));
    return buildApp(folder, 'postgres-app', stack, tarball);
  }, INSTALL_TIMEOUT_MS);

  test('installs no Redis client', async () => {
    const installed = await installedPackages(folder);
    expect(installed).toContain(LIBRARY);
    expect(installed).not.toContain('ioredis');
  });

  test('loads all four entry points', async () => {
    const expected = [];
    for (const path of ['', '/client', '/redis', '/testing']) {
      expected.push(await exportedNames(path));
    }
    expect(JSON.parse(await run(folder, 'node', 'dist/entry-points.js'))).toEqual(expected);
  });

  if (stack.dependencies.jest) {
    test("loads in the app's own Jest", async () => {
      const results = JSON.parse(await run(folder, 'node_modules/.bin/jest', '--json'));
      expect(results).toMatchObject({ success: true, numPassedTests: 1 });
    }, 120_000);
  }

  describe.each(['express', 'fastify'])('on %s', (platform) =>
    describeRunningApp(() => folder, platform),
  );
});

describe('an app with pg-native', () => {
  const folder = () => join(workspace, 'pg-native');

  beforeAll(() => buildApp(folder(), 'postgres-app', PG_NATIVE, tarball), INSTALL_TIMEOUT_MS);

  test('gets the native client from TypeORM', async () => {
    const script = `const { driver } = new (require('typeorm').DataSource)({ type: 'postgres' });
                    console.log(driver.postgres === require('pg').native)`;
    expect(await run(folder(), 'node', '-e', script)).toBe('true\n');
  });

  describe('on express', () => describeRunningApp(folder, 'express'));
});

describe('a Prisma app', () => describePrismaApp(() => ({ workspace, tarball })));

describe('drizzle-kit', describeDrizzleKit);

describe('an app with the Redis store alone', () => {
  let folder, redis, app;

  beforeAll(async () => {
    folder = join(workspace, 'redis-only');
    await buildApp(folder, 'redis-app', REDIS_ONLY, tarball);
    redis = await startRedis();
    app = await startAppProcess([join(folder, 'dist/main.js')], { REDIS_URL: redis.url });
  }, INSTALL_TIMEOUT_MS);

  afterAll(async () => {
    await app?.server.abort();
    await redis?.stop();
  });

  test('installs none of the other optional peers', async () => {
    const optional = [
      'ioredis',
      'typeorm',
      'pg',
      '@nestjs/microservices',
      '@nestjs/graphql',
      'graphql',
      'class-transformer',
      'typeorm-transactional',
      '@prisma/client',
      'drizzle-orm',
      'kysely',
    ];
    const installed = await installedPackages(folder);
    expect(optional.filter((name) => installed.includes(name))).toEqual(['ioredis']);
  });

  test('runs the handler once for each key', async () => {
    const repeated = newKey();
    const sent = [];
    for (const key of [repeated, repeated, newKey()]) {
      sent.push((await send(`${app.url}/emails`, { key })).json.sent);
    }
    expect(sent).toEqual([1, 1, 2]);
  });
});

describe('a GraphQL app on the lowest @nestjs/graphql', () => {
  let folder;

  beforeAll(() => {
    folder = join(workspace, 'graphql');
    return buildApp(folder, 'graphql-app', GRAPHQL, tarball);
  }, INSTALL_TIMEOUT_MS);

  test('replays a mutation in another process, and refuses with a code', async () => {
    const { url } = await createDatabase();
    const answers = [];
    for (const amounts of [[5], [5, 6]]) {
      const app = await startAppProcess([join(folder, 'dist/main.js')], { DATABASE_URL: url });
      try {
        for (const amount of amounts) {
          const query = `mutation { charge(amount: ${amount}) { ... on Charge { id createdAt } } }`;
          answers.push((await send(`${app.url}/graphql`, { key: 'k', body: { query } })).json);
        }
      } finally {
        await app.server.abort();
      }
    }
    const first = { data: { charge: { id: 1, createdAt: expect.stringMatching(/Z$/) } } };
    const refused = { errors: [{ extensions: { code: 'idempotency_key_reused' } }] };
    expect(answers).toMatchObject([first, answers[0], refused]);
  });
});

test(
  'a git URL builds and installs the library',
  async () => {
    const git = (...args) => run(checkout, 'git', ...args);
    await git('init');
    await git('add', '.');
    await git('-c', 'user.name=test', '-c', 'user.email=test@example.com', 'commit', '-m', 'Copy');
    const folder = join(workspace, 'from-git');
    const dependencies = {
      ...nestPackages('12', 'common', 'core'),
      [LIBRARY]: `git+file://${checkout}`,
    };
    // npm 12 installs from git only when told to.
    await install(folder, { dependencies }, '--allow-git=root');

    const script = `import('${LIBRARY}').then((all) => console.log(JSON.stringify(Object.keys(all))))`;
    expect(JSON.parse(await run(folder, 'node', '-e', script))).toEqual(await exportedNames(''));
    expect(await readdir(join(folder, 'node_modules', LIBRARY, 'dist'))).toEqual(['cjs', 'esm']);
  },
  INSTALL_TIMEOUT_MS,
);
