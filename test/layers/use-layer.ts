import { IdempotencyService } from 'nestjs-idempotency-keys';
import pg from 'pg';
import { logger, logs } from '../support/app.js';
import { createDatabase } from '../support/database.js';
import { send } from '../support/http-client.js';
import { ADAPTERS, TABLES } from './adapters.js';
import { listen } from './app.js';

/** One app on a layer for the enclosing `describe`, emptied before each test. */
export function useLayer(name) {
  const t = { name };
  let app, observer, handler;

  // The tests look through a connection of their own, so they see only what is committed.
  t.sql = async (text, values) => (await observer.query(text, values)).rows;
  t.references = async () =>
    (await t.sql('SELECT reference FROM charges ORDER BY 1')).map((row) => row.reference);
  t.reset = () => t.sql('DELETE FROM lines; DELETE FROM charges');

  /** Sends a request that `handle(body)` answers. */
  t.post = (handle, { path = '/run', ...request } = {}) => {
    handler = handle;
    return send(t.url + path, request);
  };

  beforeAll(async () => {
    t.database = await createDatabase();
    observer = new pg.Pool({ connectionString: t.database.directUrl, max: 2 });
    await t.sql(TABLES);
    Object.assign(t, await ADAPTERS[name](t.database.url, 10));
    app = await listen({ options: t.options, handle: (body) => handler(body), logger });
    Object.assign(t, { url: await app.getUrl(), idempotency: app.get(IdempotencyService) });
  });

  beforeEach(() => ((logs.length = 0), t.reset()));

  afterAll(async () => {
    await app?.close();
    await Promise.all([t.close?.(), observer?.end()]);
  });
  return t;
}
