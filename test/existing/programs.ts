// Programs made of ordinary idioms, and the interpreter that runs them in a handler.
//
// Every connection that a program would hold at one time works on rows of its own, its "zone", so
// that the program is right without the decorator: it neither deadlocks nor depends on timing.
// Only the account `a` is shared, and it only grows, atomically or under a lock.
import fc from 'fast-check';
import { Like } from 'typeorm';
import { Charge } from '../support/charge.entity.js';
import { handMade } from '../support/hand-made.js';
import { sleep } from '../support/waiting.js';
import { causeOf, fail, FOR_UPDATE } from './both-ways.js';
import { Account, Order, orderOf } from './shop.entities.js';

const lock = (manager, id) => manager.findOne(Account, { where: { id }, lock: FOR_UPDATE });
const accountOf = (zone, n) => `${zone}_${n % 2}`;

async function lockAndAdd(manager, id, amount) {
  const { balance } = await lock(manager, id);
  await manager.update(Account, id, { balance: balance + amount });
}

/** Each takes a manager, a zone and a number below 3, so that references and rows often collide. */
const ANYWHERE = {
  save: (m, zone, n) => m.save(Charge, { reference: `${zone}_${n}` }).then(() => 'saved'),
  saveTwo: (m, zone, n) =>
    m
      .save(Charge, [{ reference: `${zone}_${n + 1}` }, { reference: `${zone}_${n}` }], {
        chunk: 1,
      })
      .then(() => 'saved'),
  saveCascade: (m, zone, n) =>
    m.save(Order, orderOf(`${zone}_${n}`, 'tea', n ? 'cup' : 'unknown')).then(() => 'saved'),
  insert: (m, zone, n) => m.insert(Charge, { reference: `${zone}_${n}` }).then(() => 'inserted'),
  upsert: (m, zone, n) =>
    m.upsert(Charge, { reference: `${zone}_${n}`, amount: 7 }, ['reference']).then(() => 'set'),
  delete: async (m, zone, n) => (await m.delete(Charge, { reference: `${zone}_${n}` })).affected,
  debit: async (m, zone, n) =>
    (await m.decrement(Account, { id: accountOf(zone, n) }, 'balance', 60)).affected,
  count: (m, zone) => m.countBy(Charge, { reference: Like(`${zone}\\__`) }),
  balance: async (m, zone, n) => (await m.findOneBy(Account, { id: accountOf(zone, n) })).balance,
  failingRead: (m) => m.query('SELECT 1 / 0'),
  readSetting: async (m, zone) =>
    (await m.query(`SELECT current_setting('app.${zone}', true) AS value`))[0].value || 'unset',
  pause: (m, zone, n) => sleep(n),
  throw: fail,
};

const IN_A_TRANSACTION = {
  lock: async (m, zone, n) => (await lock(m, accountOf(zone, n))).balance,
  lockAndUpdate: (m, zone, n) => lockAndAdd(m, accountOf(zone, n), 5),
  setLocal: (m, zone, n) => m.query(`SET LOCAL app.${zone} = 'local ${n}'`),
  setConfig: (m, zone, n) => m.query(`SELECT set_config($1, $2, true)`, [`app.${zone}`, `v${n}`]),
};

const SHARED = {
  addAtomically: (m) => m.increment(Account, { id: 'a' }, 'balance', 1).then(() => 'added'),
  addUnderLock: (m) => m.transaction((own) => lockAndAdd(own, 'a', 1)),
};

const IDIOMS = { ...ANYWHERE, ...IN_A_TRANSACTION, ...SHARED };
const WRITES = /save|insert|upsert|delete|debit|lock|add/i;

