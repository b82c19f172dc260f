import pg from 'pg';
import { createDatabase } from '../support/database.js';
import { send } from '../support/http-client.js';
import { ADAPTERS } from './adapters.js';
import { listen } from './app.js';

export function startUpTests() {
  const opened = [];
  let url;
  const open = async (name) => opened[opened.push(await ADAPTERS[name](url, 3)) - 1];
  const start = async (options, providers?) => (await listen({ options, providers })).close();

  beforeAll(async () => void ({ url } = await createDatabase()));
  afterEach(() => Promise.all(opened.splice(0).map((layer) => layer.close())));

  test.each(['Prisma', 'Drizzle', 'Kysely'])(
    'refuses a %s client on another pool',
    async (name) => {
      const [{ pool }, { client }] = [await open('pg'), await open(name)];
      await expect(start({ pool, clients: [client] })).rejects.toThrow(
        `clients[0], a ${name} client, does not reach the request's transaction`,
      );
    },
  );

  test.each([
    ['is a provider', (client) => client],
    ['is extended', (client) => client.$extends({})],
    ['is held by a provider', (client) => ({ client })],
  ])('refuses a Prisma client on the pool that %s and is not listed', async (_, provide) => {
    const { pool, client } = await open('Prisma');
    const providers = [{ provide: 'prisma', useValue: provide(client) }];
    await expect(start({ pool }, providers)).rejects.toThrow('Add it to "clients"');
    await start({ pool, clients: [client.$extends({})] }, providers);
  });

  test('leaves a Prisma client on another pool alone', async () => {
    const [{ pool }, { client }] = [await open('pg'), await open('Prisma')];
    await expect(
      start({ pool }, [{ provide: 'prisma', useValue: client }]),
    ).resolves.toBeUndefined();
  });

  test('refuses a Prisma client whose batches it cannot keep apart', async () => {
    const { options, client } = await open('Prisma');
    const handler = client._requestHandler;
    const { dataloader } = handler;
    handler.dataloader = { request: (query) => dataloader.request(query) };
    await expect(start(options)).rejects.toThrow(
      'batches queries in a way that could mix requests',
    );
  });

  test.each([
    [() => ({ pool: new pg.Client() }), /"pool" must be a pg.Pool/],
    [(pool) => ({ pool, clients: pool }), /"clients" must be a list/],
    [
      (pool) => ({ pool, clients: [undefined] }),
      /clients\[0\] is no Prisma, Drizzle or Kysely client/,
    ],
    [() => ({ clients: [] }), /"clients" needs the "pool"/],
    [(pool) => ({ pool, dataSource: 'default' }), /"pool" or "dataSource", not both/],
  ])('refuses bad options: %#', async (optionsOf, message) => {
    await expect(start(optionsOf((await open('pg')).pool))).rejects.toThrow(message);
  });

  test('a client that was checked out before the start cannot bypass a request', async () => {
    const { pool } = await open('pg');
    const early = await pool.connect();
    const app = await listen({ options: { pool }, handle: () => early.query('SELECT') });
    const statuses = [];
    for (const path of ['/plain', '/run'])
      statuses.push((await send((await app.getUrl()) + path)).status);
    early.release();
    await app.close();
    expect(statuses).toEqual([201, 500]);
  });
}
