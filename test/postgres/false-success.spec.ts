import { Readable } from 'node:stream';
import fastifyCookie from '@fastify/cookie';
import { StreamableFile } from '@nestjs/common';
import { logs, PLATFORMS } from '../support/app.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { trigger } from '../support/trigger.js';
import { until } from '../support/waiting.js';

describe.each(PLATFORMS)(
  'the client never sees a success that was not committed, on %s',
  (platform) => {
    const t = useApp({
      platform,
      route: { maxResponseBytes: 1000 },
      setUp: (app) => platform === 'fastify' && app.register(fastifyCookie),
    });
    afterEach(async () => {
      await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
      await t.sql('DROP FUNCTION IF EXISTS on_insert CASCADE');
      await closeApps();
    });

    async function expectRefusal(code, then = () => 'paid') {
      t.script.handler = async (tools) => {
        const { charges, response } = tools;
        await charges.save({});
        response.header('Location', '/charges/1');
        response.cookie('paid', 'yes');
        return then(tools);
      };
      const { status, json, headers } = await t.post('/passthrough');
      expect([status, json.code, headers.location, headers['set-cookie']]).toEqual([
        500,
        code,
        undefined,
        undefined,
      ]);
      expect(await t.charges()).toBe(0);
    }

    test('the commit fails', async () => {
      await t.sql(trigger('charges', `RAISE 'unbalanced'`, 'INITIALLY DEFERRED'));
      await expectRefusal('idempotency_transaction_failed');
      expect([await t.records(), logs.join()]).toEqual([0, expect.stringContaining('unbalanced')]);
    });

    test("only the record's insert fails", async () => {
      await t.sql(trigger('idempotency_keys', `RAISE 'no record'`));
      await expectRefusal('idempotency_transaction_failed');
    });

    test('a statement that forbids the commit was swallowed', async () => {
      await expectRefusal('idempotency_transaction_failed', ({ dataSource }) =>
        dataSource.query('COMMIT').catch(() => 'paid'),
      );
      expect(logs.join()).toMatch(/A raw BEGIN.*Use transaction\(\)/);
    });

    test('the answer is past maxResponseBytes', async () => {
      await expectRefusal('idempotency_response_too_large', () => 'x'.repeat(1001));
      expect(logs.join()).toContain('maxResponseBytes (1000 bytes)');
    });

    test('an endless answer is cut off at maxResponseBytes', async () => {
      let produced = 0;
      const endless = new Readable({
        read() {
          this.push(Buffer.alloc(100, ++produced));
        },
      });
      await expectRefusal('idempotency_response_too_large', () => new StreamableFile(endless));
      expect([endless.destroyed, produced < 1000]).toEqual([true, true]);
    });

    test('a filter answers 200 to everything', async () => {
      const filter = {
        catch: (_, host) => host.switchToHttp().getResponse().status(200).send('fine'),
      };
      const own = await oneApp({ platform, setUp: (app) => app.useGlobalFilters(filter) });
      await own.sql(trigger('charges', `RAISE 'unbalanced'`, 'INITIALLY DEFERRED'));
      expect((await own.post('/run')).status).toBe(500);
    });

    test('nor a failure for one that was: a header that cannot be sent', async () => {
      const disposition = 'attachment; filename="Łukasz.pdf"';
      t.script.handler = ({ charges }) =>
        charges.save({}).then(() => new StreamableFile(Buffer.from('pdf'), { disposition }));
      expect([(await t.post('/run')).status, await t.charges()]).toEqual([500, 0]);
      expect(logs.join()).toContain('content-disposition');
    });
  },
);
