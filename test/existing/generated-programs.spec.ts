// TEST_PROGRAMS and TEST_SEED make the search longer, or another one.
import fc from 'fast-check';
import { logs } from '../support/app.js';
import { IS_LONG } from '../support/long-form.js';
import { useBothWays } from './both-ways.js';
import { interpret, parallelPrograms, serialPrograms, ZONES } from './programs.js';

const numRuns = Number(process.env.TEST_PROGRAMS ?? (IS_LONG ? 300 : 30));
const seed = Number(process.env.TEST_SEED ?? 1);
const timeoutMs = numRuns * 3_000;

const { plain, decorated } = useBothWays({ route: { timeoutMs: 20_000 } });
const options = { setUp: ZONES };

const OVERLAP = /Inner transactions overlapped/;
const NO_SAVEPOINTS = /used up its savepoints/;

/** Resolves to the share of programs that ran alike. The others must have failed as a whole. */
async function compare(programs, writesBefore = 0) {
  const untouched = await plain(() => {}, options);
  let alike = 0;
  const property = fc.asyncProperty(programs, async (program) => {
    const notes = new Set();
    const without = await plain(({ dataSource }) => interpret(program, dataSource, notes), options);
    expect(without.status).toBe(201);
    // Inside a transaction() callback, plain repositories are meant to share its fate.
    fc.pre(!notes.has('transaction undone'));
    // TypeORM then rolls back the outer transaction, whose remaining statements commit one by one.
    fc.pre(!notes.has('failed start'));

    const under = await decorated(async ({ dataSource }) => {
      for (let i = 0; i < writesBefore; i++) {
        await dataSource.query(`UPDATE accounts SET balance = 100 WHERE id = 'b'`);
      }
      return interpret(program, dataSource);
    }, options);
    const isHandMadeInParallel = program.length > 1 && JSON.stringify(program).includes('handMade');
    const mayOverlap = isHandMadeInParallel || notes.has('handMade undone');
    const log = logs.join();
    if ((mayOverlap && OVERLAP.test(log)) || (writesBefore && NO_SAVEPOINTS.test(log))) {
      expect(under).toEqual({ ...untouched, status: 500 });
    } else {
      expect(under).toEqual(without);
      alike++;
    }
  });
  await fc.assert(property, { seed, numRuns, includeErrorInReport: true });
  return alike / numRuns;
}

test.each([
  ['a serial program', serialPrograms, 0, 0.85],
  ['one with parallel branches', parallelPrograms, 0, 0.4],
  ['one that runs out of savepoints', serialPrograms, 54, 0.3],
])(
  '%s has the same results and rows as without the decorator, or fails as the manual says',
  async (_, programs, writesBefore, leastShare) => {
    expect(await compare(programs, writesBefore)).toBeGreaterThan(leastShare);
  },
  timeoutMs,
);
