import { fork } from 'node:child_process';
import { once } from 'node:events';
import { ForbiddenException, HttpException, UseInterceptors } from '@nestjs/common';
import { catchError, identity, of, retry } from 'rxjs';
import { logs } from '../support/app.js';
import { newKey, send } from '../support/http-client.js';
import { until } from '../support/waiting.js';
import { fail, useBothWays } from './both-ways.js';

let operator, before;
beforeEach(() => (before = undefined));
const piping = { intercept: async (_, next) => (await before?.(), next.handle().pipe(operator)) };
const { t, decorated } = useBothWays({ decorators: [UseInterceptors(piping)] });

describe('a handler that throws is undone at once', () => {
  test.each([
    ['an error of its own', fail, 1],
    ['an SQL error', ({ dataSource }) => dataSource.query('SELECT 1 / 0'), 1],
    ['an error in a transaction()', ({ dataSource }) => dataSource.transaction(fail), 1],
    ['two errors, with a pause', fail, { count: 2, delay: 5 }],
  ])('so an interceptor that retries it after %s starts clean', async (_, failing, retries) => {
    operator = retry(retries);
    const last = (retries.count ?? retries) + 1;
    const hooks = [];
    const outcome = await decorated(async (tools) => {
      const { charges, accounts, idempotency, run } = tools;
      await charges.save({ reference: 'only once', amount: run });
      await accounts.decrement({ id: 'a' }, 'balance', 10);
      idempotency.afterCommit(() => hooks.push(run));
      if (run < last) await failing(tools);
    });
    await until(() => hooks.length > 0);
    expect({ ...outcome, hooks }).toMatchObject({
      status: 201,
      accounts: { a: 90 },
      charges: [`only once ${last}`],
      hooks: [last],
    });
  });

  test("and the first attempt's late work does not write into the second", async () => {
    operator = retry(1);
    let resume, lateWork;
    const resumed = new Promise((resolve) => (resume = resolve));
    const { status, charges } = await decorated(async ({ charges, run }) => {
      await charges.save({ amount: run });
      if (run === 1) {
        lateWork = resumed.then(() => charges.save({ reference: 'lateWork' })).catch(() => {});
        await fail();
      }
      resume();
      await until(() => charges.count());
      await Promise.race([lateWork, charges.query('SELECT pg_sleep(0.05)')]);
    });
    expect([status, charges]).toEqual([201, ['2']]);
  });

  test('so an interceptor that answers in its place commits none of its writes', async () => {
    operator = catchError(() => of({ result: 'fallback' }));
    const outcome = await decorated(({ charges }) => charges.save({}).then(fail));
    expect(outcome).toMatchObject({ status: 201, result: 'fallback', charges: [] });
  });

  test('so an interceptor may write to a row that it had locked', async () => {
    operator = catchError(async (error) => {
      await t.dataSource.query(`UPDATE accounts SET balance = balance - 1 WHERE id = 'a'`);
      throw error;
    });
    const outcome = await decorated(async ({ accounts }) => {
      await accounts.update('a', { balance: 0 });
      throw new ForbiddenException();
    });
    expect(outcome).toMatchObject({ status: 403, accounts: { a: 99 } });
  });
});

describe("an interceptor's own writes, when the handler throws", () => {
  const note = (reference) => t.dataSource.manager.save('charges', { reference });

  test.each([
    [403, 'before', []],
    [403, 'after', ['after']],
    [503, 'after', ['after']],
    [403, 'before and after', ['after', 'before']],
    [503, 'before and after', []],
  ])('a %d, with a write %s it, keeps %j', async (status, when, kept) => {
    if (when.includes('before')) before = () => note('before');
    const audit = (error) => note('after').then(() => Promise.reject(error));
    operator = when.includes('after') ? catchError(audit) : identity;
    const outcome = await decorated(async ({ charges }) => {
      await charges.save({ reference: 'handler' });
      throw new HttpException('no', status);
    });
    expect(outcome).toMatchObject({ status, charges: kept });
    expect(/could not be parted/.test(logs.join())).toBe(when.includes('after') && !kept.length);
  });
});

describe('after a 403, in a real process', () => {
  let child, url;
  beforeAll(async () => {
    const argument = JSON.stringify(t.database);
    child = fork('build/test/existing/declining.process.js', [argument], { execArgv: [] });
    [url] = await once(child, 'message');
  });
  afterAll(() => child.kill('SIGKILL'));

  test.each([
    ["an interceptor's awaited audit row is kept", 'awaited-audit', ['audit']],
    ['so is one that nobody awaits', 'void-audit', ['audit']],
    ['so is one from finalize()', 'final-audit', ['audit']],
    ["a timer's read does not end the process", 'timer-read', []],
    ["a timer's save() writes nothing, and does not end it", 'timer-save', []],
    ['nor does a transaction() that is under way', 'under-way', []],
    ['nor does a stream into concatMap(save)', 'stream', []],
    ['nor does a statement that is running', 'slow-read', []],
    ['nor does a run() that nobody awaits', 'nested-run', []],
  ])('%s', async (_, idiom, kept) => {
    const request = { key: newKey(), body: { idiom } };
    const done = Promise.race([once(child, 'message'), once(child, 'exit')]);
    expect((await send(`${url}/run`, request)).status).toBe(403);
    expect(await done).toContain('done');
    const references = async () =>
      (await t.sql('SELECT reference FROM charges')).map(({ reference }) => reference);
    await until(async () => (await references()).length >= kept.length);
    expect(await send(`${url}/run`, request)).toMatchObject({ status: 403, replayed: true });
    expect([await references(), child.exitCode]).toEqual([kept, null]);
  });
});
