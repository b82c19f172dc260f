import { queryOnce } from '../../libs/local-postgres/src/index.js';

/** Each rule's query returns what breaks it. */
const RULES = {
  'no order has two payments': `
    SELECT reference FROM payments GROUP BY reference HAVING count(*) > 1`,

  'every posting balances': `
    SELECT posting_id FROM ledger_entries GROUP BY posting_id
    HAVING sum(amount) <> 0 OR count(*) <> 2`,

  'the ledger agrees with every payment': `
    SELECT p.reference FROM payments p LEFT JOIN ledger_entries e ON e.payment_id = p.id
    GROUP BY p.id
    HAVING coalesce(-sum(e.amount) FILTER (WHERE account = 'merchant_payable'), 0)
             <> CASE status WHEN 'declined' THEN 0 ELSE p.amount - p.refunded END
        OR coalesce(sum(e.amount) FILTER (WHERE account = 'cash'), 0)
             <> CASE status WHEN 'settled' THEN p.amount ELSE 0 END`,

  'the processor has one charge for each payment': `
    SELECT coalesce(p.reference, o.request ->> 'reference')
    FROM payments p
    FULL JOIN (SELECT * FROM simulated_processor.operations WHERE kind <> 'refund') o
      ON o.id = p.charge_id
    WHERE (p.amount, p.refunded, p.status = 'declined')
      IS DISTINCT FROM (o.amount, o.refunded, o.kind = 'decline')`,

  'the processor has one refund for each refund': `
    SELECT coalesce(r.id, o.id) FROM refunds r
    FULL JOIN (SELECT * FROM simulated_processor.operations WHERE kind = 'refund') o
      ON o.id = r.processor_refund_id
    WHERE r.amount IS DISTINCT FROM o.amount`,

  'nothing stays locked': `
    SELECT pid, state, query FROM pg_stat_activity
    WHERE datname = current_database() AND (state LIKE 'idle in transaction%'
      OR pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' OR NOT granted))`,
};

/** For each rule, the cases that break it. */
export type Findings = Record<string, string[]>;

/** Checks the sample's tables against each other and against the processor's. */
export async function auditBooks(databaseUrl: string): Promise<Findings> {
  const findings: Findings = {};
  for (const [rule, sql] of Object.entries(RULES)) {
    const rows = await queryOnce(databaseUrl, sql);
    findings[rule] = rows.map((row) => Object.values(row).join(' '));
  }
  return findings;
}

export function brokenRules(findings: Findings): string[] {
  return Object.keys(findings).filter((rule) => findings[rule].length > 0);
}
