// Programs of ordinary idioms, which must do under the decorator what they do without it.
//
// Each branch works on rows of its own, so that the program is right without the decorator. Only
// the row `shared` is common to all, and it only grows. TEST_PROGRAMS and TEST_SEED change the search.
import fc from 'fast-check';
import { logs } from '../support/app.js';
import { IS_LONG } from '../support/long-form.js';
import { sleep } from '../support/waiting.js';
import { stateOf } from './adapters.js';

const numRuns = Number(process.env.TEST_PROGRAMS ?? (IS_LONG ? 300 : 15));
const seed = Number(process.env.TEST_SEED ?? 1);

/** Each takes a `db`, a branch's prefix and a number below 3, so that rows often collide. */
const ANYWHERE = {
  insert: (db, zone, n) => db.insert(zone + n, 5).then(() => 'inserted'),
  debit: (db, zone, n) => db.add(zone + n, -3).then(() => 'debited'),
  find: async (db, zone, n) => (await db.find(zone + n))?.amount,
  findAll: (db, zone) => Promise.all([0, 1, 2].map(async (n) => (await db.find(zone + n))?.amount)),
  failingRead: (db) => db.sql('SELECT 1 / 0 AS never'),
  readSetting: async (db, zone) =>
    (await db.sql(`SELECT current_setting('app.${zone}', true) AS value`))[0].value || 'unset',
  addShared: (db) => db.add('shared', 1).then(() => 'added'),
  pause: (db, zone, n) => sleep(n),
  throw: () => Promise.reject(new Error('thrown')),
};

const AT_THE_TOP = {
  batch: (db, zone, n) => db.batch([zone + (n + 1), zone + n]).then(() => 'inserted'),
};

const IN_A_TRANSACTION = {
  setLocal: (db, zone, n) => db.sql(`SELECT set_config('app.${zone}', $1, true)`, [`v${n}`]),
  async addUnderLock(db) {
    const where = `WHERE reference = 'shared'`;
    const [{ amount }] = await db.sql(`SELECT amount FROM charges ${where} FOR UPDATE`);
    await db.sql(`UPDATE charges SET amount = $1 ${where}`, [amount + 1]);
  },
};

const IDIOMS = { ...ANYWHERE, ...AT_THE_TOP, ...IN_A_TRANSACTION };

function stepAt(isInside, depth) {
  const names = Object.keys({ ...ANYWHERE, ...(isInside ? IN_A_TRANSACTION : AT_THE_TOP) });
  const idiom = fc.record({ idiom: fc.constantFrom(...names), n: fc.nat(2) });
  if (depth === 0) return idiom;
  const steps = (inside) => fc.array(stepAt(inside, depth - 1), { minLength: 1, maxLength: 3 });
  return fc.oneof(
    { arbitrary: idiom, weight: 3 },
    fc.record({ caught: steps(isInside) }),
    fc.record({ transaction: steps(true) }),
    fc.record({ handMade: steps(true) }),
  );
}

const stepsOf = (depth, maxLength) =>
  fc.array(stepAt(false, depth), { minLength: 1, maxLength, size: 'max' });

const causeOf = (error) =>
  /is aborted/.test(error.message) ? '25P02' : (stateOf(error) ?? error.name);

/** Runs the branches in parallel, and resolves to what each saw. */
function interpret(branches, root) {
  async function run(steps, db, zone, seen) {
    for (const { idiom, n, caught, transaction, handMade } of steps) {
      if (idiom) seen.push([idiom, await IDIOMS[idiom](db, zone, n)]);
      else if (caught)
        await run(caught, db, zone, seen).catch((error) => seen.push(causeOf(error)));
      else {
        const work = (inner) => run(transaction ?? handMade, inner, zone, seen);
        await (transaction ? db.transaction(work) : db.handMade(work));
      }
    }
  }
  return Promise.all(
    branches.map(async (steps, branch) => {
      const seen = [];
      await run(
        steps.map((step) => ({ caught: [step] })),
        root,
        `z${branch}`,
        seen,
      );
      return seen;
    }),
  );
}

export function generatedProgramTests(t) {
  async function outcome(program, path) {
    await t.reset();
    await t.sql(`INSERT INTO charges (reference, amount) VALUES ('shared', 0)`);
    logs.length = 0;
    const { status, json } = await t.post(() => interpret(program, t.db), { path });
    const rows = await t.sql('SELECT reference, amount FROM charges ORDER BY 1');
    return { status, json, rows };
  }

  test.each([
    ['a serial program', stepsOf(3, 6).map((steps) => [steps]), 1],
    ['one with parallel branches', fc.array(stepsOf(2, 3), { minLength: 2, maxLength: 3 }), 0.1],
  ])(
    '%s has the same results and rows as without the decorator, or fails as the manual says',
    async (_, programs, leastShare) => {
      let alike = 0;
      const property = fc.asyncProperty(programs, async (program) => {
        const without = await outcome(program, '/plain');
        expect(without.status).toBe(201);
        // When a nested start fails, TypeORM rolls the outer transaction back, and goes on without one.
        fc.pre(!JSON.stringify(without.json).includes('TransactionNotStartedError'));
        const under = await outcome(program, '/run');
        const byHand = {
          pg: /handMade|transaction|batch/,
          Kysely: /handMade/,
          TypeORM: /handMade/,
        };
        const mayOverlap = program.length > 1 && byHand[t.name]?.test(JSON.stringify(program));
        if (mayOverlap && /Inner transactions overlapped/.test(logs.join())) {
          expect(under).toMatchObject({ status: 500, rows: [{ reference: 'shared', amount: 0 }] });
        } else {
          expect(under).toEqual(without);
          alike++;
        }
      });
      await fc.assert(property, { seed, numRuns, includeErrorInReport: true });
      expect(alike / numRuns).toBeGreaterThanOrEqual(leastShare);
    },
    numRuns * 4_000,
  );
}
