import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { newKey } from '../support/http-client.js';
import { IS_LONG } from '../support/long-form.js';
import { closeApps, useApp } from '../support/suite.js';
import { endings } from './endings.suite.js';
import { misuse } from './misuse.suite.js';
import { resuming } from './resuming.suite.js';
import { transactions } from './transactions.suite.js';
import { unfinished } from './unfinished.suite.js';

describe.each([
  ['Postgres', {}],
  [
    'Postgres at SERIALIZABLE, under Fastify',
    { route: { isolationLevel: 'SERIALIZABLE' }, platform: 'fastify' },
  ],
  ['a pool of one', { typeorm: { poolSize: 1 } }],
  ['MemoryStore', { store: () => new MemoryStore() }],
])('on %s', (_, config) => {
  const t = useApp(config);
  beforeEach(() => {
    t.key = newKey();
    t.unfinished = () => t.idempotency.unfinished({ olderThanMs: 0 });
  });
  afterEach(async () => {
    for (const entry of await t.unfinished()) await t.idempotency.forget(entry);
  });

  describe('resuming', () => resuming(t));
  if (config.typeorm || (config.platform && !IS_LONG)) return;
  describe('misuse', () => misuse(t));
  describe('unfinished operations', () => unfinished(t));
  if (!config.store) describe('transactions', () => transactions(t));
});

describe('other endings', () => {
  afterEach(closeApps);
  endings();
});
