import { availableParallelism } from 'node:os';

const source = '<rootDir>/libs/idempotency/src';

/** Tests that need more than Node, or take long. Every other spec file is part of `npm test`. */
const APART = {
  redis: ['redis/**/*.spec.ts', '**/*.redis.spec.ts'],
  brokers: ['brokers/**/*.spec.ts'],
  cluster: ['cluster/**/*.spec.ts'],
  packaging: ['packaging/**/*.spec.ts'],
};

/** What a pooler can affect: locks, sessions and connections. The long form sends it all the rest too. */
const THROUGH_PGBOUNCER = [
  '**/*.pgbouncer.spec.ts',
  '{layers,load,steps}/*.spec.ts',
  'existing/{failed-statements,hand-overs,interceptors,late-work,reads,session-state,shared-locks}.spec.ts',
  'faults/!(read-only).spec.ts',
  'format/{format-?,format-2-sealed,vectors}.spec.ts',
  'postgres/!(leaks).spec.ts',
];

const { TEST_LONG, TEST_PGBOUNCER } = process.env;

const project = (displayName, included, excluded = []) => ({
  displayName,
  testMatch: [
    ...included.map((glob) => `<rootDir>/test/${glob}`),
    ...excluded.map((glob) => `!**/test/${glob}`),
  ],
  roots: ['<rootDir>/test'],
  // TypeORM keeps its entity metadata on the global object, and reads it while a file is torn down.
  testEnvironmentOptions: { globalsCleanup: 'off' },
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['ts-jest', { useESM: true }] },
  moduleNameMapper: {
    // @fastify/middie requires an ES module, which Jest cannot load before Node 24.9. Nest's copy is CommonJS.
    '^path-to-regexp$': '<rootDir>/node_modules/path-to-regexp',
    // So does @fastify/static, which Mercurius loads for a page that no test asks for.
    '^content-disposition$': '<rootDir>/node_modules/content-disposition',
    '^nestjs-idempotency-keys$': `${source}/index.ts`,
    '^nestjs-idempotency-keys/redis$': `${source}/redis/index.ts`,
    '^nestjs-idempotency-keys/(client|testing)$': `${source}/$1/index.ts`,
    '^(\\.{1,2}/.*)\\.js$': '$1',
  },
  globalSetup: '<rootDir>/test/support/global-setup.js',
  globalTeardown: '<rootDir>/test/support/global-teardown.js',
});

export default {
  testTimeout: 60_000,
  testSequencer: '<rootDir>/test/support/sequencer.js',
  // The tests often wait for a server, so no core is kept free. More would use up its connections.
  maxWorkers: Math.min(availableParallelism() + 1, 4),
  projects: [
    project('default', TEST_PGBOUNCER && !TEST_LONG ? THROUGH_PGBOUNCER : ['**/*.spec.ts'], [
      ...Object.values(APART).flat(),
      ...(TEST_PGBOUNCER ? [] : ['**/*.pgbouncer.spec.ts']),
    ]),
    ...Object.entries(APART).map(([name, globs]) => project(name, globs)),
  ],
};
