import { setTimeout as sleep } from 'node:timers/promises';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import {
  auditBalances,
  auditLooseEnds,
  cases,
  check,
  MAX_CASES,
  PENDING,
  UNBOOKED,
  type Findings,
} from './books.js';
import type { Operation } from './operation.js';
import type { Workload } from './workload.js';

// Beside those that met trouble. To send every one again would add half to a long run's time.
const MAX_SENT_AGAIN = 50_000;

// How long the samples get to resume what is left. A try that failed puts off the next.
const RESUME_MS = 90_000;

const UNFINISHED = 'SELECT client_id, key, name FROM idempotency_steps';

const ENDED_BY_ITSELF = {
  'nothing stays unfinished, though no client came back': UNFINISHED,
  'every abandoned charge and refund is booked': UNBOOKED,
  'every abandoned order is booked or undone': PENDING,
};

const EXPECTED_STATUSES = {
  payment: [201, 402],
  refund: [201, 402, 409],
  settlement: [204],
  tip: [201],
};

// What the database holds, in the form that `claim` gives an acknowledged operation.
const EFFECTS = `
  SELECT concat_ws(' ', 'payment', reference, id, amount, replace(status, 'settled', 'succeeded'))
  FROM payments
  UNION ALL
  SELECT concat_ws(' ', 'refund', reference, r.id, r.amount, r.status)
  FROM refunds r JOIN payments p ON p.id = r.payment_id
  UNION ALL
  SELECT concat_ws(' ', 'tip', reference, id, amount) FROM tips
  UNION ALL
  SELECT concat_ws(' ', 'settlement', reference) FROM payments WHERE status = 'settled'`;

const CLAIMS = 'SELECT claim FROM acknowledged WHERE claim IS NOT NULL';

const TOLD_THE_TRUTH = {
  'everything acknowledged exists': `${CLAIMS} EXCEPT ALL (${EFFECTS})`,
  'nothing else exists': `(${EFFECTS}) EXCEPT ALL ${CLAIMS}`,
  'every charge and refund is booked in the end': UNBOOKED,
  'every final answer is stored': `
    SELECT key, status FROM acknowledged EXCEPT ALL SELECT key, status FROM idempotency_keys`,
};

const WRONG_ANSWERS: Record<string, (operation: Operation) => boolean> = {
  'no key has two different final answers': ({ answers }) =>
    new Set(answers.map(({ status, text }) => status + text)).size > 1,
  'no key ran to success twice': ({ answers }) =>
    answers.filter(({ status, replayed }) => status < 300 && !replayed).length > 1,
  'every final answer is an expected one': ({ kind, answers }) =>
    answers.some(
      ({ status, text }) =>
        !EXPECTED_STATUSES[kind].includes(status) ||
        (status === 409 && JSON.parse(text).code !== 'refund_exceeds_payment'),
    ),
};

/** Compares what the clients were told with what the database holds. */
export async function audit(workload: Workload, url: string): Promise<Findings> {
  const deadline = Date.now() + RESUME_MS;
  while ((await cases(url, UNFINISHED)).length > 0 && Date.now() < deadline) await sleep(200);
  const withoutClients = {
    ...(await auditLooseEnds(url, workload.fleet.samples[0])),
    ...(await check(url, ENDED_BY_ITSELF)),
  };
  // Only now, to learn what the clients that left would be told.
  await workload.askForAbandoned();

  await loadClaims(workload, url);
  return {
    ...withoutClients,
    ...(await check(url, TOLD_THE_TRUTH)),
    // Only now, since sending again would quietly redo an operation that was lost.
    ...(await auditAnswers(workload)),
    ...(await auditBalances(url)),
  };
}

async function loadClaims({ journal }: Workload, url: string): Promise<void> {
  await queryOnce(url, 'CREATE UNLOGGED TABLE acknowledged (key text, status int, claim text)');
  for await (const batch of journal.batches()) {
    await queryOnce(
      url,
      'INSERT INTO acknowledged SELECT * FROM unnest($1::text[], $2::int[], $3::text[])',
      [
        batch.map(({ key }) => key),
        batch.map(({ answers }) => answers[0].status),
        batch.map(claim),
      ],
    );
  }
  await queryOnce(url, 'ANALYZE');
}

async function auditAnswers(workload: Workload): Promise<Findings> {
  const stride = Math.ceil(workload.count / MAX_SENT_AGAIN);
  const findings: Findings = {};
  for await (const batch of workload.journal.batches()) {
    const again = batch.filter(({ metTrouble }, index) => metTrouble || index % stride === 0);
    await workload.sendAgain(again);
    for (const [rule, isWrong] of Object.entries(WRONG_ANSWERS)) {
      const wrong = batch.filter(isWrong).map(describe);
      findings[rule] = [...(findings[rule] ?? []), ...wrong].slice(0, MAX_CASES);
    }
  }
  return findings;
}

function claim({ kind, reference, answers: [answer] }: Operation): string | null {
  if (answer.status === 204) return `${kind} ${reference}`;
  if (answer.status !== 201 && answer.status !== 402) return null;
  const { id, amount, status } = JSON.parse(answer.text);
  return [kind, reference, id, amount, status?.replace('settled', 'succeeded')].join(' ').trim();
}

function describe({ kind, reference, answers }: Operation): string {
  const told = answers.map(({ status, text }) => `${status} ${text.slice(0, 250)}`);
  return `${kind} ${reference}: ${told.join(' | ')}`;
}
