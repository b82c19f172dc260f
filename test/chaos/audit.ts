import { setTimeout as sleep } from 'node:timers/promises';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { auditBooks, type Findings } from './books.js';
import type { Operation, Workload } from './workload.js';

// A try whose client gave up may still be running. It is far less than any timeout, so a leaked
// transaction is not ended in the meantime.
const SETTLE_MS = 500;

const EXPECTED_STATUSES = { payment: [201, 402], refund: [201, 409], settlement: [204] };

// What the database holds, in the form that `claim` gives an acknowledged operation.
const EFFECTS = `
  SELECT concat_ws(' ', 'payment', reference, id, amount) AS effect FROM payments
  UNION ALL
  SELECT concat_ws(' ', 'refund', reference, r.id, r.amount)
  FROM refunds r JOIN payments p ON p.id = r.payment_id
  UNION ALL
  SELECT concat_ws(' ', 'settlement', reference) FROM payments WHERE status = 'settled'`;

/** Compares what the clients were told with what the database holds. */
export async function audit(workload: Workload, databaseUrl: string): Promise<Findings> {
  // Read before asking again, which would quietly redo an operation that was lost.
  const rows = await queryOnce<{ effect: string }>(databaseUrl, EFFECTS);
  const effects = new Set(rows.map(({ effect }) => effect));
  const claims = new Set(workload.operations.flatMap(claim));
  await workload.askAgain();
  await sleep(SETTLE_MS);

  const where = (isWrong: (operation: Operation) => boolean) =>
    workload.operations.filter(isWrong).map(describe);
  return {
    'everything acknowledged exists': [...claims].filter((claim) => !effects.has(claim)),
    'nothing else exists': [...effects].filter((effect) => !claims.has(effect)),
    'no key has two different final answers': where(
      ({ answers }) => new Set(answers.map(({ status, text }) => status + text)).size > 1,
    ),
    'no key ran to success twice': where(
      ({ answers }) => answers.filter((a) => a.status < 300 && !a.replayed).length > 1,
    ),
    'every final answer is an expected one': where(({ kind, answers }) =>
      answers.some(
        ({ status, text }) =>
          !EXPECTED_STATUSES[kind].includes(status) ||
          (status === 409 && JSON.parse(text).code !== 'refund_exceeds_payment'),
      ),
    ),
    ...(await auditBooks(databaseUrl)),
  };
}

function claim({ kind, reference, answers: [{ status, text }] }: Operation): string[] {
  if (status === 204) return [`${kind} ${reference}`];
  if (status !== 201 && status !== 402) return [];
  const { id, amount } = JSON.parse(text);
  return [`${kind} ${reference} ${id} ${amount}`];
}

function describe({ kind, reference, answers }: Operation): string {
  const told = answers.map(({ status, text }) => `${status} ${text.slice(0, 60)}`);
  return `${kind} ${reference}: ${told.join(' | ')}`;
}
