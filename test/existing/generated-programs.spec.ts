// TEST_PROGRAMS and TEST_SEED make the search longer, or another one.
import fc from 'fast-check';
import { logs } from '../support/app.js';
import { useBothWays } from './both-ways.js';
import { interpret, parallelPrograms, serialPrograms, ZONES } from './programs.js';

const numRuns = Number(process.env.TEST_PROGRAMS ?? 60);
const seed = Number(process.env.TEST_SEED ?? 1);
const { plain, decorated } = useBothWays({ route: { timeoutMs: 10_000 } });
const options = { setUp: ZONES };

async function compare(programs) {
  const untouched = await plain(() => {}, options);
  const tally = { same: 0, refused: 0 };
  const property = fc.asyncProperty(programs, async (program) => {
    const notes = new Set();
    const without = await plain(({ dataSource }) => interpret(program, dataSource, notes), options);
    expect(without.status).toBe(201);
    // Inside a transaction() callback, plain repositories are meant to share its fate.
    fc.pre(!notes.has('transaction undone'));
    // TypeORM then rolls back the outer transaction, whose remaining statements commit one by one.
    fc.pre(!notes.has('failed start'));

    const under = await decorated(({ dataSource }) => interpret(program, dataSource), options);
    const mayBeRefused = program.length > 1 || notes.has('handMade undone');
    if (mayBeRefused && under.status === 500) {
      expect(under).toEqual({ ...untouched, status: 500 });
      expect(logs.join()).toMatch(/Inner transactions overlapped/);
      tally.refused++;
    } else {
      expect(under).toEqual(without);
      tally.same++;
    }
  });
  await fc.assert(property, { seed, numRuns, includeErrorInReport: true });
  return tally;
}

const timeoutMs = numRuns * 1_000;

test(
  'a serial program has the same results and rows with the decorator as without',
  async () => expect((await compare(serialPrograms)).same).toBeGreaterThan(numRuns * 0.9),
  timeoutMs,
);

test(
  'so has one with parallel branches, or it fails as a whole',
  async () => expect((await compare(parallelPrograms)).same).toBeGreaterThan(numRuns * 0.4),
  timeoutMs,
);
