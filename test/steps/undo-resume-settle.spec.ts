import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { startShop } from './shop.js';
import { backwardTests } from './backward.suite.js';
import { forwardTests } from './forward.suite.js';
import { settleTests } from './settle.suite.js';

const encryption = { keys: [Buffer.alloc(32, 1).toString('base64')] };

describe.each([
  ['Postgres', {}],
  [
    'Postgres, sealed, at SERIALIZABLE and under Fastify',
    { route: { isolationLevel: 'SERIALIZABLE' }, platform: 'fastify', options: { encryption } },
  ],
  ['MemoryStore', { store: () => new MemoryStore() }],
])('on %s', (_, config) => {
  const t = { id: '', parts: [], isPostgres: !config.store, isSerializable: !!config.route };
  let count = 0;
  beforeAll(async () => void (t.shop = await startShop(config)));
  afterAll(() => t.shop.close());
  beforeEach(async () => {
    const { shop } = t;
    for (const entry of await shop.idempotency.unfinished()) await shop.idempotency.forget(entry);
    await shop.reset();
    [t.id, t.parts, shop.method, shop.route] = [`order ${++count}`, [], undefined, undefined];
    shop.at = (part) => void t.parts.push(part);
  });
  /** MemoryStore rolls nothing back. */
  t.expectRows = async (rows) => t.isPostgres && expect(await t.shop.rows(t.id)).toEqual(rows);

  describe('backward', () => backwardTests(t));
  describe('forward', () => forwardTests(t));
  describe('by a person', () => settleTests(t));
});
