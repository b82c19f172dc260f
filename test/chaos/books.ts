import { setTimeout as sleep } from 'node:timers/promises';
import type { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { queryOnce } from '../../libs/local-postgres/src/index.js';

/** For each rule, the first cases that break it. */
export type Findings = Record<string, string[]>;

export const MAX_CASES = 100;

// A try whose client gave up may still be running. The wait is shorter than any timeout, so that
// a leaked transaction is not ended in the meantime.
const SETTLE_MS = 2_000;

// Each rule's query returns what breaks it.
const BALANCES = {
  'no order has two payments': `
    SELECT reference FROM payments GROUP BY reference HAVING count(*) > 1`,

  'every posting balances': `
    SELECT posting_id FROM ledger_entries GROUP BY posting_id
    HAVING sum(amount) <> 0 OR count(*) <> 2`,

  'the ledger agrees with every payment': `
    SELECT p.reference FROM payments p
    LEFT JOIN (SELECT payment_id, -sum(amount) FILTER (WHERE account = 'merchant_payable') AS owed,
                      sum(amount) FILTER (WHERE account = 'cash') AS cash
               FROM ledger_entries GROUP BY payment_id) e ON e.payment_id = p.id
    LEFT JOIN (SELECT payment_id, sum(amount) FILTER (WHERE status = 'succeeded') AS paid,
                      sum(amount) FILTER (WHERE status IN ('pending', 'succeeded')) AS reserved
               FROM refunds GROUP BY payment_id) r ON r.payment_id = p.id
    WHERE coalesce(owed, 0) + coalesce(paid, 0)
            <> CASE WHEN status IN ('succeeded', 'settled') THEN amount ELSE 0 END
       OR coalesce(cash, 0) <> CASE status WHEN 'settled' THEN amount ELSE 0 END
       OR coalesce(reserved, 0) <> refunded`,

  'the processor has a charge for each payment': `
    SELECT p.reference FROM payments p
    LEFT JOIN simulated_processor.operations o ON o.id = p.charge_id
    WHERE status IN ('succeeded', 'settled')
      AND (p.amount, 'charge') IS DISTINCT FROM (o.amount, o.kind)`,

  'only a declined card undoes its payment': `
    SELECT id::text FROM payments WHERE status = 'declined'
    EXCEPT SELECT request ->> 'paymentId' FROM simulated_processor.operations WHERE kind = 'decline'`,

  'the processor has a refund for each refund': `
    SELECT r.id FROM refunds r
    LEFT JOIN simulated_processor.operations o ON o.id = r.processor_refund_id
    WHERE status = 'succeeded' AND (r.amount, 'refund') IS DISTINCT FROM (o.amount, o.kind)`,
};

/** What the processor has done that the sample has not booked. */
export const UNBOOKED = `
  SELECT o.key, o.request::text FROM simulated_processor.operations o
  WHERE kind IN ('charge', 'refund')
    AND NOT EXISTS (SELECT FROM payments WHERE charge_id = o.id)
    AND NOT EXISTS (SELECT FROM refunds WHERE processor_refund_id = o.id)`;

export const PENDING = `
  SELECT id FROM (SELECT id, status FROM payments UNION ALL SELECT id, status FROM refunds) saved
  WHERE status = 'pending'`;

const LOCKED = `
  SELECT pid, application_name, state, query FROM pg_stat_activity
  WHERE datname = current_database() AND (state LIKE 'idle in transaction%'
    OR pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' OR NOT granted))`;

export async function cases(url: string, sql: string, values?: unknown[]): Promise<string[]> {
  const rows = await queryOnce(url, `SELECT * FROM (${sql}) found LIMIT ${MAX_CASES}`, values);
  return rows.map((row) => Object.values(row).join(' '));
}

export async function check(url: string, rules: Record<string, string>): Promise<Findings> {
  const findings: Findings = {};
  for (const [rule, sql] of Object.entries(rules)) findings[rule] = await cases(url, sql);
  return findings;
}

/** Checks the sample's tables against each other and against the processor's. */
export const auditBalances = (url: string) => check(url, BALANCES);

/** Waits for the last requests to end, and checks that `unfinished()` knows of every loose end. */
export async function auditLooseEnds(url: string, sample: SampleProcess): Promise<Findings> {
  const deadline = Date.now() + SETTLE_MS;
  let locked: string[];
  while ((locked = await cases(url, LOCKED)).length > 0 && Date.now() < deadline) await sleep(20);

  const steps = (await sample.unfinished()).flatMap(({ steps }) => steps);
  const keys = steps.map(({ key }) => key);
  const ids = steps.flatMap(({ result }) => (result as { id?: string })?.id ?? []);
  return {
    'nothing stays locked': locked,
    'no charge or refund is unbooked without an entry in unfinished()': await cases(
      url,
      `${UNBOOKED} AND o.key <> ALL ($1)`,
      [keys],
    ),
    'nothing is pending without an entry in unfinished()': await cases(
      url,
      `${PENDING} AND id <> ALL ($1)`,
      [ids],
    ),
  };
}

export function brokenRules(findings: Findings): string[] {
  return Object.keys(findings).filter((rule) => findings[rule].length > 0);
}
