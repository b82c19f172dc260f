import { LocalPostgres, queryOnce } from '../../libs/local-postgres/src/index.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, until } from '../support/waiting.js';
import { UNAVAILABLE } from './tools.js';

// Both servers are behind one address, as they are behind a name that a failover moves.
let primary, standby, proxy, t;

const start = (typeorm) =>
  oneApp({
    database: { url: proxy.url, directUrl: primary.url },
    typeorm,
    route: { required: false },
  });

beforeAll(async () => {
  primary = await LocalPostgres.start({ settings: { fsync: 'off' } });
  proxy = await TcpProxy.start(primary.url);
  await (await start({ synchronize: true })).close();
  standby = await primary.startStandby();
});
beforeEach(async () => {
  proxy.pointAt(primary.url);
  t = await start();
  await t.reset();
});
afterEach(closeApps);
afterAll(() => Promise.all([proxy?.stop(), standby?.stop(), primary?.stop()]));

const REQUESTS = [
  ['a keyed request', newKey],
  ['a request with no key', () => null],
];

/** Every open connection is cut, and the app has noticed. */
async function moveTo(server) {
  proxy.pointAt(server.url);
  proxy.cutAll();
  await until(() => t.dataSource.driver.master.totalCount === 0);
}

describe('on a standby', () => {
  test.each(REQUESTS)(
    '%s starts no handler, and the next finds the primary',
    async (_, makeKey) => {
      const key = makeKey();
      await moveTo(standby);
      expect(await t.post('/run', { key })).toMatchObject(UNAVAILABLE);
      expect(await t.post('/run', { key })).toMatchObject(UNAVAILABLE);
      expect(t.script.runs).toBe(0);

      // Nothing is cut this time, so the app gets away only by closing its connections itself.
      proxy.pointAt(primary.url);
      const connections =
        "SELECT FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
      await until(async () => (await queryOnce(standby.url, connections)).length === 0);
      expect([(await t.post('/run', { key })).status, await t.charges()]).toEqual([201, 1]);
    },
  );

  test('run() does not start its work', async () => {
    await moveTo(standby);
    let runs = 0;
    const running = t.idempotency.run({ consumer: 'job', key: newKey() }, () => ++runs);
    await expect(running).rejects.toMatchObject({ code: 'idempotency_unavailable' });
    expect(runs).toBe(0);
  });

  test('a pooled connection that still leads there is closed at its first use', async () => {
    await moveTo(standby);
    await t.dataSource.query('SELECT 1');
    proxy.pointAt(primary.url);
    const key = newKey();
    expect(await t.post('/run', { key })).toMatchObject(UNAVAILABLE);
    expect([(await t.post('/run', { key })).status, await t.charges()]).toEqual([201, 1]);
  });
});

describe('on a primary that is made read-only under its open connections', () => {
  async function setReadOnly(value) {
    await queryOnce(primary.url, `ALTER SYSTEM SET default_transaction_read_only = ${value}`);
    await queryOnce(primary.url, 'SELECT pg_reload_conf()');
    const show = () => queryOnce(primary.url, 'SHOW transaction_read_only');
    await until(async () => (await show())[0].transaction_read_only === value);
  }
  afterEach(() => setReadOnly('off'));

  test.each(REQUESTS)('%s starts no handler until it takes writes again', async (_, makeKey) => {
    const key = makeKey();
    await t.post('/run');
    await setReadOnly('on');
    expect(await t.post('/run', { key })).toMatchObject(UNAVAILABLE);
    expect(t.script.runs).toBe(1);
    await setReadOnly('off');
    expect([(await t.post('/run', { key })).status, await t.charges()]).toEqual([201, 2]);
  });

  test('no handler starts beside one that was already running', async () => {
    const held = gate();
    t.script.handler = ({ charges, run }) => run === 1 && held.pass().then(() => charges.save({}));
    const running = t.post('/run');
    await held.reached;
    await setReadOnly('on');
    const late = await t.post('/run');
    held.open();
    expect([late, await running]).toMatchObject([UNAVAILABLE, UNAVAILABLE]);
    expect([t.script.runs, await t.records()]).toEqual([1, 0]);
  });
});
