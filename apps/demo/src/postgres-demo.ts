import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { issueApiKey } from '../../payments/src/merchants/add-merchant.js';
import { post, type Answer, type Call } from './api-client.js';
import { BOUNDARIES } from './boundaries.js';
import { SampleProcess } from './sample-process.js';
import { countAnswers, countRows, report, type Counts } from './scoreboard.js';
import { fiveTries, payment } from './tries.js';

const ONCE = { orders: 1, charges: 1, booked: 1 };
const ONLY_ORDERED = { orders: 1, charges: 0, booked: 0 };
const NOT_BOOKED = { orders: 1, charges: 1, booked: 0 };

const LEFT_BY_A_CRASH: Record<(typeof BOUNDARIES)[number], Counts> = {
  'before the save commits': { orders: 0, charges: 0, booked: 0 },
  'after the save commits': ONLY_ORDERED,
  'before the call is made': ONLY_ORDERED,
  'before the call commits': NOT_BOOKED,
  'after the call commits': NOT_BOOKED,
  'before the answer commits': NOT_BOOKED,
  'after the answer commits': ONCE,
};

interface Stage {
  /** The process that lives through the whole demo. */
  survivor: SampleProcess;
  /** Another process, for each scene that needs one. */
  others: SampleProcess[];
  start: (settings: object) => Promise<unknown>;
  count: (key: string) => Promise<Counts>;
  pay: (key: string, changes?: object) => Call;
  /** Reports the answers and the rows of the payment with this key. */
  check: (scene: string, key: string, answers: Answer[], expected: Counts) => Promise<void>;
}

export async function runPostgresDemo(databaseUrl: string): Promise<void> {
  const apiKey = await issueApiKey(databaseUrl, 'Demo shop');
  const env = {
    DATABASE_URL: databaseUrl,
    ENCRYPTION_KEYS: randomBytes(32).toString('base64'),
    PROCESSOR_WEBHOOK_SECRET: randomBytes(16).toString('hex'),
    PROCESSOR_LATENCY_MS: '100',
    RESUME_AFTER_MS: '600000',
  };
  const samples = await Promise.all(
    ['survivor', ...BOUNDARIES].map(() => SampleProcess.start(env)),
  );
  const stage: Stage = {
    survivor: samples[0],
    others: samples.slice(1),
    start: async (settings) => samples.push(await SampleProcess.start({ ...env, ...settings })),
    count: (key) => countRows(databaseUrl, key),
    pay: (key, changes) => ({ ...payment(key, changes), apiKey }),
    check: async (scene, key, answers, expected) =>
      report(scene, { ...countAnswers(answers), ...(await countRows(databaseUrl, key)) }, expected),
  };
  try {
    await showRetries(stage);
    await showCrashes(stage);
    await showEarlyWebhook(stage);
    await showSlowCharge(stage);
    await showInterruptedUndo(stage);
    await showAbandoned(stage);
  } finally {
    await Promise.all(samples.map(({ server }) => server.stop()));
  }
}

async function showRetries({ survivor: { origin }, others, pay, check }: Stage): Promise<void> {
  const keyed = await fiveTries(origin, pay('keyed'));
  await check('Five tries with one key', 'keyed', keyed, {
    '201 new': 1,
    '201 replayed': 4,
    ...ONCE,
  });

  const bare = await fiveTries(origin, { ...pay('bare'), path: '/unprotected/payments' });
  await check('Five tries, unprotected', 'bare', bare, {
    '201 new': 5,
    orders: 5,
    charges: 5,
    booked: 5,
  });

  const reused = await post(origin, pay('keyed', { amount: 5000 }));
  await check('The first key again, with another amount', 'keyed', [reused], {
    '422 refused': 1,
    ...ONCE,
  });

  const storm = await Promise.all(
    Array.from({ length: 50 }, (_, n) => post(n % 2 ? origin : others[0].origin, pay('storm'))),
  );
  await check('50 duplicates at once, over two processes', 'storm', storm, {
    '201 new': 1,
    '201 replayed': 49,
    ...ONCE,
  });
}

async function showCrashes({ survivor, others, pay, check }: Stage): Promise<void> {
  console.log('\nA payment saves its order, calls the processor, and books the charge.');
  for (const [index, boundary] of BOUNDARIES.entries()) {
    const key = `crash-${index}`;
    await others[index].dieDuring(pay(key), boundary);
    await check(`kill -9 ${boundary}`, key, [], LEFT_BY_A_CRASH[boundary]);

    const retry = await post(survivor.origin, pay(key));
    const answer = boundary === 'after the answer commits' ? '201 replayed' : '201 new';
    await check('  and the retry, on another process', key, [retry], { [answer]: 1, ...ONCE });
  }
}

async function showEarlyWebhook({ survivor, pay, check }: Stage): Promise<void> {
  console.log();
  const early = await post(survivor.origin, pay('early', { card: 'tok_webhook_first' }));
  const { status } = JSON.parse(early.text) as { status: string };
  await check(`The webhook comes before the answer: the payment is ${status}`, 'early', [early], {
    '201 new': 1,
    ...ONCE,
  });
}

async function showSlowCharge({ survivor, others, pay, check, count }: Stage): Promise<void> {
  const [doomed, call] = [others[0], pay('slow', { card: 'tok_slow' })];
  await doomed.restart();
  const first = post(doomed.origin, call).catch(() => undefined);
  await until(async () => (await count('slow')).charges > 0);
  await Promise.all([doomed.server.abort(), first]);

  const answers: Answer[] = [];
  await until(
    async () => answers.unshift(await post(survivor.origin, call)) > 0 && answers[0].status !== 503,
  );
  const scene = `kill -9 during a slow charge. The processor's 409 became a 503, ${answers.length - 1} times`;
  await check(scene, 'slow', answers.slice(0, 1), { '201 new': 1, ...ONCE });
}

async function showInterruptedUndo({ survivor, others, pay, check }: Stage): Promise<void> {
  const [doomed, call] = [others[1], pay('declined', { card: 'tok_declined' })];
  await doomed.restart();
  await doomed.dieDuring(call, 'before the undo commits');
  await check("kill -9 in the undo of a declined card's order", 'declined', [], ONLY_ORDERED);
  const retry = await post(survivor.origin, call);
  await check('  and the retry finishes the undo', 'declined', [retry], {
    '402 replayed': 1,
    ...ONLY_ORDERED,
    undone: 1,
  });
}

async function showAbandoned({ survivor, others, pay, check, count, start }: Stage): Promise<void> {
  await others[2].restart();
  await others[2].dieDuring(pay('left'), 'before the call commits');
  await check('kill -9 after the charge, and the client never returns', 'left', [], NOT_BOOKED);

  // The others would wait for the client for ten minutes.
  await start({ RESUME_AFTER_MS: '500' });
  await until(async () => (await count('left')).booked > 0);
  await check('  and another process resumes the payment by itself', 'left', [], ONCE);
  const unfinished = (await survivor.unfinished()).length;
  report('Nothing is left', { unfinished }, { unfinished: 0 });
}

/** Gives up in silence, since the counts that follow will show it. */
async function until(holds: () => Promise<boolean>): Promise<void> {
  const deadline = Date.now() + 30_000;
  while (!(await holds()) && Date.now() < deadline) await sleep(50);
}