/** `place` is `top`, `own` (in a transaction, on its manager) or `beside` (in one, but not on it). */
function stepAt(place, depth, mayShare = true) {
  const names = Object.keys({
    ...ANYWHERE,
    ...(place === 'own' && IN_A_TRANSACTION),
    ...(mayShare && SHARED),
  });
  const idiom = fc.record({ idiom: fc.constantFrom(...names), n: fc.nat(2) });
  if (depth === 0) return idiom;
  const steps = (where, shares = mayShare) =>
    fc.array(stepAt(where, depth - 1, shares), { minLength: 1, maxLength: 3 });
  return fc.oneof(
    { arbitrary: idiom, weight: 3 },
    fc.record({ caught: steps(place) }),
    fc.record({ transaction: steps('own') }),
    fc.record({ handMade: steps('own') }),
    ...(place === 'own' ? [fc.record({ beside: steps('beside', false) })] : []),
  );
}

const stepsOf = (depth, maxLength) =>
  fc.array(stepAt('top', depth), { minLength: 1, maxLength, size: 'max' });

export const serialPrograms = stepsOf(3, 6).map((steps) => [steps]);
export const parallelPrograms = fc.array(stepsOf(2, 3), { minLength: 2, maxLength: 3 });

/** The accounts of every zone: a branch's number, and an `x` for each connection beside another. */
export const ZONES = `INSERT INTO accounts SELECT 'z' || branch || repeat('x', beside) || '_' || n
  FROM generate_series(0, 2) branch, generate_series(0, 2) beside, generate_series(0, 1) n`;

/**
 * Runs a program's branches in parallel, and resolves to what each saw. `notes` learns of each kind
 * of transaction that was undone after a write beside it, and of a `transaction()` that could not start.
 */
export function interpret(branches, dataSource, notes = new Set()) {
  async function runSteps(steps, scope) {
    for (const step of steps) await runStep(step, scope);
  }

  async function runStep(step, scope) {
    const { manager, zone, seen, own, around } = scope;
    if (step.idiom) {
      if (WRITES.test(step.idiom)) for (const outer of around) outer.hasWriteBeside = true;
      return seen.push([step.idiom, await IDIOMS[step.idiom](manager, zone, step.n)]);
    }
    if (step.caught) {
      return runSteps(step.caught, scope).catch((error) => seen.push(['caught', causeOf(error)]));
    }
    if (step.beside) {
      const elsewhere = { manager: dataSource.manager, zone: `${zone}x`, own: [] };
      return runSteps(step.beside, { ...scope, ...elsewhere, around: [...around, ...own] });
    }
    return runTransaction(step, scope);
  }

  async function runTransaction(step, scope) {
    const inner = { kind: step.handMade ? 'handMade' : 'transaction', hasWriteBeside: false };
    const noteRollback = () => inner.hasWriteBeside && notes.add(`${inner.kind} undone`);
    let hasBegun = false;
    const work = async (manager) => {
      hasBegun = true;
      await runSteps(step[inner.kind], { ...scope, manager, own: [...scope.own, inner] });
      // After a swallowed SQL error, the COMMIT is a quiet rollback.
      if (inner.hasWriteBeside) await manager.query('SELECT 1').catch(noteRollback);
    };
    const { queryRunner } = scope.manager;
    try {
      if (step.transaction) await scope.manager.transaction(work);
      else if (queryRunner) await nestedByHand(queryRunner, work);
      else await handMade(dataSource, (runner) => work(runner.manager));
    } catch (error) {
      noteRollback();
      if (!hasBegun && step.transaction) notes.add('failed start');
      throw error;
    }
  }

  return Promise.all(
    branches.map(async (steps, branch) => {
      const scope = { manager: dataSource.manager, zone: `z${branch}`, own: [], around: [] };
      const seen = [];
      for (const step of steps) await runStep({ caught: [step] }, { ...scope, seen });
      return seen;
    }),
  );
}

async function nestedByHand(runner, work) {
  await runner.startTransaction();
  try {
    await work(runner.manager);
    await runner.commitTransaction();
  } catch (error) {
    await runner.rollbackTransaction();
    throw error;
  }
}
