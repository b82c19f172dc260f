const source = '<rootDir>/libs/idempotency/src';

const project = (displayName, folders) => ({
  displayName,
  testMatch: folders.map((folder) => `<rootDir>/test/${folder}/**/*.spec.ts`),
  roots: ['<rootDir>/test'],
  // TypeORM keeps its entity metadata on the global object, and reads it while a file is torn down.
  testEnvironmentOptions: { globalsCleanup: 'off' },
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['ts-jest', { useESM: true }] },
  moduleNameMapper: {
    // @fastify/middie requires an ES module, which Jest cannot load before Node 24.9. Nest's copy is CommonJS.
    '^path-to-regexp$': '<rootDir>/node_modules/path-to-regexp',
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
  projects: [
    project('default', [
      'unit',
      'http',
      'postgres',
      'messages',
      'apps',
      'client',
      'kit',
      'sample',
      'docs',
    ]),
    project('redis', ['redis']),
    project('brokers', ['brokers']),
    project('cluster', ['cluster']),
    project('packaging', ['packaging']),
  ],
};
