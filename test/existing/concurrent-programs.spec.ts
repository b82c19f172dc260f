// Requests that run at once, and share locks, a limiter, a mutex, a cache and a stream. Each is right
// in a transaction. TEST_PROGRAMS and TEST_SEED make the search longer, or another one.
import { AsyncResource } from 'node:async_hooks';
import { HttpException } from '@nestjs/common';
import { Mutex } from 'async-mutex';
import fc from 'fast-check';
import pLimit from 'p-limit';
import { concatMap, lastValueFrom, Subject } from 'rxjs';
import { IS_LONG } from '../support/long-form.js';
import { sleep } from '../support/waiting.js';
import { FOR_UPDATE, useBothWays } from './both-ways.js';
import { Account } from './shop.entities.js';
import { countOf, makeStallsLast } from './traffic.js';

const numRuns = Number(process.env.TEST_PROGRAMS ?? (IS_LONG ? 300 : 30));
const seed = Number(process.env.TEST_SEED ?? 1);

makeStallsLast();
const { t } = useBothWays({ route: { timeoutMs: 20_000 } });

/** Takes 40 from an account that has it, and leaves a row that says so. */
async function debit(manager, reference, id, lock) {
  const { balance } = await manager.findOne(Account, { where: { id }, lock });
  if (balance < 40) return;
  await manager.update(Account, id, { balance: balance - 40 });
  await manager.insert('charges', { reference: `${reference} ${id}`, amount: 40 });
}

/** Those that may hand over to another request are marked, since a decline after one may cost a retry. */
const IDIOMS = {
  save: { run: ({ save }) => save() },
  read: { run: ({ charges }) => charges.count() },
  pause: { run: () => sleep(3) },
  limitedSave: { handsOver: true, run: ({ limit, save }) => limit(AsyncResource.bind(save)) },
  exclusiveSave: { handsOver: true, run: ({ mutex, save }) => mutex.runExclusive(save) },
  cachedRead: {
    handsOver: true,
    run: (tools) => (tools.cache.orders ??= tools.dataSource.manager.count('orders')),
  },
  streamedSave: {
    handsOver: true,
    run: ({ stream, save }) => stream.next(AsyncResource.bind(save)),
  },
};

/** A request's last act, so that no two take their locks in opposite orders. */
const DEBITS = {
  none: () => {},
  rowLock: ({ dataSource, name }) =>
    dataSource.transaction((manager) => debit(manager, name, 'a', FOR_UPDATE)),
  namedLock: ({ dataSource, idempotency, name, isPlain }) =>
    dataSource.transaction(async (manager) => {
      await (isPlain ? manager.query('SELECT pg_advisory_xact_lock(1)') : idempotency.lock('b'));
      await debit(manager, name, 'b');
    }),
};

const programs = fc.array(
  fc.record({
    idioms: fc.array(fc.constantFrom(...Object.keys(IDIOMS)), { maxLength: 4 }),
    debit: fc.constantFrom(...Object.keys(DEBITS)),
    isDeclined: fc.nat(3).map((n) => n === 3),
  }),
  { minLength: 3, maxLength: 8, size: 'max' },
);

async function play(path, requests) {
  await t.sql(
    `DELETE FROM charges; DELETE FROM accounts; INSERT INTO accounts VALUES ('a'), ('b')`,
  );
  const shared = { limit: pLimit(2), mutex: new Mutex(), cache: {}, stream: new Subject() };
  const drained = lastValueFrom(shared.stream.pipe(concatMap((task) => task())), {
    defaultValue: 0,
  });
  t.script.handler = async (tools) => {
    const { idioms, debit, isDeclined } = requests[tools.body.at];
    const own = { ...tools, ...shared, name: tools.body.at, isPlain: path === '/plain' };
    for (const [at, idiom] of idioms.entries()) {
      const save = () => tools.charges.save({ reference: `${own.name} ${at}` });
      await IDIOMS[idiom].run({ ...own, save });
    }
    await DEBITS[debit](own);
    if (isDeclined) throw new HttpException('Declined', 402);
  };
  const answers = await Promise.all(requests.map((_, at) => t.post(path, { body: { at } })));
  shared.stream.complete();
  await drained;
  return answers;
}

test.each(['/plain', '/run'])(
  'on %s every request keeps all its rows or none, no account is overdrawn, and refusals are few',
  async (path) => {
    const property = fc.asyncProperty(programs, async (requests) => {
      const answers = await play(path, requests);
      const rows = await t.sql('SELECT reference, amount FROM charges');

      for (const [at, { idioms, isDeclined }] of requests.entries()) {
        const { status, text } = answers[at];
        expect(text).not.toContain('idempotency_timeout');
        expect([isDeclined ? 402 : 201, 503]).toContain(status);
        const own = rows.filter(({ reference }) => reference.startsWith(`${at} `));
        if (status !== 201 && path === '/run') expect(own).toEqual([]);
        else
          expect(own.filter(({ amount }) => !amount)).toHaveLength(
            idioms.filter((idiom) => /save/i.test(idiom)).length,
          );
      }
      for (const { id, balance } of await t.sql('SELECT * FROM accounts')) {
        expect(balance).toBe(
          100 - 40 * rows.filter(({ reference }) => reference.endsWith(id)).length,
        );
      }
      const handOvers = requests.flatMap(({ idioms, isDeclined }) =>
        isDeclined && path === '/run' ? idioms.filter((idiom) => IDIOMS[idiom].handsOver) : [],
      );
      expect(countOf(answers, 503)).toBeLessThanOrEqual(handOvers.length);
    });
    await fc.assert(property, { seed, numRuns, includeErrorInReport: true, endOnFailure: true });
  },
  numRuns * 3_000,
);
