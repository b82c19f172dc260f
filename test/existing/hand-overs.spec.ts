import { AsyncResource } from 'node:async_hooks';
import { ConflictException, ForbiddenException } from '@nestjs/common';
import { Mutex } from 'async-mutex';
import pLimit from 'p-limit';
import pQueue from 'p-queue';
import { useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

const t = useApp();

/** Each makes a function that runs its tasks one at a time. */
const QUEUES = {
  'async-mutex': () => {
    const mutex = new Mutex();
    return (task) => mutex.runExclusive(task);
  },
  'a promise chain': () => {
    let last = Promise.resolve();
    return (task) => (last = last.then(task, task));
  },
  'p-limit': () => pLimit(1),
  'p-queue': () => {
    const queue = new pQueue.default({ concurrency: 1 });
    return (task) => queue.add(task);
  },
};

const balance = async () => (await t.sql('SELECT sum(amount)::int FROM charges'))[0].sum;
const references = async () =>
  (await t.sql('SELECT reference FROM charges ORDER BY 1')).map((row) => row.reference);
const as = (path, client, request) => t.post(path, { client, body: { client }, ...request });

async function debit(charges) {
  if ((await charges.sum('amount')) < 100) throw new ConflictException('No funds');
  await charges.save({ amount: -100 });
}

/** Two clients spend one balance. Whoever is first then dawdles, with its debit uncommitted. */
async function expectOneDebit(path, exclusively) {
  await t.sql('INSERT INTO charges (amount) VALUES (100)');
  const both = gate();
  t.script.handler = async ({ charges, dataSource, run }) => {
    if (run === 2) both.open();
    await both.pass();
    await exclusively(() => debit(charges), dataSource);
    await sleep(100);
  };
  const answers = await Promise.all([as(path, 'alice'), as(path, 'bob')]);
  expect(await balance()).toBe(0);
  expect(answers.map(({ status }) => status).sort()).toEqual([201, 409]);
}

/** Bob's task queues while Alice's runs. Alice then ends as `alicesEnd` says. */
async function queueBehindAlice(path, enqueue, bobsTask, alicesEnd, dawdleMs = 50) {
  const [running, queued] = [gate(), gate()];
  t.script.handler = async (tools) => {
    if (tools.body.client === 'bob') {
      const result = enqueue(() => bobsTask(tools));
      queued.pass();
      return result;
    }
    await enqueue(async () => (await running.pass(), tools.charges.save({ reference: 'alice' })));
    if (dawdleMs) await sleep(dawdleMs);
    return alicesEnd(tools);
  };
  const alice = as(path, 'alice');
  await running.reached;
  const bob = as(path, 'bob', { key: 'bobs-key' });
  await queued.reached;
  running.open();
  return { alice: await alice, bob: await bob };
}

const BOBS_FAIR_ENDINGS = [
  [201, ['bob']],
  [503, []],
];
const decline = () => Promise.reject(new ForbiddenException());
const saveBob = ({ charges }) => charges.save({ reference: 'bob' });

describe.each(Object.entries(QUEUES))('a hand-over through %s', (_, makeQueue) => {
  test.each(['/plain', '/run'])('spends a balance once on %s', async (path) => {
    const enqueue = makeQueue();
    await expectOneDebit(path, (task) => enqueue(task));
  });

  test.each(['/plain', '/run'])('keeps both writes on %s', async (path) => {
    const { alice, bob } = await queueBehindAlice(path, makeQueue(), saveBob, () => 'paid');
    expect([alice.status, bob.status]).toEqual([201, 201]);
    expect(await references()).toEqual(['alice', 'bob']);
  });

  test('gives Bob his row or a 503 when Alice is declined, and one row after his retry', async () => {
    const { alice, bob } = await queueBehindAlice('/run', makeQueue(), saveBob, decline);
    expect(alice.status).toBe(403);
    expect(BOBS_FAIR_ENDINGS).toContainEqual([bob.status, await references()]);

    expect((await as('/run', 'bob', { key: 'bobs-key' })).status).toBe(201);
    expect(await references()).toEqual(['bob']);
  });

  test('gives Bob his row or a 503 when Alice is declined as soon as her task ends', async () => {
    const { bob } = await queueBehindAlice('/run', makeQueue(), saveBob, decline, 0);
    expect(BOBS_FAIR_ENDINGS).toContainEqual([bob.status, await references()]);
  });

  test('gives Bob his row or a 503 when Alice is declined as soon as his task ends', async () => {
    const saved = gate();
    const bobsTask = (tools) => saveBob(tools).finally(saved.open);
    const alicesEnd = () => Promise.race([saved.pass(), sleep(200)]).then(decline);
    const { bob } = await queueBehindAlice('/run', makeQueue(), bobsTask, alicesEnd, 0);
    expect(BOBS_FAIR_ENDINGS).toContainEqual([bob.status, await references()]);
  });
});

test('a mutex that is free again still protects while its last holder commits', async () => {
  await t.sql(`
      INSERT INTO charges (amount) VALUES (100);
      CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_sleep(0.2); RETURN NULL; END $$;
      CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON charges INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION dawdle()`);
  const [mutex, released] = [new Mutex(), gate()];
  t.script.handler = async ({ charges, run }) => {
    if (run === 2) await released.pass().then(() => sleep(20));
    else await released.reached;
    await mutex.runExclusive(() => debit(charges)).finally(released.open);
  };
  const answers = await Promise.all([as('/run', 'alice'), as('/run', 'bob')]);
  await t.sql('DROP FUNCTION dawdle CASCADE');
  expect(answers.map(({ status }) => status).sort()).toEqual([201, 409]);
  expect(await balance()).toBe(0);
});

test('a lock that hands over by timer protects a step', async () => {
  let isHeld = false;
  await expectOneDebit('/run', async (task) => {
    while (isHeld) await sleep(5);
    isHeld = true;
    await t.idempotency.step('debit', task).finally(() => (isHeld = false));
  });
});

test('a task that is bound to its request keeps its row when the one before is declined', async () => {
  const limit = pLimit(1);
  const enqueue = (task) => limit(AsyncResource.bind(task));
  const { bob } = await queueBehindAlice('/run', enqueue, saveBob, decline);
  if (bob.status === 503) await as('/run', 'bob', { key: 'bobs-key' });
  expect(await references()).toEqual(['bob']);
});

describe.each(['/plain', '/run'])('a session advisory lock on %s', (path) => {
  // Through a pooler in transaction mode, such a lock works only inside a transaction.
  const direct = process.env.TEST_PGBOUNCER && path === '/plain' ? test.skip : test;

  direct.each(['42', '-42', '-7, -9', "hashtext('wallet')"])('protects with id %s', async (id) => {
    await expectOneDebit(path, async (task, dataSource) => {
      const runner = dataSource.createQueryRunner();
      await runner.query(`SELECT pg_advisory_lock(${id})`);
      try {
        await task();
      } finally {
        const [{ held }] = await runner.query(`SELECT pg_advisory_unlock(${id}) AS held`);
        await runner.release();
        expect(held).toBe(true);
      }
    });
    await until(async () => (await t.locks()) === 0);
  });
});
